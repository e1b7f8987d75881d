// Moves weights to a device on several threads, quantizing on the way if asked.
#include "models/weight_store.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "models/column_order.h"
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

/// All of the transpose's rows if `half` is negative, or else that half of them.
OwnedMatrix transpose(const Matrix& source, int half) {
  const int64_t pieces = half < 0 ? 1 : 2;
  OwnedMatrix result{source, std::make_unique_for_overwrite<std::byte[]>(source.bytes() / pieces)};
  result.matrix.rows = source.cols / pieces;
  result.matrix.cols = source.rows;
  result.matrix.streams[0] = result.storage.get();
  transpose_rows(source, half > 0 ? result.matrix.rows : 0, result.matrix.rows, result.storage.get());
  return result;
}

OwnedMatrix every_second_row(const Matrix& source, int64_t first) {
  OwnedMatrix result{source, std::make_unique_for_overwrite<std::byte[]>(source.bytes() / 2)};
  result.matrix.rows /= 2;
  std::byte* next = result.storage.get();
  for (int s = 0; s < kMaxStreams && source.row_bytes(s) > 0; ++s) {
    result.matrix.streams[s] = next;
    for (int64_t row = first; row < source.rows; row += 2) {
      next = std::copy_n(source.streams[s] + row * source.row_bytes(s), source.row_bytes(s), next);
    }
  }
  return result;
}

/// The parts have one format.
OwnedMatrix concatenate(std::span<const WeightPart> parts) {
  OwnedMatrix result{parts[0].matrix, nullptr};
  for (const WeightPart& part : parts.subspan(1)) result.matrix.rows += part.matrix.rows;
  result.storage = std::make_unique_for_overwrite<std::byte[]>(result.matrix.bytes());
  std::byte* next = result.storage.get();
  for (int s = 0; s < kMaxStreams; ++s) {
    if (result.matrix.row_bytes(s) == 0) continue;
    result.matrix.streams[s] = next;
    for (const WeightPart& part : parts) {
      next = std::copy_n(part.matrix.streams[s], part.matrix.rows * part.matrix.row_bytes(s), next);
    }
  }
  return result;
}

std::vector<WeightPart> join(std::span<const WeightPart> parts, const Checkpoint& checkpoint,
                             std::vector<OwnedMatrix>& copies) {
  std::vector<WeightPart> joined;
  while (!parts.empty()) {
    const auto unlike = [&](const WeightPart& part) {
      return !part.is_like(parts[0]) || part.matrix.format != parts[0].matrix.format;
    };
    const auto run = parts.first(std::ranges::find_if(parts.subspan(1), unlike) - parts.subspan(1).begin() + 1);
    joined.push_back({run.size() == 1 ? run[0].matrix : copies.emplace_back(concatenate(run)).matrix, run[0].format});
    if (run.size() > 1) std::ranges::for_each(run, [&](const WeightPart& part) { checkpoint.release(part.matrix); });
    parts = parts.subspan(run.size());
  }
  return joined;
}

WeightSource shapes_of(const WeightRecipe& recipe) {
  WeightSource shapes{.experts = recipe.experts, .gated = recipe.gated};
  for (const WeightPart& part : recipe.parts) {
    Matrix& matrix = shapes.parts.emplace_back(part.matrix);
    if (part.transposed) std::swap(matrix.rows, matrix.cols);
    if (part.alternate >= 0) matrix.rows /= 2;
    matrix.format = part.format;
    matrix.column_order = nullptr;
  }
  return shapes;
}

}  // namespace

std::string memory_text(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.2f} GiB", mebibytes / 1024);
}

WeightId WeightStore::add(std::string name, int64_t layer, WeightRecipe recipe) {
  for (const WeightPart& part : recipe.parts) {
    if (part.transposed && !part.matrix.format->is_dense() && !part.format->is_dense()) {
      fail(ErrorKind::unsupported, "{} is both quantized and stored as [inputs, outputs]", name);
    }
  }
  WeightSource loaded = shapes_of(recipe);
  int64_t bytes = 0;
  for (const Matrix& matrix : loaded.parts) bytes += matrix.bytes();
  std::vector<int32_t> orders;
  try {
    shape_of(loaded);
    orders = bitmill::column_orders(recipe);
  } catch (const Error& error) {
    blame(name, error);
  }
  entries_.push_back({{std::move(name), recipe.role, layer, std::move(loaded), bytes}, std::move(recipe)});
  if (!orders.empty()) {
    std::vector<float> words(orders.size());
    std::memcpy(words.data(), orders.data(), orders.size() * sizeof(int32_t));
    entries_.back().column_orders = add(words);
    sorted_entries_.push_back(entries_.size() - 1);
  }
  return {entries_.size() - 1};
}

VectorId WeightStore::add(std::span<const float> values) {
  const size_t offset = vectors_.size();
  vectors_.insert(vectors_.end(), values.begin(), values.end());
  vectors_.resize(round_up(vectors_.size(), kVectorAlignment));
  return {offset, std::ssize(values)};
}

void WeightStore::adapt(const std::function<std::shared_ptr<const Adaptation>(WeightRecipe&)>& change) {
  for (Entry& entry : entries_) {
    entry.adaptation = change(entry.recipe);
    if (!entry.adaptation) continue;
    entry.info.shapes = shapes_of(entry.recipe);
    entry.info.bytes += entry.info.shapes.parts.back().bytes();
  }
}

const Adaptation* WeightStore::adaptation(const WeightView& view) const {
  const auto found = std::ranges::find(entries_, view.weights, [](const Entry& entry) { return entry.weights.get(); });
  return view.weights != nullptr && found != entries_.end() ? found->adaptation.get() : nullptr;
}

int64_t WeightStore::bytes() const {
  int64_t total = vector_bytes();
  for (const Entry& entry : entries_) total += entry.info.bytes;
  return total;
}

std::vector<WeightInfo> WeightStore::list() const {
  std::vector<WeightInfo> all;
  for (const Entry& entry : entries_) all.push_back(entry.info);
  return all;
}

void WeightStore::load(const Checkpoint& checkpoint, Device& device, const LoadOptions& options) {
  bool nests = device.is_asynchronous();  // uploading and quantizing each spread over threads of their own
  const auto is_encoded = [](const WeightPart& part) { return part.format != part.matrix.format; };
  for (const Entry& entry : entries_) nests = nests || std::ranges::any_of(entry.recipe.parts, is_encoded);
  if (const MemoryInfo memory = device.memory(); !options.prepare && bytes() > memory.free) {
    fail(ErrorKind::out_of_memory, "the weights need {}, but {} has {} free of {}; use a smaller model or format",
         memory_text(bytes()), device.name(), memory_text(memory.free), memory_text(memory.total));
  }
  device_vectors_ = device.allocate(vector_bytes());
  device.upload(device_vectors_.get(), vectors_.data(), vector_bytes());

  // Largest first, so that no thread is left alone with the head at the end.
  std::vector<Entry*> order;
  order.reserve(entries_.size());
  for (Entry& entry : entries_) order.push_back(&entry);
  std::ranges::sort(order, [](const Entry* a, const Entry* b) { return a->info.bytes > b->info.bytes; });

  const int threads = options.threads > 0 ? options.threads : usable_cores();
  const int64_t total = bytes();
  std::mutex mutex;
  int64_t done = vector_bytes();
  const auto load_one = [&](int64_t i) {
    prepare(*order[i], checkpoint, device, options, threads);
    const std::scoped_lock lock(mutex);
    done += order[i]->info.bytes;
    if (options.progress) options.progress(done, total);
  };
  checkpoint.reading(
      [&] { parallel_for(std::ssize(order), load_one, nests ? std::min(threads, kUploadsAtOnce) : threads); });
}

void WeightStore::prepare(Entry& entry, const Checkpoint& checkpoint, Device& device, const LoadOptions& options,
                          int threads) try {
  WeightRecipe recipe = std::move(entry.recipe);
  WeightSource source{.experts = recipe.experts, .gated = recipe.gated};
  source.consumed = [&checkpoint](const Matrix& matrix) { checkpoint.release(matrix); };
  std::vector<OwnedMatrix> copies;
  const auto replace = [&](Matrix& part, OwnedMatrix copy) {
    checkpoint.release(std::exchange(part, copy.matrix));
    copies.push_back(std::move(copy));
  };
  for (WeightPart& part : recipe.parts) {
    if (OwnedMatrix copy = checkpoint.unpack(part.matrix, threads); copy.storage) replace(part.matrix, std::move(copy));
    if (std::exchange(part.matrix.column_order, nullptr) != nullptr || !entry.column_orders) continue;
    const int64_t expert = (&part - recipe.parts.data()) * recipe.experts / std::ssize(recipe.parts);
    std::vector<int32_t> order(part.matrix.cols);
    std::memcpy(order.data(), &vectors_[entry.column_orders.offset + expert * order.size()],
                order.size() * sizeof(int32_t));
    if (!std::ranges::is_sorted(order)) replace(part.matrix, with_columns_in(order, part.matrix));
  }
  for (const WeightPart& part : recipe.joined ? join(recipe.parts, checkpoint, copies) : recipe.parts) {
    Matrix& matrix = source.parts.emplace_back(part.matrix);
    if (part.transposed && !matrix.format->is_dense()) replace(matrix, quantize(matrix, *part.format, threads));
    if (part.transposed) replace(matrix, transpose(matrix, part.alternate - 2));
    if (part.alternate == 0 || part.alternate == 1) replace(matrix, every_second_row(matrix, part.alternate));
    if (part.format != matrix.format) replace(matrix, quantize(matrix, *part.format, threads));
  }
  source.mapped = copies.empty() && !recipe.storage;
  const WeightId id{static_cast<size_t>(&entry - entries_.data())};
  entry.weights = options.prepare ? options.prepare(id, entry.info, source) : device.prepare(source);
} catch (const Error& error) {
  blame(entry.info.name, error);
}

const WeightStore::Entry* WeightStore::with_sorted_columns(const WeightView& view) const {
  const auto holds_it = [&](size_t index) { return entries_[index].weights.get() == view.weights; };
  const auto found = std::ranges::find_if(sorted_entries_, holds_it);
  return view.weights != nullptr && found != sorted_entries_.end() ? &entries_[*found] : nullptr;
}

Tensor WeightStore::column_orders(const WeightView& view) const {
  const Entry* entry = with_sorted_columns(view);
  if (entry == nullptr) return {};
  const int64_t experts = entry->info.shapes.experts;
  return {(*this)[entry->column_orders].data, DType::i32, experts, entry->column_orders.size / experts};
}

void WeightStore::require_natural_columns(const WeightView& view) const {
  if (const Entry* entry = with_sorted_columns(view)) {
    fail(ErrorKind::unsupported,
         "{} has its columns in activation order (desc_act), which only a plain linear layer may", entry->info.name);
  }
}

Tensor WeightStore::operator[](VectorId id) const {
  if (!id) return {};
  static std::byte anywhere{};  // before `load`, ops are only traced, and null would say that the vector is absent
  return {device_vectors_ ? device_vectors_.get() + id.offset * sizeof(float) : &anywhere, DType::f32, 1, id.size};
}

}  // namespace bitmill
