// A matmul in three steps: order the rows by expert, quantize them, and multiply blocks of them by blocks of panels.
#include <algorithm>
#include <utility>

#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/cpu_weights.h"

namespace bitmill::cpu {
namespace {

using Part = CpuWeights::Part;

// A task's sums, and one chunk of its activations, stay in the second-level cache.
constexpr int64_t kMaxTaskTokens = 264;
constexpr int64_t kMaxTaskRows = 128;
constexpr int64_t kTokenMultiple = 12;  // of every level's tokens in a pass
// With fewer tokens than this the weights are the larger stream, and a task reads them in the order of memory.
constexpr int64_t kStreamingTokens = 16;
constexpr int64_t kTasksPerThread = 12;
// A matrix unit first decodes the weights, which this many tokens repay. It then reads x so fast that a task needs
// more rows to share it.
constexpr int64_t kFewestMatrixTokens = 24;
constexpr int64_t kMatrixTaskRows = 256;
constexpr int64_t kMatrixTasksPerThread = 4;

/// Consecutive slots that use one expert. A slot is a row of x, or with experts a (token, choice) pair.
struct Segment {
  int64_t expert;
  int64_t first;
  int64_t count;
};

int64_t slot_count(const Matmul& op) { return op.expert_ids ? op.expert_ids.rows * op.expert_ids.cols : op.x.rows; }

/// It rounds differently from the kernels for few tokens.
bool uses_matrix_unit(const Matmul& op) {
  const CpuWeights& w = weights_of(op.w);
  return w.kernels().multiply_bf16 != nullptr && !op.batch_invariant &&
         slot_count(op) >= kFewestMatrixTokens * (op.expert_ids ? w.shape().experts : 1) &&
         std::ranges::all_of(w.parts(), [](const Part& part) { return part.format.input.integer; });
}

/// A task writes a few cache lines of each row, which is no stream that the hardware would follow.
constexpr int64_t kResultsAhead = 6;  // tokens
void prefetch_result(Row y, int64_t count) {
  for (int64_t col = 0; col < count; col += kMaxLanes) __builtin_prefetch(y.from(col).data, /*rw=*/1);
}

/// The activations in one layout, as [chunk][slot].
struct Input {
  InputLayout layout;
  bool bf16;  // for the matrix unit, whatever the layout
  std::byte* chunks;

  [[nodiscard]] int64_t chunk_bytes() const {
    return bf16 ? sizeof(Bf16Chunk) : layout.integer ? sizeof(QuantizedChunk) : sizeof(FloatChunk);
  }
};

struct SharedScratch {
  Input* inputs;  // for each part; parts with one layout have the same chunks
  Segment* segments;
  int64_t* expert_ends = nullptr;
  int64_t* pairs = nullptr;  // of each slot
  Tensor unmixed;            // each pair's result

  SharedScratch(Carver& carver, const Matmul& op) {
    const CpuWeights& w = weights_of(op.w);
    const int64_t slots = slot_count(op);
    inputs = carver.take<Input>(std::ssize(w.parts()));
    const bool bf16 = uses_matrix_unit(op);
    const int64_t spare = bf16 ? kMatrixRows : 0;  // the unit reads whole registers of tokens
    for (const Part& part : w.parts()) {
      const auto same =
          std::ranges::find_if(w.parts(), [&](const Part& p) { return bf16 || p.format.input == part.format.input; });
      Input input{part.format.input, bf16, nullptr};
      const int64_t bytes =
          checked_mul(checked_mul(slots, ceil_div(w.padded_cols(), kChunkCols)) + spare, input.chunk_bytes());
      if (same->index == part.index) input.chunks = carver.take<std::byte>(bytes);
      if (inputs != nullptr) inputs[part.index] = same->index == part.index ? input : inputs[same->index];
    }
    segments = carver.take<Segment>(slots / kMaxTaskTokens + w.shape().experts);
    if (op.expert_ids) {
      expert_ends = carver.take<int64_t>(w.shape().experts + 1);
      pairs = carver.take<int64_t>(slots);
    }
    if (op.expert_mix) unmixed = {carver.take<float>(checked_mul(slots, op.y.cols)), DType::f32, slots, op.y.cols};
  }
};

struct ThreadScratch {
  float* row;
  float* sums;
  std::byte* panels;

  ThreadScratch(Carver& carver, const Matmul& op) {
    const CpuWeights& w = weights_of(op.w);
    const int64_t rows = uses_matrix_unit(op) ? kMatrixTaskRows : kMaxTaskRows;
    int64_t repacked = 0;
    for (const Part& part : w.parts()) {
      repacked = std::max(repacked, w.scratch_bytes(part, rows / part.format.lanes));
    }
    row = carver.take<float>(w.padded_cols());
    sums = carver.take<float>(rows * round_up(std::min(kMaxTaskTokens, slot_count(op)), kMatrixRows));
    panels = carver.take<std::byte>(repacked);
  }
};

class MatmulRun {
 public:
  MatmulRun(const Matmul& op, Context& context)
      : op_(op),
        context_(context),
        kernels_(context.kernels),
        w_(weights_of(op.w)),
        on_matrix_unit_(uses_matrix_unit(op)),
        shared_(context.carve_shared<SharedScratch>(op)) {}

  void run() {
    if (op_.expert_ids) {
      sort_by_expert();
    } else {
      add_segments(op_.w.expert, op_.x.rows);
    }
    if (slots_ > 0) {
      context_.for_each_row(slots_, op_.x.cols, [&](int64_t slot, int thread) { prepare_input(slot, thread); });
      multiply();
    }
    if (op_.expert_mix) {
      context_.for_each_row(op_.y.rows, op_.y.cols * op_.expert_ids.cols,
                            [&](int64_t token, int /*thread*/) { mix(token); });
    }
  }

 private:
  [[nodiscard]] ThreadScratch scratch_of(int thread) const {
    return context_.carve_for_thread<ThreadScratch>(thread, op_);
  }

  [[nodiscard]] int64_t pair_of(int64_t slot) const { return op_.expert_ids ? shared_.pairs[slot] : slot; }
  [[nodiscard]] Row result_of(int64_t pair) const { return row_of(op_.expert_mix ? shared_.unmixed : op_.y, pair); }
  [[nodiscard]] bool accumulates_at_once() const { return op_.accumulate && !op_.expert_mix; }

  /// Gives an expert the next `count` slots, in segments of about equal size.
  void add_segments(int64_t expert, int64_t count) {
    if (count == 0) return;
    const int64_t step =
        round_up(ceil_div(count, ceil_div(count, kMaxTaskTokens)), on_matrix_unit_ ? kMatrixRows : kTokenMultiple);
    for (int64_t done = 0; done < count; done += step) {
      shared_.segments[segments_++] = {expert, slots_ + done, std::min(step, count - done)};
    }
    slots_ += count;
  }

  /// A counting sort. Pairs whose expert does not exist get no slot.
  void sort_by_expert() {
    const int64_t experts = w_.shape().experts;
    const auto for_each_pair = [&](const auto& body) {
      for (int64_t token = 0, pair = 0; token < op_.expert_ids.rows; ++token) {
        for (int64_t j = 0; j < op_.expert_ids.cols; ++j, ++pair) {
          const int64_t id = element<int32_t>(op_.expert_ids, token, j);
          body(pair, context_.check(id, experts) ? id : experts);
        }
      }
    };
    int64_t* ends = shared_.expert_ends;
    std::fill_n(ends, experts + 1, 0);
    for_each_pair([&](int64_t /*pair*/, int64_t expert) { ++ends[expert]; });
    for (int64_t expert = 0; expert < experts; ++expert) add_segments(expert, std::exchange(ends[expert], slots_));
    for_each_pair([&](int64_t pair, int64_t expert) {
      if (expert < experts) {
        shared_.pairs[ends[expert]++] = pair;
      } else if (!accumulates_at_once()) {
        clear(result_of(pair), op_.y.cols);
      }
    });
  }

  void prepare_input(int64_t slot, int thread) const {
    const bool shared_by_choices = op_.expert_ids && op_.x.rows == op_.expert_ids.rows;
    const Row x = row_of(op_.x, pair_of(slot) / (shared_by_choices ? op_.expert_ids.cols : 1));
    auto* values = static_cast<float*>(x.data);
    if (op_.norm || x.dtype != DType::f32 || op_.x.cols != w_.padded_cols()) {
      values = scratch_of(thread).row;
      kernels_.convert(x, {values}, op_.x.cols);
      if (op_.norm) kernels_.rms_scale(op_.norm, values, op_.x.cols);
      std::fill(values + op_.x.cols, values + w_.padded_cols(), 0.0F);
    }
    for (const Input* input = shared_.inputs; input < shared_.inputs + w_.parts().size(); ++input) {
      if (std::ranges::find(shared_.inputs, input, input->chunks, &Input::chunks) != input) continue;
      for (int64_t first = 0; first < w_.padded_cols(); first += kChunkCols) {
        std::byte* out = input->chunks + (first / kChunkCols * slots_ + slot) * input->chunk_bytes();
        const int cols = chunk_cols(w_.padded_cols(), first);
        if (input->bf16) {
          kernels_.convert({values + first}, {out, DType::bf16}, cols);
        } else if (input->layout.integer) {
          kernels_.quantize(input->layout, values + first, cols, *reinterpret_cast<QuantizedChunk*>(out));
        } else {
          std::copy_n(values + first, cols, reinterpret_cast<FloatChunk*>(out)->values);
        }
      }
    }
  }

  /// As many as suit the kernel, in a number of tasks that the threads can share evenly.
  [[nodiscard]] int64_t panels_per_task() const {
    const int64_t tokens = slots_ / segments_;
    if (tokens > 1 && tokens < kStreamingTokens) return 1;
    const int64_t panels = segments_ * ceil_div(w_.shape().rows, kernels_.panel_rows());
    const int64_t share = ceil_div(panels, context_.pool.threads());
    if (on_matrix_unit_) {
      const int64_t most = kMatrixTaskRows / kernels_.panel_rows();
      return ceil_div(share, std::max(ceil_div(share, most), kMatrixTasksPerThread));
    }
    const int64_t most = tokens == 1 ? kStreams / kPanelTiles : kMaxTaskRows / kernels_.panel_rows();
    return ceil_div(share, std::max(ceil_div(share, most), tokens == 1 ? 2 : kTasksPerThread));
  }

  void multiply() {
    const int64_t step = panels_per_task();
    int64_t blocks = 0;
    for (const Part& part : w_.parts()) blocks += ceil_div(part.panels, step);
    context_.pool.run(segments_ * blocks, [&](int64_t task, int thread) {
      const Part* part = w_.parts().data();
      int64_t block = task % blocks;
      for (; block * step >= part->panels; ++part) block -= ceil_div(part->panels, step);
      const int64_t first = block * step;
      multiply(shared_.segments[task / blocks], *part, first, std::min(step, part->panels - first), scratch_of(thread));
    });
  }

  void multiply(const Segment& segment, const Part& part, int64_t first_panel, int64_t panels,
                const ThreadScratch& scratch) const {
    const Input& input = shared_.inputs[part.index];
    const auto tiles = segment.count == 1 && !input.bf16 ? &CpuWeights::stored_tiles : &CpuWeights::tiles;
    const Product product{
        .format = &part.format,
        .weights = (w_.*tiles)(part, segment.expert, first_panel * kPanelTiles, panels * kPanelTiles, scratch.panels),
        .panels = panels,
        .cols = w_.padded_cols(),
        .x = input.chunks + segment.first * input.chunk_bytes(),
        .x_stride = slots_,
        .tokens = on_matrix_unit_ ? round_up(segment.count, kMatrixRows) : segment.count,
        .sums = scratch.sums};
    const auto multiply_int8 = segment.count == 1 ? kernels_.stream_int8 : kernels_.multiply_int8;
    (input.bf16 ? kernels_.multiply_bf16 : input.layout.integer ? multiply_int8 : kernels_.multiply_float)(product);

    const int64_t first = first_panel * part.panel_outputs;
    const int64_t column = part.first_output + first;
    Epilogue epilogue{.panel_stride = product.tokens * kernels_.panel_rows(),
                      .count = std::min(panels * part.panel_outputs, part.outputs - first),
                      .scale = w_.scale(part, segment.expert),
                      .up_scale = w_.scale(part, segment.expert, w_.shape().gated ? 1 : 0),
                      .gated = w_.shape().gated,
                      .bias = op_.bias ? row_of(op_.bias, segment.expert).from(column) : Row{},
                      .up_bias = op_.up_bias ? row_of(op_.up_bias, segment.expert).from(column) : Row{},
                      .clamp = op_.clamp,
                      .activation = op_.activation,
                      .accumulate = accumulates_at_once()};
    for (int64_t t = 0; t < segment.count; ++t) {
      if (t + kResultsAhead < segment.count) {
        prefetch_result(result_of(pair_of(segment.first + t + kResultsAhead)).from(column), epilogue.count);
      }
      epilogue.sums = scratch.sums + t * kernels_.panel_rows();
      epilogue.y = result_of(pair_of(segment.first + t)).from(column);
      kernels_.finish(epilogue);
    }
  }

  /// Sums in the order of the choices, in f32, in the row of the first.
  void mix(int64_t token) const {
    const int64_t choices = op_.expert_ids.cols;
    const Tensor y = op_.y.row_range(token, 1);
    const Tensor sum = shared_.unmixed.row_range(token * choices, 1);
    for (int64_t j = 0; j < choices; ++j) {
      const Tensor start = op_.accumulate ? y : Tensor{};
      const Elementwise step{.a = shared_.unmixed.row_range(token * choices + j, 1),
                             .c = j == 0 ? start : sum,
                             .y = j + 1 == choices ? y : sum,
                             .scale = element<float>(op_.expert_mix, token, j)};
      kernels_.elementwise(step, 0, 0, y.cols);
    }
  }

  const Matmul& op_;
  Context& context_;
  const Kernels& kernels_;
  const CpuWeights& w_;
  bool on_matrix_unit_;
  SharedScratch shared_;
  int64_t slots_ = 0;
  int64_t segments_ = 0;
};

}  // namespace

ScratchSize scratch_size(const Matmul& op) { return {measure<SharedScratch>(op), measure<ThreadScratch>(op)}; }

void execute(const Matmul& op, Context& context) { MatmulRun(op, context).run(); }

}  // namespace bitmill::cpu
