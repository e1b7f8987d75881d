// The indexer of sparse attention. A page is a row of f16 for each token, and then each row's scale.
#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/kv_pages.h"

namespace bitmill::cpu {
namespace {

using IndexHead = std::array<float, kMaxIndexDim>;

struct IndexScratch {
  float* queries;
  float* scores;
  int32_t* order;

  IndexScratch(Carver& carver, const ChooseBlocks& op)
      : queries(carver.take<float>(op.q.cols)),
        scores(carver.take<float>(op.batch.page_table.cols * kPageTokens / op.blocks.size)),
        order(carver.take<int32_t>(op.batch.page_table.cols * kPageTokens / op.blocks.size)) {}
};

class IndexRun {
 public:
  IndexRun(const ChooseBlocks& op, Context& context)
      : op_(op), context_(context), kernels_(context.kernels), dim_(op.k.cols) {}

  void run() const {
    const Batch& batch = op_.batch;
    for (int64_t sequence = 0; sequence < batch.page_table.rows; ++sequence) {
      const int64_t first = element<int32_t>(batch.starts, 0, sequence);
      const int64_t end = element<int32_t>(batch.starts, 0, sequence + 1);
      if (!context_.check(first, end) || !context_.check(end - 1, op_.q.rows)) return;
      for (int64_t row = first; row < end; ++row) store(sequence, row);
    }
    const int32_t* starts = &element<int32_t>(batch.starts, 0, 0);
    context_.pool.run(op_.q.rows, [&](int64_t row, int thread) {
      const int64_t sequence = std::upper_bound(starts + 1, starts + batch.page_table.rows, row) - (starts + 1);
      choose(sequence, row, context_.carve_for_thread<IndexScratch>(thread, op_));
    });
  }

 private:
  struct Slot {
    uint16_t* halves;
    float* scale;
  };

  [[nodiscard]] std::optional<Slot> find(int64_t sequence, int64_t position) const {
    if (!context_.check(position, op_.batch.page_table.cols * kPageTokens)) return std::nullopt;
    const int64_t index = element<int32_t>(op_.batch.page_table, sequence, position / kPageTokens);
    if (!context_.check(index, op_.cache.pages)) return std::nullopt;
    const HeadPage page = head_page(op_.cache, index, 0);
    const int64_t token = position % kPageTokens;
    return Slot{reinterpret_cast<uint16_t*>(page.keys) + token * dim_, page.key_scales + token};
  }

  /// Normalises and turns `count` adjacent heads.
  void transform(float* heads, int64_t count, const RmsScale& norm, int64_t position) const {
    IndexHead cosines, sines;
    kernels_.angles(op_.rotation, static_cast<int32_t>(position), cosines.data(), sines.data());
    for (float* head = heads; head < heads + count * dim_; head += dim_) {
      kernels_.rms_scale(norm, head, dim_);
      kernels_.rotate(op_.rotation, cosines.data(), sines.data(), head);
    }
  }

  void store(int64_t sequence, int64_t row) const {
    const int64_t position = element<int32_t>(op_.batch.positions, 0, row);
    const std::optional<Slot> slot = find(sequence, position);
    if (!slot) return;
    IndexHead key;
    kernels_.convert(row_of(op_.k, row), {key.data()}, dim_);
    *slot->scale = store_f16(kernels_, std::span(key).first(dim_), slot->halves);
    const int64_t size = op_.blocks.size;
    if ((position + 1) % size != 0) return;
    key.fill(0);
    const Tensor mean{key.data(), DType::f32, 1, dim_};
    for (int64_t back = size - 1; back >= 0; --back) {
      const Tensor term{slot->halves - back * dim_, DType::f16, 1, dim_};
      const float scale = slot->scale[-back] / static_cast<float>(size);
      kernels_.elementwise({.a = term, .c = mean, .y = mean, .scale = scale}, 0, 0, dim_);
    }
    transform(key.data(), 1, op_.k_norm, position + 1 - size);
    *slot->scale = store_f16(kernels_, std::span(key).first(dim_), slot->halves);
  }

  void choose(int64_t sequence, int64_t row, const IndexScratch& scratch) const {
    const int64_t position = element<int32_t>(op_.batch.positions, 0, row);
    const int64_t budget = op_.blocks.chosen.cols;
    const int64_t blocks = op_.blocks.whole(position);
    int32_t* chosen = &element<int32_t>(op_.blocks.chosen, row, 0);
    if (blocks <= budget || !find(sequence, position)) return std::iota(chosen, chosen + budget, 0);

    const int64_t heads = op_.q.cols / dim_;
    kernels_.convert(row_of(op_.q, row), {scratch.queries}, op_.q.cols);
    transform(scratch.queries, heads, op_.q_norm, position);
    for (int64_t block = 0; block < blocks; ++block) {
      const std::optional<Slot> slot = find(sequence, (block + 1) * op_.blocks.size - 1);
      const float score = slot ? kernels_.index_score(scratch.queries, heads, dim_, slot->halves) * *slot->scale : 0;
      scratch.scores[block] = std::max(0.0F, score);  // and so never NaN, which has no order
    }
    std::iota(scratch.order, scratch.order + blocks, 0);
    std::nth_element(scratch.order, scratch.order + budget, scratch.order + blocks, [&](int32_t a, int32_t b) {
      return scratch.scores[a] != scratch.scores[b] ? scratch.scores[a] > scratch.scores[b] : a < b;
    });
    std::sort(chosen, std::copy_n(scratch.order, budget, chosen));
  }

  const ChooseBlocks& op_;
  Context& context_;
  const Kernels& kernels_;
  int64_t dim_;
};

}  // namespace

ScratchSize scratch_size(const ChooseBlocks& op) { return {.each_thread = measure<IndexScratch>(op)}; }

void execute(const ChooseBlocks& op, Context& context) { IndexRun(op, context).run(); }

}  // namespace bitmill::cpu
