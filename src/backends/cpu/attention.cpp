// Attention over the paged cache. A task takes a few tokens' queries that share a KV head through the pages that they
// see. Where that makes too few tasks, as in decoding, the pages are split as well and the pieces merged afterwards.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "backends/cpu/cpu_ops.h"
#include "backends/cpu/kv_pages.h"

namespace bitmill::cpu {
namespace {

constexpr int64_t kBlockQueries = 48;
// Neither depends on the number of threads, so neither does the result.
constexpr int64_t kEnoughTasks = 64;
constexpr int64_t kMinSplitPages = 8;

struct Shape {
  int64_t dim;
  int64_t value_dim;
  int64_t kv_heads;
  int64_t group;         // query heads for each KV head
  int64_t block_tokens;  // in a task
  int64_t angles;        // room for one row's cosines, or its sines
  int64_t sparse_pages;  // of the table, or 0

  explicit Shape(const Attention& op)
      : dim(op.cache.layout.head_dim),
        value_dim(op.cache.layout.value_dim()),
        kv_heads(op.cache.layout.heads),
        group(op.q ? op.q.cols / (kv_heads * value_dim) : 1),
        block_tokens(std::max<int64_t>(1, std::min(kBlockQueries / group, op.batch.positions.cols))),
        angles(op.rotation ? round_up(op.rotation.frequencies.cols, kMaxLanes) : 0),
        sparse_pages(op.variant.blocks ? op.batch.page_table.cols : 0) {}

  [[nodiscard]] int64_t queries() const { return block_tokens * group; }
};

/// Consecutive rows of one sequence, and the pages of its table that any of them sees.
struct Block {
  int64_t sequence;
  int64_t first_row;
  int64_t tokens;
  int64_t position;  // of the first row
  int64_t length;    // of the sequence
  int64_t first_page;
  int64_t end_page;
};

/// The state of a task's softmax.
struct Partial {
  float* outputs;
  float* maxima;
  float* totals;

  static int64_t floats(const Shape& s) { return round_up(s.queries() * (s.dim + kMaxLanes + 1), 2 * kMaxLanes); }
  Partial(float* memory, const Shape& s)
      : outputs(memory), maxima(memory + s.queries() * (s.dim + kMaxLanes)), totals(memory + s.queries() * s.dim) {}
};

struct SharedScratch {
  Block* blocks;
  float* angles;  // [row][cosines, sines]
  float* partials;

  SharedScratch(Carver& carver, const Attention& op, const Shape& s)
      : blocks(carver.take<Block>(op.batch.positions.cols / s.block_tokens + op.batch.page_table.rows)),
        angles(carver.take<float>(op.batch.positions.cols * 2 * s.angles)),
        partials(carver.take<float>(kEnoughTasks * Partial::floats(s))) {}
};

struct ThreadScratch {
  float* queries;
  int64_t* first_keys;
  int64_t* end_keys;
  float* scores;
  float* widened;
  float* partial;
  uint32_t* chosen;

  ThreadScratch(Carver& carver, const Shape& s)
      : queries(carver.take<float>(s.queries() * s.dim)),
        first_keys(carver.take<int64_t>(s.queries())),
        end_keys(carver.take<int64_t>(s.queries())),
        scores(carver.take<float>(s.queries() * kPageTokens)),
        widened(carver.take<float>(kPageTokens * s.dim)),
        partial(carver.take<float>(Partial::floats(s))),
        chosen(carver.take<uint32_t>(s.sparse_pages * s.block_tokens)) {}
};

class AttentionRun {
 public:
  AttentionRun(const Attention& op, Context& context)
      : op_(op),
        context_(context),
        kernels_(context.kernels),
        s_(op),
        shared_(context.carve_shared<SharedScratch>(op, s_)) {}

  void run() {
    list_blocks();
    // All stores come first: a sequence may read pages of a shared prefix that another one fills in this step.
    context_.for_each_row(blocks_, 4 * s_.block_tokens * s_.kv_heads * s_.dim,
                          [&](int64_t index, int thread) { store(shared_.blocks[index], thread); });
    if (!op_.q || blocks_ == 0) return;
    const int64_t wholes = blocks_ * s_.kv_heads;
    if (!op_.batch_invariant)
      splits_ = std::max<int64_t>(1, std::min(kEnoughTasks / wholes, most_pages_ / kMinSplitPages));
    context_.pool.run(wholes * splits_, [&](int64_t task, int thread) {
      const auto scratch = context_.carve_for_thread<ThreadScratch>(thread, s_);
      float* partial = splits_ == 1 ? scratch.partial : shared_.partials + task * Partial::floats(s_);
      attend(task / splits_, task % splits_, {partial, s_}, scratch);
      if (splits_ == 1) merge(task, partial);
    });
    if (splits_ == 1) return;
    context_.for_each_row(wholes, splits_ * s_.queries() * s_.dim, [&](int64_t whole, int /*thread*/) {
      merge(whole, shared_.partials + whole * splits_ * Partial::floats(s_));
    });
  }

 private:
  void list_blocks() {
    const Batch& batch = op_.batch;
    for (int64_t sequence = 0; sequence < batch.page_table.rows; ++sequence) {
      const int64_t first = element<int32_t>(batch.starts, 0, sequence);
      const int64_t end = element<int32_t>(batch.starts, 0, sequence + 1);
      if (!context_.check(first, end) || !context_.check(end - 1, batch.positions.cols)) return;
      const int64_t start = element<int32_t>(batch.positions, 0, first);
      const int64_t length = start + end - first;
      if (!context_.check(start, length) || !context_.check(length - 1, batch.page_table.cols * kPageTokens)) continue;
      for (int64_t row = first; row < end; row += s_.block_tokens) {
        const int64_t tokens = std::min(s_.block_tokens, end - row);
        const int64_t position = start + row - first;
        const int64_t first_page = op_.variant.first_key(position) / kPageTokens;
        const int64_t end_page = ceil_div(op_.variant.end_key(position + tokens - 1, length), kPageTokens);
        shared_.blocks[blocks_++] = {sequence, row, tokens, position, length, first_page, end_page};
        most_pages_ = std::max(most_pages_, end_page - first_page);
      }
    }
  }

  [[nodiscard]] std::optional<HeadPage> find_page(const Block& block, int64_t index, int64_t head) const {
    const int64_t page = element<int32_t>(op_.batch.page_table, block.sequence, index);
    if (!context_.check(page, op_.cache.pages)) return std::nullopt;
    return head_page(op_.cache, page, head);
  }

  void load_head(const Tensor& tensor, int64_t row, int64_t head, const RmsScale& norm, float* out) const {
    kernels_.convert(row_of(tensor, row).from(head * s_.value_dim), {out}, s_.value_dim);
    if (norm) kernels_.rms_scale(norm, out, s_.value_dim);
    if (op_.cache.layout.latent > 0) {
      const Row rest =
          &tensor == &op_.q ? row_of(op_.q_rotary, row * s_.group + head) : row_of(tensor, row).from(s_.value_dim);
      out += s_.value_dim;
      kernels_.convert(rest, {out}, s_.dim - s_.value_dim);
    }
    const float* cosines = shared_.angles + row * 2 * s_.angles;
    if (op_.rotation) kernels_.rotate(op_.rotation, cosines, cosines + s_.angles, out);
  }

  /// Replaces the angles of the pairs that a further row of the rotary positions turns.
  void turn_other_axes(int64_t row, float* spare) const {
    float* angles = shared_.angles + row * 2 * s_.angles;
    for (int64_t axis = 1; axis < op_.batch.rotary_positions.rows; ++axis) {
      kernels_.angles(op_.rotation, element<int32_t>(op_.batch.rotary_positions, axis, row), spare, spare + s_.angles);
      for (int64_t pair = 0; pair < op_.rotary_axes.cols; ++pair) {
        if (element<int32_t>(op_.rotary_axes, 0, pair) != axis) continue;
        angles[pair] = spare[pair];
        angles[s_.angles + pair] = spare[s_.angles + pair];
      }
    }
  }

  void store(const Block& block, int thread) const {
    const std::span<float> key(context_.carve_for_thread<ThreadScratch>(thread, s_).widened, s_.dim);
    const std::span<float> value(key.data() + s_.dim, s_.dim);
    const Tensor& rotary = op_.batch.rotary_positions ? op_.batch.rotary_positions : op_.batch.positions;
    for (int64_t t = 0; t < block.tokens; ++t) {
      const int64_t row = block.first_row + t;
      const int64_t position = block.position + t;
      float* cosines = shared_.angles + row * 2 * s_.angles;
      if (op_.rotation) kernels_.angles(op_.rotation, element<int32_t>(rotary, 0, row), cosines, cosines + s_.angles);
      if (op_.rotary_axes) turn_other_axes(row, key.data());
      for (int64_t head = 0; op_.k && head < s_.kv_heads; ++head) {
        const std::optional<HeadPage> page = find_page(block, position / kPageTokens, head);
        if (!page) break;
        load_head(op_.k, row, head, op_.k_norm, key.data());
        if (op_.v) kernels_.convert(row_of(op_.v, row).from(head * s_.dim), {value.data()}, s_.dim);
        store_token(kernels_, *page, position % kPageTokens, key, value);
      }
    }
  }

  // A whole is a block and a KV head. Threads start on runs of consecutive wholes, which then share a head's pages.
  [[nodiscard]] const Block& block_of(int64_t whole) const { return shared_.blocks[whole % blocks_]; }
  [[nodiscard]] int64_t head_of(int64_t whole) const { return whole / blocks_; }

  /// Fills `QueryBlock::chosen`.
  void mark_chosen(const Block& block, uint32_t* chosen) const {
    const KeyBlocks& blocks = op_.variant.blocks;
    std::fill_n(chosen, block.end_page * block.tokens, 0);
    for (int64_t t = 0; t < block.tokens; ++t) {
      const auto mark = [&](int64_t index) {
        const int64_t key = index * blocks.size;
        chosen[key / kPageTokens * block.tokens + t] |= ~0U >> (kPageTokens - blocks.size) << key % kPageTokens;
      };
      const int64_t position = block.position + t;
      const int64_t whole = blocks.whole(position);
      if (whole * blocks.size <= position) mark(whole);
      for (int64_t i = 0; i < std::min(whole, blocks.chosen.cols); ++i) {
        const int64_t index = blocks.block(block.first_row + t, position, i);
        if (context_.check(index, whole)) mark(index);
      }
    }
  }

  void attend(int64_t whole, int64_t split, const Partial& partial, const ThreadScratch& scratch) const {
    const Block& block = block_of(whole);
    const int64_t rows = block.tokens * s_.group;
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t t = i / s_.group;
      float* query = scratch.queries + i * s_.dim;
      load_head(op_.q, block.first_row + t, head_of(whole) * s_.group + i % s_.group, op_.q_norm, query);
      scratch.first_keys[i] = op_.variant.first_key(block.position + t);
      scratch.end_keys[i] = op_.variant.end_key(block.position + t, block.length);
    }
    std::fill_n(partial.outputs, rows * s_.dim, 0.0F);
    std::fill_n(partial.totals, rows * kMaxLanes, 0.0F);
    std::fill_n(partial.maxima, rows, std::numeric_limits<float>::lowest());
    const QueryBlock queries{.rows = rows,
                             .dim = s_.dim,
                             .scale = op_.scale,
                             .variant = &op_.variant,
                             .queries = scratch.queries,
                             .first_keys = scratch.first_keys,
                             .end_keys = scratch.end_keys,
                             .outputs = partial.outputs,
                             .maxima = partial.maxima,
                             .totals = partial.totals,
                             .scores = scratch.scores,
                             .widened = scratch.widened,
                             .group = s_.group,
                             .first_head = head_of(whole) * s_.group,
                             .position = block.position,
                             .value_dim = s_.value_dim,
                             .chosen = op_.variant.blocks ? scratch.chosen : nullptr};
    if (op_.variant.blocks) mark_chosen(block, scratch.chosen);
    const int64_t pages = block.end_page - block.first_page;
    const int64_t end = block.first_page + pages * (split + 1) / splits_;
    for (int64_t index = block.first_page + pages * split / splits_; index < end; ++index) {
      const auto is_zero = [](uint32_t word) { return word == 0; };
      if (op_.variant.blocks &&
          std::ranges::all_of(std::span(scratch.chosen + index * block.tokens, block.tokens), is_zero))
        continue;
      std::optional<HeadPage> page = find_page(block, index, head_of(whole));
      if (!page) continue;
      const auto next = index + 1 < block.end_page ? find_page(block, index + 1, head_of(whole)) : page;
      page->next = next ? next->keys - page->keys : 0;
      kernels_.attend(queries, *page, index * kPageTokens);
    }
  }

  /// Combines a whole's splits, which lie one after another, in the outputs of the first.
  void merge(int64_t whole, float* partials) const {
    const Block& block = block_of(whole);
    const auto split = [&](int64_t index) { return Partial(partials + index * Partial::floats(s_), s_); };
    const int64_t first_head = head_of(whole) * s_.group;
    Elementwise step;
    for (int64_t i = 0; i < block.tokens * s_.group; ++i) {
      const int64_t head = first_head + i % s_.group;
      const float sink = op_.variant.sinks ? element<float>(op_.variant.sinks, 0, head) : -INFINITY;
      float highest = sink;
      for (int64_t j = 0; j < splits_; ++j) highest = std::max(highest, split(j).maxima[i]);
      float fades[kEnoughTasks];
      float total = op_.variant.sinks ? std::exp(sink - highest) : 0;
      for (int64_t j = 0; j < splits_; ++j) {
        const float* totals = split(j).totals + i * kMaxLanes;
        fades[j] = split(j).maxima[i] == highest ? 1 : std::exp(split(j).maxima[i] - highest);
        total += fades[j] * std::reduce(totals, totals + kMaxLanes);
      }
      const Tensor y = op_.y.row_range(block.first_row + i / s_.group, 1).col_range(head * s_.value_dim, s_.value_dim);
      const auto output = [&](int64_t j) { return Tensor{split(j).outputs + i * s_.dim, DType::f32, 1, s_.value_dim}; };
      for (int64_t j = 0; j < splits_; ++j) {
        step.a = output(j);
        step.c = j == 0 ? Tensor{} : output(0);
        step.y = j + 1 == splits_ ? y : output(0);
        step.scale = total == 0 ? 0 : fades[j] / total;
        kernels_.elementwise(step, 0, 0, s_.value_dim);
      }
    }
  }

  const Attention& op_;
  Context& context_;
  const Kernels& kernels_;
  Shape s_;
  SharedScratch shared_;
  int64_t blocks_ = 0;
  int64_t most_pages_ = 0;
  int64_t splits_ = 1;
};

}  // namespace

ScratchSize scratch_size(const Attention& op) {
  const Shape shape(op);
  return {measure<SharedScratch>(op, shape), measure<ThreadScratch>(shape)};
}

void execute(const Attention& op, Context& context) { AttentionRun(op, context).run(); }

}  // namespace bitmill::cpu
