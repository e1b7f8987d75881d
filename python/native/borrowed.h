// Another library's array, borrowed through DLPack for the length of one call.
#pragma once

#include <memory>
#include <string_view>

#include "bitmill/tensor.h"
#include "python/native/dlpack.h"

namespace bitmill::python {

namespace nb = nanobind;

/// Which axes of an array make a row of its Tensor: the last, the last two (heads), or all.
enum class Row { last_axis, heads, whole };

/// Null unless the array's library has DLPack's C interface, which costs a small part of what `__dlpack__` does.
const dl::Exchange* exchange_of(nb::handle array);

/// Made and destroyed under the GIL. `op` and `name` are for errors.
class Borrowed {
 public:
  /// With `exchange`, nothing is ordered: use the array in its library's current stream. Without, the library makes
  /// `stream` wait until the array is ready.
  Borrowed(const char* op, const char* name, nb::handle array, const dl::Exchange* exchange, void* stream);

  [[nodiscard]] int place() const;
  [[nodiscard]] bool is_read_only() const { return read_only_; }
  [[nodiscard]] Tensor tensor(Row row) const;

 private:
  struct GiveBack {
    void operator()(dl::Lent* lent) const {
      if (lent->give_back != nullptr) lent->give_back(lent);
    }
  };

  [[nodiscard]] DType dtype() const;
  [[noreturn]] void refuse(std::string_view why) const;

  const char* op_;
  const char* name_;
  std::unique_ptr<dl::Lent, GiveBack> lent_;
  nb::object capsule_;
  const dl::Array* array_ = nullptr;
  bool read_only_ = false;
};

}  // namespace bitmill::python
