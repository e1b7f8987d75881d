// The vocabulary in which `validate` states each op's rules.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "ops/device.h"

namespace bitmill {

std::string_view name_of(DType type);

/// Whether two views share a byte. Column ranges of one array interleave without overlapping.
bool overlap(const Tensor& a, const Tensor& b);

/// Whether to ask the device if it can reach each operand. Memory that a CUDA graph allocates does not exist until the
/// graph runs, so during a capture there is no telling.
enum class Addresses { checked, trusted };

void validate(const Op& op, const Device& device, Addresses addresses);

/// An op's operands as `validate` meets them. Each points into the op, so that a caller can move it elsewhere.
struct OperandList {
  struct View {
    Tensor* tensor;
    bool is_output;  // it may be read as well
  };

  std::string_view op;
  std::vector<View> tensors;
  std::vector<WeightView*> weights;
  std::vector<void**> caches;  // memory in the back end's own order
};

/// Checks the shapes as `validate` does, wherever the tensors and weights lie.
OperandList operands_of(Op& op, const Device& device);

/// Checks the operands of one op. Declare the inputs first, so that each output can be checked against them.
/// Declare every operand, and pass the op's own field: `operands_of` knows no others.
class Operands {
 public:
  enum class Type { floating, f32, i32 };
  static constexpr int64_t kAny = -1;

  struct Spec {
    Type type = Type::floating;
    int64_t rows = kAny;
    int64_t cols = kAny;
  };

  Operands(std::string_view op, const Device& device, Addresses addresses, OperandList* list = nullptr)
      : op_(op), device_(device), addresses_(addresses), list_(list) {}

  void input(std::string_view name, const Tensor& tensor, Spec spec);
  void optional_input(std::string_view name, const Tensor& tensor, Spec spec);
  /// It may be the very same view as the operands named in `may_be`, and must be apart from all others.
  void output(std::string_view name, const Tensor& tensor, Spec spec,
              std::initializer_list<std::string_view> may_be = {});
  const WeightShape& weights(std::string_view name, const WeightView& view, bool uses_expert) const;
  void memory(std::string_view name, void* const& address, int64_t alignment) const;

  template <class... Args>
  void require(bool holds, fmt::format_string<const Args&...> format, const Args&... args) const {
    if (!holds) reject(format, fmt::make_format_args(args...));
  }

 private:
  struct Named {
    std::string_view name;
    const Tensor* tensor;
  };

  void check_address(std::string_view name, const void* address, int64_t alignment) const;
  [[noreturn]] void reject(fmt::string_view format, fmt::format_args args) const;

  std::string_view op_;
  const Device& device_;
  Addresses addresses_;
  OperandList* list_;
  std::vector<Named> seen_;
};

}  // namespace bitmill
