#include "python/native/borrowed.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "python/native/devices.h"

namespace bitmill::python {
namespace {

using namespace nb::literals;
using Code = nb::dlpack::dtype_code;

constexpr const char* kVersioned = "dltensor_versioned";
constexpr uintptr_t kLegacyStream = 1;  // how DLPack spells CUDA's null stream

nb::object capsule_of(nb::handle array, void* stream) {
  const auto type = nb::cast<int32_t>(nb::int_(array.attr("__dlpack_device__")()[0]));
  nb::object wait = nb::none();
  if (type == dl::kCuda || type == dl::kManaged) {
    wait = nb::int_(std::max(reinterpret_cast<uintptr_t>(stream), kLegacyStream));
  }
  try {
    return array.attr("__dlpack__")("stream"_a = wait, "max_version"_a = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return array.attr("__dlpack__")("stream"_a = wait);  // a library from before DLPack 1
}

std::string name_of(dl::Type type) {
  switch (static_cast<Code>(type.code)) {
    case Code::Int: return fmt::format("int{}", type.bits);
    case Code::UInt: return fmt::format("uint{}", type.bits);
    case Code::Float: return fmt::format("float{}", type.bits);
    default: return fmt::format("of DLPack's type {}, in {} bits", type.code, type.bits);
  }
}

}  // namespace

const dl::Exchange* exchange_of(nb::handle array) {
  static std::map<PyObject*, const dl::Exchange*> known;
  const nb::handle type = array.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const dl::Exchange* exchange = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    exchange = static_cast<const dl::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->older;
  return known[type.inc_ref().ptr()] = exchange;  // kept alive, so that no other type gets its address
}

Borrowed::Borrowed(const char* op, const char* name, nb::handle array, const dl::Exchange* exchange, void* stream)
    : op_(op), name_(name) {
  dl::Lent* lent = nullptr;
  if (exchange != nullptr) {
    if (exchange->lend(array.ptr(), &lent) != 0) throw nb::python_error();
    lent_.reset(lent);
  } else {
    if (!nb::hasattr(array, "__dlpack__")) {
      throw nb::type_error(
          fmt::format("{}: {} must be an array with DLPack, not {}", op, name, nb::inst_name(array).c_str()).c_str());
    }
    capsule_ = capsule_of(array, stream);  // It is never marked as taken, so it frees what it holds.
    const bool versioned = PyCapsule_IsValid(capsule_.ptr(), kVersioned) != 0;
    void* held = PyCapsule_GetPointer(capsule_.ptr(), versioned ? kVersioned : "dltensor");
    if (held == nullptr) throw nb::python_error();
    if (!versioned) {
      array_ = static_cast<const dl::Array*>(held);
      return;
    }
    lent = static_cast<dl::Lent*>(held);
  }
  if (lent->major != 1) refuse("comes in a later major version of DLPack than 1");
  array_ = &lent->array;
  read_only_ = (lent->flags & dl::kReadOnly) != 0;
}

void Borrowed::refuse(std::string_view why) const { fail(ErrorKind::invalid_argument, "{}: {} {}", op_, name_, why); }

int Borrowed::place() const {
  const auto [type, ordinal] = array_->device;
  if (type == dl::kHost || type == dl::kPinnedHost) return kOnHost;
  if (type != dl::kCuda && type != dl::kManaged) refuse("is neither in host memory nor on a CUDA device");
  return ordinal;
}

DType Borrowed::dtype() const {
  const auto is = [&](Code code, uint8_t bits) {
    return array_->dtype == dl::Type{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return DType::f32;
  if (is(Code::Float, 16)) return DType::f16;
  if (is(Code::Bfloat, 16)) return DType::bf16;
  if (is(Code::Int, 32)) return DType::i32;
  refuse(fmt::format("is {}; use float32, float16 or bfloat16 for numbers, and int32 for ids", name_of(array_->dtype)));
}

Tensor Borrowed::tensor(Row row) const {
  const dl::Array& a = *array_;
  const int first_inner = row == Row::whole ? 0 : a.ndim - (row == Row::heads ? 2 : 1);
  if (first_inner < 0) refuse("has too few axes");
  Tensor view{a.data, dtype(), 1, 1};
  bool regular = true;
  for (int axis = a.ndim - 1; axis >= 0; --axis) {
    const bool steps = a.strides != nullptr && a.shape[axis] > 1;
    if (axis >= first_inner) {
      regular &= !steps || a.strides[axis] == view.cols;
      view.stride = view.cols *= a.shape[axis];
    } else {
      if (steps && view.rows == 1) view.stride = a.strides[axis];
      regular &= !steps || a.strides[axis] == view.stride * view.rows;
      view.rows *= a.shape[axis];
    }
  }
  if (view.rows == 0 || view.cols == 0) {
    alignas(4) static std::byte nothing;  // An empty array may have no address, which would mean an absent operand.
    view.data = &nothing;
    return view;
  }
  if (a.data == nullptr) refuse("has no memory");
  if (!regular || view.stride < view.cols) refuse("must have contiguous rows at even steps; pass a contiguous copy");
  view.data = static_cast<std::byte*>(a.data) + a.byte_offset;
  return view;
}

}  // namespace bitmill::python
