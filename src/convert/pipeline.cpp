#include "convert/pipeline.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "quant/encode.h"
#include "quant/encoder.h"
#include "quant/transpose.h"

namespace bitmill::convert {
namespace {

constexpr int64_t kChunkWeights = 1 << 19;
// A page fault also maps the neighbouring pages, which another chunk may already have given back.
constexpr size_t kFaultReach = 128 << 10;

/// Rows of one part of a tensor.
struct Chunk {
  size_t tensor;
  int64_t part;
  int64_t first;
  int64_t rows;
};

OwnedMatrix allocate(const Format* format, int64_t rows, int64_t cols) {
  OwnedMatrix result{{format, rows, cols}};
  result.storage = std::make_unique_for_overwrite<std::byte[]>(result.matrix.bytes());
  result.matrix.streams[0] = result.storage.get();
  return result;
}

/// An expert's, if each has its own.
int64_t rows_of_one_importance(const PlannedTensor& tensor) {
  return tensor.importance.empty() ? tensor.rows() : tensor.rows() / (std::ssize(tensor.importance) / tensor.cols());
}

bool is_rearranged(const PlannedTensor& tensor) {
  return tensor.transposed || !tensor.row_order.empty() || !tensor.column_order.empty();
}

OwnedMatrix rearranged(const PlannedTensor& tensor, const Chunk& chunk) {
  const Matrix& source = tensor.parts[chunk.part];
  OwnedMatrix copy = allocate(source.format, chunk.rows, tensor.cols());
  const int size = source.format->block_bytes[0];
  std::byte* out = copy.storage.get();
  if (tensor.transposed) {
    transpose_rows(source, chunk.first, chunk.rows, out);
    return copy;
  }
  for (int64_t row = chunk.first; row < chunk.first + chunk.rows; ++row) {
    const std::byte* from = source.row_range(tensor.row_order.empty() ? row : tensor.row_order[row], 1).streams[0];
    if (tensor.column_order.empty()) out = std::copy_n(from, source.row_bytes(0), out);
    for (const int64_t col : tensor.column_order) out = std::copy_n(from + col * size, size, out);
  }
  return copy;
}

OwnedMatrix adjusted(const Matrix& source, const std::function<float(float)>& adjust) {
  OwnedMatrix copy = allocate(find_format("F32"), source.rows, source.cols);
  std::vector<float> values(source.cols);
  for (int64_t row = 0; row < source.rows; ++row) {
    decode_row(source, row, values);
    std::ranges::transform(values, values.begin(), adjust);
    std::memcpy(&copy.storage[row * copy.matrix.row_bytes(0)], values.data(), copy.matrix.row_bytes(0));
  }
  return copy;
}

class Pipeline {
 public:
  Pipeline(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& tensors, const StagedFile& file)
      : inputs_(checkpoint.files()), tensors_(tensors), file_(file), chunks_left_(tensors.size()) {
    for (size_t t = 0; t < tensors.size(); ++t) {
      const PlannedTensor& tensor = tensors[t];
      if (tensor.cols() == 0) continue;
      if (tensor.format->code) encoders_.try_emplace(tensor.format, *tensor.format);
      const int64_t step = ceil_div(kChunkWeights, tensor.cols());
      for (int64_t part = 0; part < std::ssize(tensor.parts); ++part) {
        for (int64_t first = 0; first < tensor.rows_of_part(); first += chunks_.back().rows, ++chunks_left_[t]) {
          const int64_t alike = rows_of_one_importance(tensor);
          chunks_.push_back({t, part, first, std::min({step, tensor.rows_of_part() - first, alike - first % alike})});
        }
      }
    }
  }

  void run(const Job& job, int64_t total) {
    std::mutex mutex;
    int64_t done = 0;
    const auto work = [&](int64_t i) {
      const PlannedTensor& tensor = tensors_[chunks_[i].tensor];
      write(tensor, chunks_[i]);
      if (!is_rearranged(tensor)) {
        release(tensor.parts[chunks_[i].part].row_range(chunks_[i].first, chunks_[i].rows));
      } else if (--chunks_left_[chunks_[i].tensor] == 0) {
        for (const Matrix& part : tensor.parts) release(part);
      }
      const std::scoped_lock lock(mutex);
      job.progress(done += chunks_[i].rows * tensor.cols(), total);
    };
    parallel_for(std::ssize(chunks_), work, job.threads > 0 ? job.threads : usable_cores());
  }

 private:
  void write(const PlannedTensor& tensor, const Chunk& chunk) const {
    OwnedMatrix source = is_rearranged(tensor)
                             ? rearranged(tensor, chunk)
                             : OwnedMatrix{tensor.parts[chunk.part].row_range(chunk.first, chunk.rows)};
    if (tensor.adjust) source = adjusted(source.matrix, tensor.adjust);
    const int64_t first = chunk.part * tensor.rows_of_part() + chunk.first;
    const OwnedMatrix result = tensor.format->code ? encoded(tensor, source.matrix, first) : std::move(source);
    for (int s = 0; s < kMaxStreams; ++s) {
      const int64_t size = result.matrix.row_bytes(s);
      file_.write(tensor.offsets[s] + first * size,
                  {reinterpret_cast<const char*>(result.matrix.streams[s]), static_cast<size_t>(chunk.rows * size)});
    }
  }

  [[nodiscard]] OwnedMatrix encoded(const PlannedTensor& tensor, const Matrix& source, int64_t first) const try {
    if (first == 0 && !tensor.adjust) {
      require_large_enough(tensor.parts, *tensor.format, [this](const Matrix& rows) { release(rows); });
    }
    OwnedMatrix result = allocate(tensor.format, source.rows, source.cols);
    Streams streams{result.storage.get()};
    for (int s = 1; s < kMaxStreams; ++s) {
      result.matrix.streams[s] = streams[s] = streams[s - 1] + source.rows * result.matrix.row_bytes(s - 1);
    }
    std::span<const float> importance = tensor.importance;
    if (!importance.empty())
      importance = importance.subspan(first / rows_of_one_importance(tensor) * source.cols, source.cols);
    encoders_.at(tensor.format).encode(source, streams, first, importance);
    return result;
  } catch (const Error& error) {
    fail(ErrorKind::bad_file, "{}: {}", tensor.name, error.what());
  }

  void release(const Matrix& matrix) const {
    for (const MappedFile* input : inputs_) {
      const std::span<const std::byte> all = input->bytes();
      const size_t offset = reinterpret_cast<uintptr_t>(matrix.streams[0]) - reinterpret_cast<uintptr_t>(all.data());
      if (offset >= all.size()) continue;
      const size_t first = offset - std::min(offset, kFaultReach);
      input->release(all.subspan(first, std::min<size_t>(offset + matrix.bytes() + kFaultReach, all.size()) - first));
    }
  }

  std::vector<const MappedFile*> inputs_;
  const std::vector<PlannedTensor>& tensors_;
  const StagedFile& file_;
  std::map<const Format*, WeightEncoder> encoders_;
  std::vector<Chunk> chunks_;
  std::vector<std::atomic<int64_t>> chunks_left_;
};

}  // namespace

Summary write_tensors(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& tensors, const StagedFile& file,
                      const Job& job) {
  Summary summary;
  for (const PlannedTensor& tensor : tensors) {
    summary.weights += tensor.rows() * tensor.cols();
    summary.bytes += tensor.bytes(0) + tensor.bytes(1) + tensor.bytes(2);
    ++summary.tensors[tensor.format->name];
  }
  for (const MappedFile* input : checkpoint.files()) input->release(input->bytes());  // headers and norms
  checkpoint.reading([&] { Pipeline(checkpoint, tensors, file).run(job, summary.weights); });
  return summary;
}

}  // namespace bitmill::convert
