// Moves weights to a device on several threads, quantizing on the way if asked.
#include "models/weight_store.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

constexpr size_t kVectorAlignment = 256 / sizeof(float);
// A GPU spreads each upload over threads of its own, and each of those holds pinned and device memory for staging.
constexpr int kUploadsAtOnce = 2;

[[noreturn]] void blame(const std::string& name, const Error& error) {
  const bool files_fault = error.kind() == ErrorKind::invalid_argument;
  fail(files_fault ? ErrorKind::bad_file : error.kind(), "{}: {}", name, error.what());
}

}  // namespace

const Format* loaded_format(const Matrix& matrix, const Format* quantize) {
  if (quantize == nullptr || !matrix.format->is_dense()) return matrix.format;
  const Format* fitting = fitting_format(*quantize, matrix.cols);
  return fitting != nullptr ? fitting : matrix.format;
}

std::string memory_text(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.2f} GiB", mebibytes / 1024);
}

WeightId WeightStore::add(std::string name, WeightSource source, const Format* quantize) {
  int64_t bytes = 0;
  for (Matrix part : source.parts) {
    part.format = loaded_format(part, quantize);
    bytes += part.bytes();
  }
  entries_.push_back({std::move(name), std::move(source), quantize, bytes});
  return {entries_.size() - 1};
}

VectorId WeightStore::add(std::span<const float> values) {
  const size_t offset = vectors_.size();
  vectors_.insert(vectors_.end(), values.begin(), values.end());
  vectors_.resize(round_up(vectors_.size(), kVectorAlignment));
  return {offset, std::ssize(values)};
}

int64_t WeightStore::bytes() const {
  auto total = static_cast<int64_t>(vectors_.size() * sizeof(float));
  for (const Entry& entry : entries_) total += entry.bytes;
  return total;
}

void WeightStore::load(const Checkpoint& checkpoint, Device& device, const LoadOptions& options) {
  const int64_t total = bytes();
  if (const MemoryInfo memory = device.memory(); total > memory.free) {
    fail(ErrorKind::out_of_memory, "the weights need {}, but {} has {} free of {}; use a smaller model or format",
         memory_text(total), device.name(), memory_text(memory.free), memory_text(memory.total));
  }
  const auto vector_bytes = static_cast<int64_t>(vectors_.size() * sizeof(float));
  device_vectors_ = device.allocate(vector_bytes);
  device.upload(device_vectors_.get(), vectors_.data(), vector_bytes);

  // Largest first, so that no thread is left alone with the head at the end.
  std::vector<Entry*> order;
  order.reserve(entries_.size());
  for (Entry& entry : entries_) order.push_back(&entry);
  std::ranges::sort(order, [](const Entry* a, const Entry* b) { return a->bytes > b->bytes; });

  const int threads = options.threads > 0 ? options.threads : usable_cores();
  std::mutex mutex;
  int64_t done = vector_bytes;
  const auto load_one = [&](int64_t i) {
    prepare(*order[i], checkpoint, device, threads);
    const std::scoped_lock lock(mutex);
    done += order[i]->bytes;
    if (options.progress) options.progress(done, total);
  };
  parallel_for(std::ssize(order), load_one, device.is_asynchronous() ? std::min(threads, kUploadsAtOnce) : threads);
}

void WeightStore::prepare(Entry& entry, const Checkpoint& checkpoint, Device& device, int threads) try {
  WeightSource source = std::move(entry.source);
  source.consumed = [&checkpoint](const Matrix& matrix) { checkpoint.release(matrix); };
  std::vector<OwnedMatrix> quantized;
  for (Matrix& part : source.parts) {
    const Format* format = loaded_format(part, entry.quantize);
    if (format == part.format) continue;
    quantized.push_back(quantize(part, *format, threads));
    checkpoint.release(std::exchange(part, quantized.back().matrix));
  }
  source.mapped = quantized.empty();
  entry.weights = device.prepare(source);
} catch (const Error& error) {
  blame(entry.name, error);
}

Tensor WeightStore::operator[](VectorId id) const {
  if (!id) return {};
  return {device_vectors_.get() + id.offset * sizeof(float), DType::f32, 1, id.size};
}

}  // namespace bitmill
