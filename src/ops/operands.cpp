#include "ops/operands.h"

#include <algorithm>
#include <string>

namespace bitmill {
namespace {

/// Keeps every byte offset into a view far from overflow.
constexpr int64_t kMaxElements = int64_t{1} << 46;

/// A view as `rows` runs of `width` bytes.
struct Runs {
  explicit Runs(const Tensor& t)
      : first(reinterpret_cast<intptr_t>(t.data)),
        rows(t.rows),
        width(t.cols * size_of(t.dtype)),
        pitch(t.rows == 1 ? width : t.stride * size_of(t.dtype)) {}

  [[nodiscard]] int64_t end() const { return first + (rows - 1) * pitch + width; }

  [[nodiscard]] bool touches(int64_t from, int64_t to) const {
    const int64_t first_to_end_later = from < first + width ? 0 : (from - first - width) / pitch + 1;
    return first_to_end_later < rows && first + first_to_end_later * pitch < to;
  }

  int64_t first, rows, width, pitch;
};

bool same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.rows == b.rows && a.cols == b.cols &&
         (a.rows == 1 || a.stride == b.stride);
}

std::string extent(int64_t size) { return size == Operands::kAny ? "any" : std::to_string(size); }

}  // namespace

std::string_view name_of(DType type) {
  switch (type) {
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::i32: return "i32";
  }
  return "of an unknown type";
}

bool overlap(const Tensor& a, const Tensor& b) {
  const Runs x(a);
  const Runs y(b);
  if (x.end() <= y.first || y.end() <= x.first) return false;
  for (int64_t row = 0; row < x.rows; ++row) {
    const int64_t from = x.first + row * x.pitch;
    if (y.touches(from, from + x.width)) return true;
  }
  return false;
}

void Operands::reject(fmt::string_view format, fmt::format_args args) const {
  fail(ErrorKind::invalid_argument, "{}: {}", op_, fmt::vformat(format, args));
}

void Operands::memory(std::string_view name, void* const& address, int64_t alignment) const {
  check_address(name, address, alignment);
  if (list_ != nullptr) list_->caches.push_back(const_cast<void**>(&address));
}

void Operands::check_address(std::string_view name, const void* address, int64_t alignment) const {
  require(address != nullptr, "{} is missing", name);
  require(reinterpret_cast<intptr_t>(address) % alignment == 0, "{} is not aligned to {} bytes", name, alignment);
  if (addresses_ == Addresses::checked && !device_.can_access(address)) {
    require(false, "{} is not in the memory of {}", name, device_.name());
  }
}

void Operands::input(std::string_view name, const Tensor& tensor, Spec spec) {
  check_address(name, tensor.data, size_of(tensor.dtype));
  if (spec.type == Type::floating) {
    require(tensor.dtype == DType::f32 || tensor.dtype == DType::f16 || tensor.dtype == DType::bf16,
            "{} is {}, and must be f32, f16 or bf16", name, name_of(tensor.dtype));
  } else {
    const DType needed = spec.type == Type::f32 ? DType::f32 : DType::i32;
    require(tensor.dtype == needed, "{} is {}, and must be {}", name, name_of(tensor.dtype), name_of(needed));
  }
  require(tensor.rows > 0 && tensor.cols > 0, "{} has the empty shape [{}, {}]", name, tensor.rows, tensor.cols);
  if ((spec.rows != kAny && tensor.rows != spec.rows) || (spec.cols != kAny && tensor.cols != spec.cols)) {
    require(false, "{} is [{}, {}], and must be [{}, {}]", name, tensor.rows, tensor.cols, extent(spec.rows),
            extent(spec.cols));
  }
  const int64_t stride = tensor.rows == 1 ? tensor.cols : tensor.stride;
  require(stride >= tensor.cols, "{} has a row stride of {}, less than its {} columns", name, stride, tensor.cols);
  require(stride <= kMaxElements / tensor.rows, "{} is too large: {} rows with a stride of {}", name, tensor.rows,
          stride);
  seen_.push_back({name, &tensor});
  if (list_ != nullptr && std::ranges::count(list_->tensors, &tensor, &OperandList::View::tensor) == 0) {
    list_->tensors.push_back({const_cast<Tensor*>(&tensor), false});
  }
}

void Operands::optional_input(std::string_view name, const Tensor& tensor, Spec spec) {
  if (tensor) input(name, tensor, spec);
}

void Operands::output(std::string_view name, const Tensor& tensor, Spec spec,
                      std::initializer_list<std::string_view> may_be) {
  input(name, tensor, spec);
  if (list_ != nullptr) std::ranges::find(list_->tensors, &tensor, &OperandList::View::tensor)->is_output = true;
  for (const Named& other : std::span(seen_).first(seen_.size() - 1)) {
    if (std::ranges::find(may_be, other.name) == may_be.end()) {
      require(!overlap(tensor, *other.tensor), "{} overlaps {}", name, other.name);
    } else {
      require(same_view(tensor, *other.tensor) || !overlap(tensor, *other.tensor),
              "{} overlaps {} without being the very same view", name, other.name);
    }
  }
}

const WeightShape& Operands::weights(std::string_view name, const WeightView& view, bool uses_expert) const {
  require(view.weights != nullptr, "{} is missing", name);
  if (list_ != nullptr) {
    list_->weights.push_back(const_cast<WeightView*>(&view));
  } else if (&view.weights->device() != &device_) {
    require(false, "{} belongs to another device ({}) than the one that runs the op ({})", name,
            view.weights->device().name(), device_.name());
  }
  const WeightShape& shape = view.weights->shape();
  require(!uses_expert || (view.expert >= 0 && view.expert < shape.experts), "{} has {} experts, and no expert {}",
          name, shape.experts, view.expert);
  return shape;
}

}  // namespace bitmill
