#include "bitmill/weight.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <mutex>

#include "api/access.h"
#include "base/error.h"
#include "base/sizes.h"
#include "io/checkpoint.h"
#include "quant/recode.h"

namespace bitmill {
namespace {

using detail::Access;
constexpr ErrorKind kInvalid = ErrorKind::invalid_argument;
constexpr std::array<const char*, kMaxStreams> kArrayNames{"codes", "scales", "biases"};

/// All the experts as one matrix.
Matrix checked_matrix(const WeightData& data) {
  const Format* format = find_format(data.format);
  if (format == nullptr) fail(ErrorKind::unsupported, "weights: the format '{}' is unknown", data.format);
  if (data.experts < 1 || data.rows < 1 || data.cols < 1) {
    fail(kInvalid, "weights: the shape [{}, {}, {}] is empty", data.experts, data.rows, data.cols);
  }
  if (data.cols % format->block != 0) {
    fail(kInvalid, "weights: K = {} is not a multiple of {}, the block of {}", data.cols, format->block, format->name);
  }
  if (!std::isfinite(data.tensor_scale)) fail(kInvalid, "weights: tensor_scale is {}", data.tensor_scale);
  Matrix matrix{format, checked_mul(data.experts, data.rows), data.cols, {}, data.tensor_scale};
  const std::array arrays{data.codes, data.scales, data.biases};
  for (int s = 0; s < kMaxStreams; ++s) {
    const int64_t needed = checked_mul(checked_mul(matrix.rows, data.cols / format->block), format->block_bytes[s]);
    const int64_t given = arrays[s].data() == nullptr ? 0 : std::ssize(arrays[s]);
    if (given != needed) {
      fail(kInvalid, "weights: {} has {} bytes, but [{}, {}, {}] in {} has {}", kArrayNames[s], given, data.experts,
           data.rows, data.cols, format->name, needed);
    }
    matrix.streams[s] = needed > 0 ? arrays[s].data() : nullptr;
  }
  return matrix;
}

/// `copies`, if given, gets the matrices that kernels cannot read as they lie.
WeightSource source_of(std::span<const WeightData> parts, Join join, std::vector<OwnedMatrix>* copies = nullptr) {
  if (parts.empty()) fail(kInvalid, "weights: there are no parts");
  if (join != Join::concatenate && join != Join::gate_up) fail(kInvalid, "weights: the join is unknown");
  WeightSource source{.experts = parts[0].experts, .gated = join == Join::gate_up};
  std::vector<Matrix> stacks;
  for (const WeightData& part : parts) {
    if (part.experts != source.experts) {
      fail(kInvalid, "weights: parts with {} and {} experts", source.experts, part.experts);
    }
    if (!std::ranges::equal(part.column_order, parts[0].column_order)) {
      fail(kInvalid, "weights: parts that are joined share an input, so they must have the same column_order");
    }
    Matrix& stack = stacks.emplace_back(checked_matrix(part));
    if (copies != nullptr && !stack.format->runs_as.empty()) {
      stack = copies->emplace_back(quantize(stack, runnable(*stack.format))).matrix;
    }
  }
  for (int64_t expert = 0; expert < source.experts; ++expert) {
    for (size_t i = 0; i < parts.size(); ++i) {
      source.parts.push_back(stacks[i].row_range(expert * parts[i].rows, parts[i].rows));
    }
  }
  return source;
}

std::optional<detail::SortedColumns> sorted_columns(Device& device, const WeightData& data) {
  if (data.column_order.empty()) return {};
  return detail::SortedColumns(device, data.column_order, data.cols);
}

}  // namespace

struct BITMILL_HIDDEN WeightFile::State {
  Checkpoint checkpoint;
  mutable std::mutex mutex;
  mutable std::map<const StoredTensor*, OwnedMatrix> unpacked;  // kept, since views of a file last as long as it does
};

WeightFile::WeightFile(std::string_view path) : state_(new State{Checkpoint(path)}) {}

std::vector<std::string> WeightFile::names() const {
  std::vector<std::string> names;
  for (const StoredTensor& tensor : Access::alive(state_)->checkpoint.tensors()) names.push_back(tensor.name);
  return names;
}

WeightData WeightFile::operator[](std::string_view name) const {
  const State& file = *Access::alive(state_);
  const StoredTensor& tensor = file.checkpoint.tensor(name);
  const std::scoped_lock lock(file.mutex);
  if (!file.unpacked.contains(&tensor)) file.unpacked[&tensor] = file.checkpoint.unpack(tensor.matrix, usable_cores());
  file.checkpoint.require_intact();
  const Matrix& matrix = file.unpacked[&tensor].matrix;
  const int64_t rows = tensor.shape.size() < 2 ? 1 : tensor.shape[tensor.shape.size() - 2];
  const auto array = [&](int s) { return std::span(matrix.streams[s], matrix.rows * matrix.row_bytes(s)); };
  const std::span order(matrix.column_order, matrix.column_order != nullptr ? matrix.cols : 0);
  const int64_t experts = rows == 0 ? 1 : matrix.rows / rows;
  return {matrix.format->name, experts, rows, matrix.cols, array(0), array(1), array(2), matrix.scale, order};
}

Weight::Weight(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Weight Weight::prepare(const Context& context, const WeightData& data) {
  return prepare(context, {&data, 1}, Join::concatenate);
}

Weight Weight::prepare(const Context& context, std::span<const WeightData> parts, Join join) {
  Device& device = Access::device(context);
  std::vector<OwnedMatrix> copies;
  const WeightSource source = source_of(parts, join, &copies);
  Weight weight(std::make_shared<State>(State{context, sorted_columns(device, parts[0]), device.prepare(source)}));
  device.synchronize({});  // It is now ready for any stream.
  for (const WeightData& part : parts) {
    for (const auto& array : {part.codes, part.scales, part.biases}) MappedFile::require_intact_at(array.data());
  }
  return weight;
}

Weight Weight::in_place(const Context& context, const WeightData& data) {
  Device& device = Access::device(context);
  const WeightSource source = source_of({&data, 1}, Join::concatenate);
  for (int s = 0; s < kMaxStreams; ++s) {
    const std::byte* array = source.parts[0].streams[s];
    if (array != nullptr && !device.can_access(array)) {
      fail(kInvalid, "weights: {} is not in the memory of {}; use prepare", kArrayNames[s], device.name());
    }
  }
  return Weight(std::make_shared<State>(State{context, sorted_columns(device, data), device.borrow(source)}));
}

int64_t Weight::experts() const { return expert_ ? 1 : Access::view(*this).weights->shape().experts; }
int64_t Weight::rows() const { return Access::view(*this).weights->shape().outputs(); }
int64_t Weight::cols() const { return Access::view(*this).weights->shape().cols; }

Weight Weight::expert(int64_t index) const {
  if (index < 0 || index >= experts()) fail(kInvalid, "weights: there is no expert {} among {}", index, experts());
  Weight one = *this;
  if (experts() > 1) one.expert_ = index;
  return one;
}

}  // namespace bitmill
