#include "selftest/rig.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "base/error.h"
#include "base/half.h"
#include "base/sizes.h"
#include "ops/operands.h"

namespace bitmill::selftest {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr std::byte kPoison{0xFF};  // NaN in every float type, and -1 as an id

int64_t bytes_spanned(const Tensor& t) { return ((t.rows - 1) * t.stride + t.cols) * size_of(t.dtype); }

float value_at(const std::byte* element, DType type) {
  uint32_t bits = 0;
  std::memcpy(&bits, element, size_of(type));
  switch (type) {
    case DType::f16: return f16_to_float(static_cast<uint16_t>(bits));
    case DType::bf16: return bf16_to_float(static_cast<uint16_t>(bits));
    case DType::i32: return static_cast<float>(static_cast<int32_t>(bits));
    case DType::f32: break;
  }
  return std::bit_cast<float>(bits);
}

}  // namespace

void Rig::require_memory(int64_t bytes) const {
  if (role_ != Role::reference && device_.memory().free < bytes) {
    throw Skip{fmt::format("needs {} MiB of free memory", bytes >> 20)};
  }
}

Tensor Rig::make(DType type, int64_t rows, int64_t cols, const void* elements) {
  const int64_t size = size_of(type);
  const bool misaligned = placement_ == Placement::misaligned;
  Tensor view{nullptr, type, rows, cols};
  if (placement_ == Placement::strided) view.stride = round_up(cols, 8) + 24;
  if (misaligned) view.stride = (cols + 1) | 1;
  const int64_t before = kGuardBytes + (misaligned ? size : 0);
  // With no guard after it, a read past an input is one that the checker and the sanitizers can see.
  const int64_t after = misaligned && elements != nullptr ? 0 : kGuardBytes;

  std::vector<std::byte> bytes(before + bytes_spanned(view) + after, kPoison);
  for (int64_t row = 0; elements != nullptr && row < rows; ++row) {
    const auto* from = static_cast<const std::byte*>(elements) + row * cols * size;
    std::memcpy(&bytes[before + row * view.stride * size], from, cols * size);
  }
  Buffer buffer = device_.allocate(std::ssize(bytes));
  device_.upload(buffer.get(), bytes.data(), std::ssize(bytes));
  view.data = buffer.get() + before;
  allocations_.push_back({std::move(buffer), std::move(bytes), view, elements == nullptr});
  return view;
}

Tensor Rig::floats(DType type, int64_t rows, std::span<const float> values) {
  const int64_t cols = std::ssize(values) / rows;
  if (type == DType::f32) return make(type, rows, cols, values.data());
  std::vector<uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(), type == DType::f16 ? float_to_f16 : float_to_bf16);
  return make(type, rows, cols, halves.data());
}

Tensor Rig::normal(DType type, int64_t rows, int64_t cols, float deviation, float mean) {
  return floats(type, rows, random_.normals(rows * cols, deviation, mean));
}

Tensor Rig::ints(int64_t rows, std::span<const int32_t> values) {
  return make(DType::i32, rows, std::ssize(values) / rows, values.data());
}

RmsScale Rig::rms_scale(int64_t width) {
  constexpr float kEps = 0.05F;  // large enough that leaving it out shows
  return {normal(DType::f32, 1, width, 0.2F, 1), kEps};
}

Rotation Rig::rotation(int64_t pairs, bool adjacent, float magnitude) {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < pairs; ++i) {
    frequencies.push_back(std::pow(10000.0F, -static_cast<float>(i) / static_cast<float>(pairs)));
  }
  return {floats(DType::f32, 1, frequencies), adjacent, magnitude};
}

Tensor Rig::output(DType type, int64_t rows, int64_t cols) {
  return make(role_ == Role::reference && type != DType::i32 ? DType::f32 : type, rows, cols, nullptr);
}

KvCache Rig::cache(int64_t pages, const KvLayout& layout) {
  const Placement placement = std::exchange(placement_, Placement::plain);
  const Tensor words = output(DType::i32, 1, ceil_div(pages * device_.kv_page_bytes(layout), 4));
  placement_ = placement;
  return {words.data, pages, layout};
}

Tensor Rig::writable(const Tensor& input) {
  for (Allocation& allocation : allocations_) allocation.writable |= allocation.view.data == input.data;
  return input;
}

void Rig::rewrite(const Tensor& input, std::span<const int32_t> values) {
  device_.upload(writable(input).data, values.data(), std::ssize(values) * size_of(DType::i32));
}

WeightSource Rig::copy_to_device(WeightSource source) {
  const std::vector<std::byte> guard(kGuardBytes, kPoison);
  const bool misaligned = placement_ == Placement::misaligned;
  for (int s = 0; s < kMaxStreams; ++s) {
    const int64_t part_bytes = source.parts[0].rows * source.parts[0].row_bytes(s);
    if (part_bytes == 0) continue;
    // Misaligned streams keep the alignment of one word, or of less where whole blocks have no more.
    const int block_bytes = source.parts[0].format->block_bytes[s];
    const int64_t before = kGuardBytes + (misaligned ? std::min(4, block_bytes & -block_bytes) : 0);
    const int64_t after = misaligned ? 0 : kGuardBytes;
    std::byte* at = lent_.emplace_back(device_.allocate(before + part_bytes * std::ssize(source.parts) + after)).get();
    at += before;
    device_.upload(at - kGuardBytes, guard.data(), kGuardBytes);
    for (Matrix& part : source.parts) {
      device_.upload(at, part.streams[s], part_bytes);
      part.streams[s] = at;
      at += part_bytes;
    }
    if (after > 0) device_.upload(at, guard.data(), after);
  }
  return source;
}

WeightView Rig::weights(const WeightSpec& spec, Residence residence) {
  RandomWeights host(spec, random_);
  if (role_ == Role::reference) {  // It decodes only the rows that it uses, which a large stack depends on.
    weights_.push_back(device_.borrow(host.source()));
    host_weights_.push_back(std::move(host));
  } else if (residence == Residence::borrowed) {
    weights_.push_back(device_.borrow(copy_to_device(host.source())));
  } else {
    weights_.push_back(device_.prepare(host.source()));
  }
  return {weights_.back().get()};
}

void Rig::run_faulting(const Op& op) {
  run(op);
  try {
    device_.synchronize({});
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument) throw;
    return device_.synchronize({});
  }
  require(false, "an id out of range was not reported");
}

std::vector<float> Rig::read(const Tensor& tensor) {
  std::vector<float> values(tensor.rows * tensor.cols);
  if (is_dry()) return values;
  std::vector<std::byte> bytes(bytes_spanned(tensor));
  device_.download(bytes.data(), tensor.data, std::ssize(bytes));
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t col = 0; col < tensor.cols; ++col) {
      const int64_t offset = (row * tensor.stride + col) * size_of(tensor.dtype);
      values[row * tensor.cols + col] = value_at(&bytes[offset], tensor.dtype);
    }
  }
  return values;
}

void Rig::expect(const std::string& name, const Tensor& tensor, double tolerance) {
  auto found = std::ranges::find(observations_, name, &Observation::name);
  if (found == observations_.end()) {
    found = observations_.insert(found, {name, tensor.cols, tolerance + rounding_of(tensor.dtype)});
  }
  invariant(found->cols == tensor.cols, "results of one name have one width");
  const std::vector<float> values = read(tensor);
  found->values.insert(found->values.end(), values.begin(), values.end());
}

void Rig::require(bool holds, const std::string& failure) const {
  if (!holds && !is_dry()) throw std::runtime_error(failure);
}

std::vector<Observation> Rig::finish() {
  device_.synchronize({});
  if (role_ != Role::tested) return std::move(observations_);
  for (const Allocation& allocation : allocations_) {
    const Tensor& view = allocation.view;
    std::vector<std::byte> bytes(allocation.initial.size());
    device_.download(bytes.data(), allocation.buffer.get(), std::ssize(bytes));
    const int64_t before = static_cast<std::byte*>(view.data) - allocation.buffer.get();
    for (int64_t row = 0; allocation.writable && row < view.rows; ++row) {
      const int64_t first = before + row * view.stride * size_of(view.dtype);
      std::memcpy(&bytes[first], &allocation.initial[first], view.cols * size_of(view.dtype));
    }
    const int64_t changed = std::ranges::mismatch(bytes, allocation.initial).in1 - bytes.begin();
    require(
        changed == std::ssize(bytes),
        fmt::format("a stray write at byte {} from the start of an {} ({} [{}, {}], stride {})", changed - before,
                    allocation.writable ? "output" : "input", name_of(view.dtype), view.rows, view.cols, view.stride));
  }
  return std::move(observations_);
}

}  // namespace bitmill::selftest
