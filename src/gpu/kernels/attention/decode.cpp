// Attention for sequences of one row, as one launch: norm, rotation, the store into the cache, and the attention.
//
// The first chunks of the cache are fetched before the wait for the previous kernel, so a short context is in shared
// memory when q arrives.
#include "gpu/kernels/attention/decode_chunks.h"
#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"

namespace bitmill::gpu {
namespace {

/// This step's key or value: to shared memory for this launch, and to the cache for later ones.
void store_newest(const DecodeBlock& block, const ContextPiece& piece, U32 kv_head, KvPage::Side side,
                  const std::function<Vals<float>()>& load) {
  const U32 page = block.cache.page_of(piece.sequence, piece.keys.last);
  const Bytes head = block.cache.head(page, block.first_kv_head + kv_head);
  block.k.await_previous_kernel();
  const CacheRow packed(block.k, block.page, load());
  const U32 row = DecodeBlock::newest_row(kv_head, int{side});
  packed.store(block.newest, row, block.newest_exponents + row, block.newest_scales + row);
  const Bool is_first_subgroup = block.index_in_split % block.shape.subgroups == 0;
  block.k.when(block.cache.holds(page, piece.given_position) & is_first_subgroup,
               [&] { packed.store(head, side, piece.keys.last % KvPage::kTokens); });
}

/// A warp for each head: the queries, and in the piece that ends the context the new keys and values. Each warp gets
/// ready before it waits for the previous kernel.
void read_inputs(const DecodeBlock& block, const ContextPiece& piece) {
  KernelBuilder& k = block.k;
  const AttentionInputs& in = block.problem.in;
  const int dim = in.page.head_dim;
  const U32 row = piece.sequence;
  const auto read_query = [&](U32 head) {
    const HeadTransform transform = HeadTransform::for_queries(k, in, row);
    const TensorRef from = TensorRef(k, "q", in.q).row(row) + (block.first_head + head) * dim;
    k.await_previous_kernel();
    PackedQuery(k, dim, transform.read(from)).store(block.queries, head);
  };
  const auto read_key = [&](U32 kv_head) {
    const HeadTransform transform = HeadTransform::for_keys(k, in, row);
    const TensorRef from = TensorRef(k, "k", in.k).row(row) + (block.first_kv_head + kv_head) * dim;
    store_newest(block, piece, kv_head, KvPage::keys, [&] { return transform.read(from); });
  };
  const auto read_value = [&](U32 kv_head) {
    const HeadLanes lanes(k, dim);
    const TensorRef from = TensorRef(k, "v", in.v).row(row) + (block.first_kv_head + kv_head) * dim + lanes.column;
    store_newest(block, piece, kv_head, KvPage::values, [&] { return from.load(lanes.run); });
  };
  const Bool ends_context = piece.end_chunk * kChunkTokens > piece.keys.last;
  const U32 tasks = block.head_count + select(ends_context, U32(in.k ? 2 * block.shape.kv_heads : 0), U32(0));
  k.loop(k.warp(), tasks, k.warps(), [&](U32 task) {
    k.when(
        in.k ? task < block.head_count : Bool(true), [&] { read_query(task); },
        [&] {
          const U32 index = task - block.head_count;
          const U32 kv_head = index / 2 % block.shape.kv_heads;
          k.when(index % 2 == 0, [&] { read_key(kv_head); }, [&] { read_value(kv_head); });
        });
  });
}

/// The way from the warps' sums to y. A thread takes a run of one head's columns.
class Results {
 public:
  Results(const DecodeBlock& block, const ContextPiece& piece)
      : block_(block),
        k_(block.k),
        shape_(block.shape),
        piece_(piece),
        dim_(block.page.head_dim),
        run_(shape_.block_heads() * dim_ / 2 <= k_.threads() ? 2 : 4),
        max_scores_(k_.shared<float>(DecodeShape::kMostHeads * k_.warps())),
        weight_sums_(k_.shared<float>(DecodeShape::kMostHeads * k_.warps())) {}

  void share(const OnlineSoftmax& softmax) const {
    const FragmentLane lane(k_.lane());
    const F32 weight_sum = softmax.weight_sum();
    k_.when(lane.quarter == 0, [&] {
      (max_scores_ + (lane.row() * k_.warps() + k_.warp())).store(softmax.max_score());
      (weight_sums_ + (lane.row() * k_.warps() + k_.warp())).store(weight_sum);
    });
  }

  /// If the context was cut, the last block to finish a piece of it joins the pieces.
  void write() const {
    const Bool is_cut = shape_.splits > 1 ? piece_.count > 1 : Bool(false);
    for_each_run([&](U32 head, U32 column) {
      const PartialResult result = join_warps(head, column);
      const auto leave_for_later = [&] {
        const Ptr<float> to = piece_result(block_.split, head);
        (to + column).store(result.sums);
        k_.when(column == 0, [&] { (to + dim_).store(result.max_score); });
      };
      k_.when(is_cut, leave_for_later, [&] { write(head, column, result); });
    });
    k_.when(is_cut, [&] {
      const Ptr<uint32_t> counter =
          k_.global<uint32_t>("arrivals") + (piece_.first_split * shape_.blocks_a_split + block_.index_in_split);
      k_.when(is_last_to_arrive(k_, counter, piece_.count, k_.threads()),
              [&] { for_each_run([&](U32 head, U32 column) { write(head, column, join_pieces(head, column)); }); });
    });
  }

 private:
  void for_each_run(const std::function<void(U32 head, U32 column)>& body) const {
    k_.loop(k_.thread_index() * run_, block_.head_count * dim_, k_.threads() * run_,
            [&](U32 i) { body(i / dim_, i % dim_); });
  }

  void write(U32 head, U32 column, PartialResult result) const {
    const F32 share = block_.problem.variant.share_of_keys(k_, block_.first_head + head, result.max_score);
    for (F32& v : result.sums) v = v * share;
    const TensorRef y = TensorRef(k_, "y", block_.problem.y).row(piece_.sequence);
    const U32 first = (block_.first_head + head) * dim_ + column;
    (y + first).store(result.sums);
    if (const PackFormat& next = block_.problem.next) {
      PackedRef(k_, "next", next).store_runs(piece_.sequence, first, result.sums, Vals<float>(run_, 1.0F), true);
    }
  }

  [[nodiscard]] PartialResult join_warps(U32 head, U32 column) const {
    const int count = block_.round();
    const U32 kv_head = shape_.kv_heads > 1 ? head / shape_.heads : U32(0);
    const U32 line = head - kv_head * shape_.heads;
    const U32 first_warp = kv_head * count;
    const Vals<float> max_scores = (max_scores_ + (line * k_.warps() + first_warp)).load(count);
    const Vals<float> weight_sums = (weight_sums_ + (line * k_.warps() + first_warp)).load(count);
    const Bytes from = block_.buffers + (first_warp * shape_.buffer_bytes + (line * shape_.result_pitch + column) * 4);
    std::vector<PartialResult> parts;
    parts.reserve(count);
    for (int w = 0; w < count; ++w) {
      parts.push_back({max_scores[w], weight_sums[w], (from + w * shape_.buffer_bytes).as<float>().load(run_)});
    }
    return join(parts);
  }

  [[nodiscard]] PartialResult join_pieces(U32 head, U32 column) const {
    const int words_in_flight = block_.problem.one_sequence ? 48 : 30;  // what the registers allow
    const int at_once = ceil_div(shape_.splits, ceil_div(shape_.splits, words_in_flight / (run_ + 1)));
    const Var<float> max_score = k_.variable<float>(kNoScore);
    const Vars<float> sums = k_.variables<float>(run_);
    k_.loop(0, piece_.count, at_once, [&](U32 first) {
      std::vector<PartialResult> parts{{*max_score, 1.0F, read(sums)}};
      for (int i = 0; i < at_once; ++i) {
        const Ptr<float> from = piece_result(piece_.first_split + first, head) + i * shape_.piece_floats();
        const Bool exists = first + i < piece_.count;
        const auto load_max = [&] { return (from + dim_).load(1); };
        const auto load_sums = [&] { return (from + column).load(run_); };
        parts.push_back({k_.values_if<float>(exists, 1, load_max, -kInfinity)[0], 1.0F,
                         k_.values_if<float>(exists, run_, load_sums)});
      }
      const PartialResult joined = join(parts);
      max_score.set(joined.max_score);
      assign(sums, joined.sums);
    });
    return {*max_score, 1.0F, read(sums)};
  }

  /// From one piece to the next, the split or the sequence rises and neither falls, so their sum numbers the pieces.
  [[nodiscard]] Ptr<float> piece_result(U32 split, U32 head) const {
    return k_.global<float>("pieces").with(ir::Cache::coherent) +
           mul_wide(split + piece_.sequence, shape_.piece_floats()) +
           (block_.index_in_split * shape_.block_heads() + head) * shape_.result_pitch;
  }

  const DecodeBlock& block_;
  KernelBuilder& k_;
  const DecodeShape& shape_;
  const ContextPiece& piece_;
  int dim_;
  int run_;
  Ptr<float> max_scores_;  // [head of the warp's KV head][warp]
  Ptr<float> weight_sums_;
};

Kernel decode_attention(const DecodeAttentionProblem& p, const Target& target) {
  const DecodeShape shape(p.in, p.kv_heads_a_block, p.blocks_an_sm, target);
  KernelBuilder k("decode_attention", target, {shape.warps * kWarpSize, target.is_hopper() ? kChainBlocksPerSm : 1});
  k.release_next_kernel();
  const DecodeBlock block(k, p, shape);
  k.when(k.lane() < 2, [&] { block.landed[k.lane()].init(fetch_arrivals(target)); });
  publish_barriers(k);
  const Var<uint32_t> parity = k.variable<uint32_t>();
  if (!p.may_prefetch) k.await_previous_kernel();

  const auto attend = [&](ContextPiece piece) {
    if (p.row_by_row) piece.table_row = find_sequence(k, 0, [&](U32, U32 start) { return start <= piece.sequence; });

    // Start on the cache, and meanwhile bring this step's rows into shared memory.
    const DecodeChunks chunks(block, piece, parity);
    read_inputs(block, piece);
    k.await_previous_kernel();
    k.sync_block();

    // Each warp attends over its own chunks, and then the block joins their results.
    const Results results(block, piece);
    results.share(chunks.attend());
    k.sync_block();
    results.write();
    if (p.one_sequence) return;

    // The next piece's copies overwrite the sums.
    if (target.is_hopper()) fence_async_proxy(k);
    k.sync_block();
  };
  const ContextSplit split{k, block.cache, p.variant, block.split, shape.splits, block.round()};
  if (p.one_sequence) {
    split.for_piece_of_only_sequence(attend);
  } else {
    split.for_each_piece(attend);
    k.await_previous_kernel();
  }
  block.cache.report_faults();
  claim_half_of_sm(k);
  return k.finish();
}

// A block's memory traffic stops between two pieces. So in a large batch a second block takes the half of the SM in
// which the next matmul would wait, and a block takes more heads of fewer sequences.

int choose_blocks_an_sm(const AttentionInputs& in, int64_t sequences, const Target& target) {
  constexpr int kPiecesAnSm = 3;  // of one KV head
  const bool is_large = rounded_rows(sequences) * in.page.heads > kPiecesAnSm * target.sm_count;
  return target.is_hopper() && is_large ? kChainBlocksPerSm : 1;
}

int choose_kv_heads(const AttentionInputs& in, int64_t sequences, int blocks_an_sm, const Target& target) {
  const DecodeShape plain(in, 1, blocks_an_sm, target);
  for (int count = DecodeShape::kMostKvHeads; count > 1 && plain.subgroups == 1 && sequences > 1; count /= 2) {
    if (in.page.heads % count != 0) continue;
    const DecodeShape shape(in, count, blocks_an_sm, target);
    if (shape.splits <= sequences && shape.warps == plain.warps && shape.warps % count == 0) return count;
  }
  return 1;
}

}  // namespace

void launch_decode_attention(DecodeAttentionProblem problem, int64_t sequences, Args args, Plan& plan) {
  problem.one_sequence = sequences == 1;
  problem.blocks_an_sm = choose_blocks_an_sm(problem.in, sequences, plan.target());
  problem.kv_heads_a_block = choose_kv_heads(problem.in, sequences, problem.blocks_an_sm, plan.target());
  const DecodeShape shape(problem.in, problem.kv_heads_a_block, problem.blocks_an_sm, plan.target());
  const int64_t blocks = int64_t{shape.splits} * shape.blocks_a_split;
  args.pointer("pieces", plan.scratch((shape.splits + sequences) * shape.piece_floats() * size_of(DType::f32)));
  args.pointer("arrivals", plan.counters(blocks));
  pack_for_next_op(problem.next, plan).pass(args, "next");
  plan.launch(decode_attention, problem, {std::max<int64_t>(blocks, plan.target().sm_count)}, std::move(args));
  if (problem.one_sequence) plan.note_idle_blocks();
}

}  // namespace bitmill::gpu
