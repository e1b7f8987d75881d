#include "backends/gpu/prepare.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "gpu/kernels/tiles/row_scales.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kSlabBytes = 4 << 20;
constexpr int kUploadThreads = 8;  // one thread cannot copy out of the page cache as fast as the bus carries

class PreparedWeights final : public GpuWeights {
 public:
  PreparedWeights(const Device& device, WeightShape shape, std::vector<Segment> segments, std::vector<Buffer> memory)
      : GpuWeights(device, shape, std::move(segments)), memory_(std::move(memory)) {}

 private:
  std::vector<Buffer> memory_;
};

/// Where a part of each expert goes.
struct Destination {
  size_t segment;
  int64_t first_row;
};

/// Whether gate and up, or the experts, differ in `Matrix::scale`.
bool has_several_scales(const WeightSource& source) {
  for (int64_t i = 0; i < std::ssize(source.parts); ++i) {
    if (source.parts[i].scale != source.parts[source.gated ? 0 : i % source.parts_per_expert()].scale) return true;
  }
  return false;
}

/// Joins neighbours that have one format and meet between two rows of tiles.
std::vector<Destination> form_segments(const WeightSource& source, std::vector<Segment>& segments) {
  std::vector<Destination> destinations;
  const bool several_scales = has_several_scales(source);
  int64_t outputs = 0;
  for (const Matrix& part : std::span(source.parts).first(source.parts_per_expert())) {
    const bool scales_in_tiles = several_scales && !part.format->is_dense();
    const float scale = scales_in_tiles ? 1 : part.scale;
    const Matrix* last = segments.empty() ? nullptr : &segments.back().matrix;
    const bool joins = last != nullptr && last->format == part.format && last->scale == scale &&
                       (source.gated || last->rows % kTileRows == 0);
    if (!joins) {
      segments.push_back({.matrix = {part.format, 0, part.cols, {}, scale},
                          .gated = source.gated,
                          .experts = source.experts,
                          .first_output = outputs});
      if (part.format->code.encoding != Encoding::f32)
        segments.back().tiles = TileLayout(*part.format, part.cols, scales_in_tiles);
    }
    destinations.push_back({segments.size() - 1, segments.back().matrix.rows});
    segments.back().matrix.rows += part.rows;
    outputs += part.rows;
  }
  return destinations;
}

struct Slab {
  const Segment* segment;
  Matrix rows;
  std::optional<Matrix> up;
  std::byte* to;
};

void upload_slab(Launcher& launcher, const Slab& slab) {
  Runtime& runtime = launcher.runtime();
  if (!slab.segment->tiles) return runtime.upload(slab.to, slab.rows.streams[0], slab.rows.bytes());
  const Buffer staging = runtime.allocate_queued(slab.rows.bytes() * (slab.up ? 2 : 1), {});
  std::byte* next = staging.get();
  const auto upload = [&](Matrix matrix) {
    for (int s = 0; s < kMaxStreams; ++s) {
      const int64_t bytes = matrix.rows * matrix.row_bytes(s);
      if (bytes > 0) runtime.upload(next, matrix.streams[s], bytes);
      matrix.streams[s] = std::exchange(next, next + bytes);
    }
    return matrix;
  };
  const Matrix rows = upload(slab.rows);
  const Matrix up = slab.up ? upload(*slab.up) : Matrix();
  Plan plan = launcher.new_plan();
  lower_repack(rows, slab.up ? &up : nullptr, *slab.segment->tiles, slab.to, plan);
  launcher.run(plan, {});
}

/// The segment's row scales. Null if f16 holds its weights as they are.
Buffer measure_rows(Launcher& launcher, const Segment& segment) {
  if (!segment.tiles || !may_need_row_scales(*segment.matrix.format)) return {};
  Runtime& runtime = launcher.runtime();
  const int64_t bytes = row_scale_bytes(segment);
  // Most are dropped again, which is quick only for queued memory.
  const auto measure = [&](const Buffer& scales) {
    runtime.fill_zero(scales.get() + bytes, 4, {});
    Plan plan = launcher.new_plan();
    lower_row_scales(segment, scales.get(), plan);
    launcher.run(plan, {});
    uint32_t needed = 0;
    runtime.download(&needed, scales.get() + bytes, sizeof needed);
    return needed != 0;
  };
  if (!measure(runtime.allocate_queued(bytes + 4, {}))) return {};
  Buffer scales = runtime.allocate(bytes + 4);
  measure(scales);
  return scales;
}

/// One stream of part `index` of every expert, as a stack on the device: in place if it can be, or else a copy.
Buffer place_stack(Runtime& runtime, const WeightSource& source, int64_t index, int stream) {
  const auto part = [&](int64_t expert) { return source.parts[expert * source.parts_per_expert() + index]; };
  const int64_t bytes = part(0).rows * part(0).row_bytes(stream);
  const std::byte* start = part(0).streams[stream];
  // Off a word's boundary, every load would be of single bytes.
  bool in_place = source.mapped && std::bit_cast<uintptr_t>(start) % 4 == 0;
  for (int64_t e = 1; e < source.experts; ++e) in_place = in_place && part(e).streams[stream] == start + e * bytes;
  if (Buffer view = in_place ? runtime.map(start, bytes * source.experts) : Buffer()) return view;
  Buffer copy = runtime.allocate(checked_mul(bytes, source.experts));
  for (int64_t e = 0; e < source.experts; ++e) runtime.upload(copy.get() + e * bytes, part(e).streams[stream], bytes);
  return copy;
}

std::unique_ptr<Weights> keep_file_layout(const Device& device, Runtime& runtime, const WeightSource& source) {
  const WeightShape shape = shape_of(source);
  std::vector<Segment> segments;
  std::vector<Buffer> memory;
  bool all_copied = true;
  for (int64_t i = 0, outputs = 0; i < shape.parts; outputs += source.parts[i++].rows) {
    Matrix matrix = source.parts[i];
    for (int s = 0; s < kMaxStreams; ++s) {
      if (matrix.row_bytes(s) == 0) continue;
      matrix.streams[s] = memory.emplace_back(place_stack(runtime, source, i, s)).get();
      all_copied = all_copied && matrix.streams[s] != source.parts[i].streams[s];
    }
    segments.push_back({.matrix = matrix, .experts = source.experts, .first_output = source.gated ? 0 : outputs});
    if (source.experts > 1 && has_several_scales(source)) {
      auto* scales =
          reinterpret_cast<float*>(memory.emplace_back(runtime.allocate_host_visible(4 * source.experts)).get());
      for (int64_t e = 0; e < source.experts; ++e) scales[e] = source.parts[e * shape.parts + i].scale;
      segments.back().expert_scales = scales;
    }
  }
  if (all_copied && source.consumed) std::ranges::for_each(source.parts, source.consumed);
  return std::make_unique<PreparedWeights>(device, shape, std::move(segments), std::move(memory));
}

}  // namespace

std::unique_ptr<Weights> prepare_weights(const Device& device, Launcher& launcher, const WeightSource& source) {
  if (launcher.runtime().target().is_apple()) return keep_file_layout(device, launcher.runtime(), source);
  const WeightShape shape = shape_of(source);
  std::vector<Segment> segments;
  const std::vector<Destination> destinations = form_segments(source, segments);
  std::vector<Buffer> memory;
  for (Segment& segment : segments) {
    const int64_t bytes = segment.tiles ? segment.expert_tile_bytes() : segment.matrix.bytes();
    memory.push_back(launcher.runtime().allocate(checked_mul(bytes, source.experts)));
    segment.matrix.streams[0] = memory.back().get();
  }

  std::vector<Slab> slabs;
  for (size_t i = 0; i < source.parts.size(); ++i) {
    const Matrix& part = source.parts[i];
    const auto [index, first_row] = destinations[i % destinations.size()];
    const Segment& segment = segments[index];
    const bool interleaved = segment.gated && segment.tiles;
    if (interleaved && first_row > 0) continue;  // the up rows go with the gate's
    const Segment expert = segment.expert(static_cast<int64_t>(i / destinations.size()));
    std::byte* base = memory[index].get() + (expert.matrix.streams[0] - segment.matrix.streams[0]);
    const int64_t step = std::max<int64_t>(1, kSlabBytes / part.row_range(0, kTileRows).bytes()) * kTileRows;
    for (int64_t row = 0; row < part.rows; row += step) {
      const int64_t count = std::min(step, part.rows - row);
      const int64_t at = (first_row + row) * (interleaved ? 2 : 1);
      slabs.push_back({&segment, part.row_range(row, count),
                       interleaved ? std::optional(source.parts[i + 1].row_range(row, count)) : std::nullopt,
                       base + (segment.tiles ? at / kTileRows * segment.row_tile_bytes() : at * part.row_bytes(0))});
    }
  }
  parallel_for(
      std::ssize(slabs), [&](int64_t i) { upload_slab(launcher, slabs[i]); }, std::min(kUploadThreads, usable_cores()));
  for (Segment& segment : segments) segment.row_scales = memory.emplace_back(measure_rows(launcher, segment)).get();
  if (source.consumed) std::ranges::for_each(source.parts, source.consumed);
  return std::make_unique<PreparedWeights>(device, shape, std::move(segments), std::move(memory));
}

int64_t prepared_bytes(const Runtime& runtime, const WeightSource& source, int64_t experts) {
  std::vector<Segment> segments;
  form_segments(source, segments);
  int64_t bytes = 0;
  for (Segment& segment : segments) {
    segment.experts = experts;
    bytes += runtime.allocation_bytes(experts * (segment.tiles ? segment.expert_tile_bytes() : segment.matrix.bytes()));
    bytes += round_up(row_scale_bytes(segment) + 4, 256);  // few have these, and a cache has its table instead
  }
  return bytes;
}

std::unique_ptr<Weights> borrow_weights(const Device& device, const WeightSource& source) {
  const WeightShape shape = shape_of(source);
  const Matrix& first = source.parts[0];
  if (has_several_scales(source)) fail(ErrorKind::invalid_argument, "weights used in place must have one tensor scale");
  for (int64_t i = 0; i < std::ssize(source.parts); ++i) {
    for (int s = 0; s < kMaxStreams; ++s) {
      const std::byte* expected = first.row_range(i * first.rows, first.rows).streams[s];
      if (first.row_bytes(s) > 0 && (source.parts_per_expert() != 1 || source.parts[i].streams[s] != expected)) {
        fail(ErrorKind::invalid_argument, "weights used in place must be one matrix, or a stack without gaps");
      }
      if (i == 0 && first.row_bytes(s) > 0 && !device.can_access(expected)) {
        fail(ErrorKind::invalid_argument, "weights used in place must be in the memory of {}", device.name());
      }
    }
  }
  return std::make_unique<GpuWeights>(device, shape,
                                      std::vector<Segment>{{.matrix = first, .experts = source.experts}});
}

}  // namespace bitmill::gpu
