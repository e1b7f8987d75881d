// Moves weights to a device on several threads, quantizing on the way if asked.
#include "models/weight_store.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "quant/encode.h"
#include "quant/transpose.h"

namespace bitmill {
namespace {

constexpr size_t kVectorAlignment = 256 / sizeof(float);
// A GPU spreads each upload over threads of its own, and each of those holds pinned and device memory for staging.
constexpr int kUploadsAtOnce = 2;

[[noreturn]] void blame(const std::string& name, const Error& error) {
  const bool files_fault = error.kind() == ErrorKind::invalid_argument;
  fail(files_fault ? ErrorKind::bad_file : error.kind(), "{}: {}", name, error.what());
}

OwnedMatrix transpose(const Matrix& source) {
  OwnedMatrix result{source, std::make_unique_for_overwrite<std::byte[]>(source.bytes())};
  std::swap(result.matrix.rows, result.matrix.cols);
  result.matrix.streams[0] = result.storage.get();
  transpose_rows(source, 0, source.cols, result.storage.get());
  return result;
}

/// The parts have one format.
OwnedMatrix concatenate(std::span<const Matrix> parts) {
  OwnedMatrix result{parts[0], nullptr};
  for (const Matrix& part : parts.subspan(1)) result.matrix.rows += part.rows;
  result.storage = std::make_unique_for_overwrite<std::byte[]>(result.matrix.bytes());
  std::byte* next = result.storage.get();
  for (int s = 0; s < kMaxStreams; ++s) {
    if (result.matrix.row_bytes(s) == 0) continue;
    result.matrix.streams[s] = next;
    for (const Matrix& part : parts) next = std::copy_n(part.streams[s], part.rows * part.row_bytes(s), next);
  }
  return result;
}

std::vector<Matrix> join(std::span<const Matrix> parts, const Checkpoint& checkpoint,
                         std::vector<OwnedMatrix>& copies) {
  std::vector<Matrix> joined;
  while (!parts.empty()) {
    const auto unlike = [&](const Matrix& part) {
      return part.format != parts[0].format || part.scale != parts[0].scale;
    };
    const auto run = parts.first(std::ranges::find_if(parts, unlike) - parts.begin());
    joined.push_back(run.size() == 1 ? run[0] : copies.emplace_back(concatenate(run)).matrix);
    if (run.size() > 1) std::ranges::for_each(run, [&](const Matrix& part) { checkpoint.release(part); });
    parts = parts.subspan(run.size());
  }
  return joined;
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

WeightId WeightStore::add(std::string name, WeightSource source, const Format* quantize, Arrangement arrangement) {
  const bool transposed = arrangement == Arrangement::transposed;
  int64_t bytes = 0;
  for (Matrix part : source.parts) {
    if (transposed && !part.format->is_dense()) {
      fail(ErrorKind::unsupported, "{} is both quantized and stored as [inputs, outputs]", name);
    }
    if (transposed) std::swap(part.rows, part.cols);
    part.format = loaded_format(part, quantize);
    bytes += part.bytes();
  }
  entries_.push_back({std::move(name), std::move(source), quantize, arrangement, bytes});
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
  // Uploading and quantizing each spread over threads of their own.
  const bool nests = device.is_asynchronous() || std::ranges::any_of(entries_, &Entry::quantize);
  checkpoint.reading(
      [&] { parallel_for(std::ssize(order), load_one, nests ? std::min(threads, kUploadsAtOnce) : threads); });
}

void WeightStore::prepare(Entry& entry, const Checkpoint& checkpoint, Device& device, int threads) try {
  WeightSource source = std::move(entry.source);
  source.consumed = [&checkpoint](const Matrix& matrix) { checkpoint.release(matrix); };
  std::vector<OwnedMatrix> copies;
  const auto replace = [&](Matrix& part, OwnedMatrix copy) {
    checkpoint.release(std::exchange(part, copy.matrix));
    copies.push_back(std::move(copy));
  };
  if (entry.arrangement == Arrangement::joined) source.parts = join(source.parts, checkpoint, copies);
  for (Matrix& part : source.parts) {
    if (entry.arrangement == Arrangement::transposed) replace(part, transpose(part));
    const Format* format = loaded_format(part, entry.quantize);
    if (format != part.format) replace(part, quantize(part, *format, threads));
  }
  source.mapped = copies.empty();
  entry.weights = device.prepare(source);
} catch (const Error& error) {
  blame(entry.name, error);
}

Tensor WeightStore::operator[](VectorId id) const {
  if (!id) return {};
  return {device_vectors_.get() + id.offset * sizeof(float), DType::f32, 1, id.size};
}

}  // namespace bitmill
