// Attention for one row at a time, straight from the cache into registers.
//
// A simdgroup takes a piece of one row's context for a few query heads of one KV head. It is made of slices, each of
// which holds one token's key or value across its lanes and keeps a softmax of its own. A second launch joins the
// pieces.
#include "gpu/kernels/apple/attention.h"
#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/attention/softmax.h"

namespace bitmill::gpu::apple {
namespace {

constexpr int kWarps = 4;
constexpr int kJoinColumns = 8;  // for one simdgroup
constexpr int kPieceExtra = 4;   // floats after a piece's columns: its maximum score and its sum of weights, padded

struct RowProblem {
  FlashAttentionProblem flash;
  bool ragged = false;  // or else row i is all of sequence i
  bool in_pieces = false;

  auto operator<=>(const RowProblem&) const = default;

  [[nodiscard]] int dim() const { return flash.page.head_dim; }
  [[nodiscard]] int value_dim() const { return flash.page.value_dim(); }
  [[nodiscard]] int run() const { return dim() <= 256 ? 8 : dim() <= 512 ? 16 : 32; }
  [[nodiscard]] int lanes() const { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(dim() / run()))); }
  [[nodiscard]] int slices() const { return kWarpSize / lanes(); }
  /// The tokens that a slice takes between two rescalings of its sums.
  [[nodiscard]] int turn() const { return 32 / run(); }
  [[nodiscard]] int subgroups() const { return ceil_div(flash.group, 32 / run()); }
  [[nodiscard]] int heads() const { return ceil_div(flash.group, subgroups()); }
  [[nodiscard]] int all_heads() const { return flash.page.heads * flash.group; }
};

/// `head` counts query heads over all rows.
Ptr<float> piece_result(KernelBuilder& k, int dim, U32 head, U32 piece) {
  return k.global<float>("partial") + mul_wide(head * k.scalar<uint32_t>("pieces") + piece, dim + kPieceExtra);
}

class RowAttention {
 public:
  RowAttention(KernelBuilder& k, const RowProblem& p, const PagedCache& cache, U32 row, U32 kv_head, U32 subgroup)
      : k_(k),
        p_(p),
        cache_(cache),
        row_(row),
        kv_head_(kv_head),
        first_head_(subgroup * p.heads()),
        slice_(k.lane() / p.lanes()),
        active_(p.lanes() * p.run() == p.dim() ? Bool(true) : k.lane() % p.lanes() < p.dim() / p.run()),
        column_(select(active_, k.lane() % p.lanes() * p.run(), U32(0))) {
    const int pitch = PackedQuery::pitch(p.dim());
    const Bytes queries =
        k.global<uint8_t>("queries") + mul_wide(kv_head * k.scalar<uint32_t>("rows") + row, p.flash.group * pitch);
    for (int h = 0; h < p.heads(); ++h) {
      const Bytes own = queries + min(first_head_ + h, U32(p.flash.group - 1)) * pitch;
      Vals<float> query = load_query(own, p.dim(), column_, p.run()).values();
      for (F32& v : query) v = select(active_, v, 0.0F);
      heads_.push_back(
          {std::move(query), k.variable<float>(kNoScore), k.variable<float>(), k.variables<float>(p.run())});
    }
  }

  void run(U32 piece, U32 pieces) const {
    const U32 sequence = p_.ragged ? find_sequence(k_, 0, [&](U32, U32 start) { return start <= row_; }) : row_;
    const U32 position = cache_.checked(cache_.position_of(row_));
    U32 last_position = position;
    if (p_.ragged) {
      const U32 last_row =
          min((k_.constant<uint32_t>("starts") + sequence + 1).load() - 1, k_.scalar<uint32_t>("rows") - 1);
      last_position = max(position, cache_.checked(cache_.position_of(last_row)));
    }
    const KeyRange keys = p_.flash.variant.keys(k_, position, last_position);
    const int step = p_.slices() * p_.turn();
    const U32 length = ceil_div(ceil_div(keys.last + 1 - keys.first, pieces), step) * step;
    const U32 begin = keys.first + piece * length;
    k_.loop(begin, min(begin + length, keys.last + 1), step,
            [&](U32 start) { attend(sequence, position, start, keys.last); });
    for (int h = 0; h < p_.heads(); ++h) write(h, piece);
  }

 private:
  struct Head {
    Vals<float> query;
    Var<float> max_score;
    Var<float> total;
    Vars<float> sums;
  };

  /// A token past the last reads the last one's key and value, and gets no weight.
  void attend(U32 sequence, U32 position, U32 start, U32 last) const {
    const auto token = [&](int i) { return start + slice_ + i * p_.slices(); };
    std::vector<Bytes> pages;
    Vals<uint32_t> slots;
    for (int i = 0; i < p_.turn(); ++i) {
      U32 key = p_.flash.variant.position_of_key(k_, row_, position, min(token(i), last));
      if (p_.flash.variant.is_sparse()) key = cache_.checked(key, position);
      pages.push_back(cache_.head(cache_.page_of(sequence, key), kv_head_));
      slots.push_back(key % KvPage::kTokens);
    }
    const auto load = [&](KvPage::Side side, int i) {
      return load_cached(p_.flash.page, pages[i], side, slots[i], column_, p_.run());
    };
    std::vector<Vals<float>> weights(p_.heads());
    for (int i = 0; i < p_.turn(); ++i) {
      const ScaledRun key = load(KvPage::keys, i);
      for (int h = 0; h < p_.heads(); ++h) {
        F32 score = 0.0F;
        for (int c = 0; c < p_.run(); ++c) score = fma(key.numbers[c], heads_[h].query[c], score);
        score = p_.flash.variant.score(k_, warp_sum(score, {p_.lanes()}) * key.factor);
        if (p_.flash.variant.is_biased()) {
          const U32 head = kv_head_ * p_.flash.group + min(first_head_ + h, U32(p_.flash.group - 1));
          score = Variant::with_bias(k_, score, head, position, token(i));
        }
        weights[h].push_back(select(token(i) <= last, score, -kInfinity));
      }
    }
    std::vector<ScaledRun> values;
    for (int i = 0; i < p_.turn(); ++i) values.push_back(load(KvPage::values, i));
    for (int h = 0; h < p_.heads(); ++h) {
      const Head& head = heads_[h];
      const F32 old_max = *head.max_score;
      const F32 highest = max(old_max, maximum(weights[h]));
      const F32 factor = exp2(old_max - highest);
      for (F32& weight : weights[h]) weight = exp2(weight - highest);
      Vals<float> sums = read(head.sums);
      for (int c = 0; c < p_.run(); ++c) {
        sums[c] = sums[c] * factor;
        for (int i = 0; i < p_.turn(); ++i)
          sums[c] = fma(weights[h][i] * values[i].factor, values[i].numbers[c], sums[c]);
      }
      assign(head.sums, sums);
      head.total.set(fma(*head.total, factor, sum(weights[h])));
      head.max_score.set(highest);
    }
  }

  /// Joins the slices.
  void write(int h, U32 piece) const {
    const Head& head = heads_[h];
    const Lanes across{p_.slices(), p_.lanes()};
    const F32 highest = warp_max(*head.max_score, across);
    const F32 factor = exp2(*head.max_score - highest);
    const F32 total = warp_sum(*head.total * factor, across);
    Vals<float> sums = read(head.sums);
    for (F32& v : sums) v = warp_sum(v * factor, across) * (p_.in_pieces ? F32(1.0F) : reciprocal(total));
    const Bool has_values = p_.value_dim() < p_.dim() ? column_ < p_.value_dim() : Bool(true);
    k_.when(active_ & has_values & (slice_ == 0) & (first_head_ + h < p_.flash.group), [&] {
      const U32 index = kv_head_ * p_.flash.group + first_head_ + h;
      if (!p_.in_pieces) {
        const F32 share = p_.flash.variant.share_of_keys(k_, index, highest + log2(total));
        for (F32& v : sums) v = v * share;
        return (TensorRef(k_, "y", p_.flash.y).row(row_) + (index * p_.value_dim() + column_)).store(sums);
      }
      const Ptr<float> to = piece_result(k_, p_.value_dim(), row_ * p_.all_heads() + index, piece);
      (to + column_).store(sums);
      k_.when(k_.lane() == 0, [&] { (to + p_.value_dim()).store({highest, total}); });
    });
  }

  KernelBuilder& k_;
  const RowProblem& p_;
  const PagedCache& cache_;
  U32 row_;
  U32 kv_head_;
  U32 first_head_;  // within the group
  U32 slice_;
  Bool active_;  // false in the lanes of a slice that lie beyond the head
  U32 column_;
  std::vector<Head> heads_;
};

Kernel row_attention(const RowProblem& p, const Target& target) {
  KernelBuilder k("apple_row_attention", target, {kWarps * kWarpSize});
  k.await_previous_kernel();
  const PagedCache cache(k, p.flash.page);
  const U32 task = k.block_index() * kWarps + k.warp();
  k.when(task < k.scalar<uint32_t>("tasks"), [&] {
    // The subgroups of a piece are neighbours, since they read the same tokens.
    const U32 pieces = p.in_pieces ? k.scalar<uint32_t>("pieces") : U32(1);
    const U32 piece = task / p.subgroups();
    const U32 head = piece / pieces;
    RowAttention(k, p, cache, head / p.flash.page.heads, head % p.flash.page.heads, task % p.subgroups())
        .run(piece % pieces, pieces);
  });
  cache.report_faults();
  return k.finish();
}

struct JoinProblem {
  int dim;
  int heads;
  TensorKind y;
  Variant variant;

  auto operator<=>(const JoinProblem&) const = default;
};

/// A simdgroup takes a few columns of one head, with a piece in each lane.
Kernel join_pieces(const JoinProblem& p, const Target& target) {
  KernelBuilder k("apple_join_pieces", target, {kWarps * kWarpSize});
  k.await_previous_kernel();
  const U32 task = k.block_index() * kWarps + k.warp();
  k.when(task < k.scalar<uint32_t>("tasks"), [&] {
    const U32 head = task / (p.dim / kJoinColumns);
    const U32 column = task % (p.dim / kJoinColumns) * kJoinColumns;
    const Bool real = k.lane() < k.scalar<uint32_t>("pieces");
    const Ptr<float> from = piece_result(k, p.dim, head, select(real, k.lane(), U32(0)));
    const Vals<float> softmax = (from + p.dim).load(2);
    const F32 highest = warp_max(softmax[0]);
    const F32 factor = select(real, exp2(softmax[0] - highest), 0.0F);
    const F32 total = warp_sum(factor * softmax[1]);
    const F32 share = factor * reciprocal(total) * p.variant.share_of_keys(k, head % p.heads, highest + log2(total));
    Vals<float> sums = (from + column).load(kJoinColumns);
    for (F32& v : sums) v = warp_sum(v * share);
    k.when(k.lane() == 0,
           [&] { (TensorRef(k, "y", p.y).row(head / p.heads) + (head % p.heads * p.dim + column)).store(sums); });
  });
  return k.finish();
}

}  // namespace

void launch_row_attention(const Attention& op, const FlashAttentionProblem& problem, int64_t rows, Args args,
                          Plan& plan) {
  constexpr int64_t kWarpsPerCore = 32;
  constexpr int64_t kFewestPagesPerPiece = 2;
  RowProblem p{problem, rows > op.batch.single_rows};
  const int64_t tasks = rows * problem.page.heads * p.subgroups();
  // Only the device knows a context's length, so the page table's width stands in for it.
  const int64_t pieces = std::clamp<int64_t>(
      std::min(kWarpsPerCore * plan.target().sm_count / tasks, op.batch.page_table.cols / kFewestPagesPerPiece), 1,
      op.batch_invariant ? 1 : kWarpSize);
  p.in_pieces = pieces > 1;
  const int64_t heads = rows * p.all_heads();
  if (p.in_pieces)
    args.pointer("partial", plan.scratch(heads * pieces * (p.value_dim() + kPieceExtra) * size_of(DType::f32)));
  args.integer("pieces", pieces).integer("tasks", tasks * pieces);
  plan.launch(row_attention, p, {ceil_div(tasks * pieces, kWarps)}, args);
  if (!p.in_pieces) return;
  const int64_t joins = heads * (p.value_dim() / kJoinColumns);
  plan.launch(join_pieces, JoinProblem{p.value_dim(), p.all_heads(), op.y, problem.variant}, {ceil_div(joins, kWarps)},
              args.integer("tasks", joins));
}

}  // namespace bitmill::gpu::apple
