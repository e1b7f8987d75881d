// Attention for sequences of one row, as one launch: norm, rotation, the store into the cache, and the attention.
//
// A block serves up to eight query heads of one KV head. Each warp takes chunks of 16 tokens through a buffer of its
// own, which it refills half at a time: the keys once it has the scores, the values once it has summed them. The first
// chunks are fetched before the wait for the previous kernel, so a short context is in shared memory when q arrives.
//
// The heads are rows 0 to 7 of S = Q K^T, whose C fragment is the B fragment of O^T = V^T P^T.
#include "base/sizes.h"
#include "gpu/kernels/attention/decode_split.h"
#include "gpu/kernels/attention/head.h"
#include "gpu/kernels/attention/softmax.h"
#include "gpu/kernels/common/chain.h"
#include "gpu/lang/async.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostHeads = 8;
constexpr int kWidestPairedHead = 256;  // beyond it the registers hold only one set of scores
constexpr int kStep = 16;               // of head_dim, for one mma

struct DecodeShape {
  DecodeShape(const AttentionInputs& in, const Target& target)
      : subgroups(ceil_div(in.group, kMostHeads)),
        heads(ceil_div(in.group, subgroups)),
        team_size(in.page.heads * subgroups),
        teams(std::max(1, target.sm_count / team_size)),
        pitch(SharedRows::padded_pitch(in.page.row_bytes())),
        result_pitch(in.page.head_dim + 4),
        buffer_bytes(std::max(2 * kChunkTokens * pitch, kMostHeads * result_pitch * 4)) {
    const int other_bytes = (kMostHeads + 2) * (2 * in.page.head_dim + 16) + 1024;
    const int registers_allow = in.page.head_dim <= 128 ? 12 : in.page.head_dim <= 256 ? 8 : 4;
    warps = std::min(registers_allow, (chain_shared_bytes(target) - other_bytes) / buffer_bytes);
  }

  /// Of a team's result for one piece.
  [[nodiscard]] int team_floats() const { return team_size * heads * result_pitch; }

  int subgroups;  // blocks for one KV head
  int heads;      // query heads for one block
  int team_size;  // blocks for all heads
  int teams;
  int pitch;
  int result_pitch;  // floats: the columns of one head, then their peak
  int buffer_bytes;
  int warps = 0;
};

class DecodeAttention {
 public:
  DecodeAttention(const DecodeAttentionProblem& problem, const Target& target)
      : p_(problem),
        layout_(problem.in.page),
        dim_(layout_.head_dim),
        shape_(problem.in, target),
        k_("decode_attention", target, {shape_.warps * kWarpSize, target.is_hopper() ? kChainBlocksPerSm : 1}),
        cache_(k_, layout_, problem.cache_is_settled ? ir::Cache::constant : ir::Cache::normal),
        buffers_(k_.shared<uint8_t>(shape_.warps * shape_.buffer_bytes)),
        buffer_(buffers_ + k_.warp() * shape_.buffer_bytes),
        queries_(SharedRows::padded(k_, shape_.heads, 2 * dim_)),
        newest_(k_.shared<uint8_t>(2 * shape_.pitch)),
        newest_scales_(k_.shared<float>(2)),
        peaks_(k_.shared<float>(kMostHeads * shape_.warps)),
        totals_(k_.shared<float>(kMostHeads * shape_.warps)),
        team_(k_.block_index() / shape_.team_size),
        member_(k_.block_index() % shape_.team_size),
        kv_head_(member_ / shape_.subgroups),
        first_head_(member_ % shape_.subgroups * shape_.heads),
        heads_(min(p_.in.group - first_head_, U32(shape_.heads))) {}

  Kernel generate() {
    k_.release_next_kernel();
    if (!p_.cache_is_settled) k_.await_previous_kernel();
    const auto for_pieces = p_.one_sequence ? for_piece_of_only_sequence : for_each_piece;
    for_pieces(k_, cache_, p_.variant, team_, shape_.teams, shape_.warps, [&](const ContextPiece& piece) {
      piece_ = piece;
      attend();
      write_result();
      if (!p_.one_sequence) k_.sync_block();
    });
    if (!p_.one_sequence) k_.await_previous_kernel();
    cache_.report_faults();
    claim_half_of_sm(k_);
    return k_.finish();
  }

 private:
  /// Leaves each warp's partial result in its buffer.
  void attend() {
    const U32 first = piece_.first_chunk + k_.warp();
    const Var<float> scales = k_.variable<float>();
    const U32 first_page = page_of(first);
    fetch(KvPage::keys, first, first_page, scales);
    fetch(KvPage::values, first, first_page, scales);
    read_inputs();
    k_.await_previous_kernel();
    k_.sync_block();

    const RunningSoftmax softmax(k_);
    const Vars<float> sums = k_.variables<float>(dim_ / 4);
    const U32 t = k_.lane() % 4;
    k_.loop(first, piece_.end_chunk, shape_.warps, [&](U32 chunk) {
      const U32 next = chunk + shape_.warps;
      const U32 next_page = page_of(next);
      const F32 scale = with_newest_scales(chunk, scales);
      await_half();
      Vals<float> weights = scores(chunk, scale);
      const F32 factor = softmax.advance(weights);
      fetch(KvPage::keys, next, next_page, scales);

      if (layout_.quantized()) {
        for (int i = 0; i < 4; ++i) weights[i] = weights[i] * shuffle(scale, kChunkTokens + token_of(i));
      }
      // The factor of head g is in the lanes of row g, and the sums have heads 2t and 2t + 1.
      const Vals<float> factors{shuffle(factor, 8 * t), shuffle(factor, 8 * t + 4)};
      await_half();
      add_values(chunk, weights, factors, sums);
      fetch(KvPage::values, next, next_page, scales);
    });
    await_copies(k_, 0);
    share_partial_result(softmax, read(sums));
  }

  U32 page_of(U32 chunk) { return cache_.page_of(piece_.sequence, min(chunk, piece_.end_chunk - 1) * kChunkTokens); }

  /// Whether the cache had this token before this launch.
  Bool is_cached(U32 token) {
    return token - piece_.window_start < piece_.position + (p_.in.k ? 0 : 1) - piece_.window_start;
  }

  /// Starts the copy of half a chunk, with zeros for the slots that may hold anything. With the keys come the scales:
  /// lanes 0 to 15 get the keys', and the rest the values'.
  void fetch(KvPage::Side side, U32 chunk, U32 page, const Var<float>& scales) {
    constexpr int kRowsAtOnce = kWarpSize / SharedRows::kLineChunks;
    k_.when(chunk < piece_.end_chunk, [&] {
      k_.sync_warp();
      const U32 row = k_.lane() / SharedRows::kLineChunks;
      const U32 offset = k_.lane() % SharedRows::kLineChunks * 16;
      const U32 token = chunk * kChunkTokens;
      const U32 slot = token % KvPage::kTokens;
      const Bytes head = cache_.head(page, kv_head_);
      const Bytes from = layout_.row(head, side, slot + row) + offset;
      const Bytes to = half(side) + (row * shape_.pitch + offset);
      for (int i = 0; i < kChunkTokens; i += kRowsAtOnce) {
        copy_row(k_, k_.lane(), to + i * shape_.pitch, SharedRows::kLineBytes, from + i * layout_.row_bytes(),
                 layout_.row_bytes(), is_cached(token + row + i));
      }
      if (!layout_.quantized() || side != KvPage::keys) return;
      const U32 own = k_.lane() % kChunkTokens;
      const Ptr<float> scale = layout_.scale(head, side, slot + own + k_.lane() / kChunkTokens * KvPage::kTokens);
      scales.set(0.0F);
      k_.when(is_cached(token + own), [&] { scales.set(scale.load()); });
    });
    commit_copies(k_);
  }

  void await_half() {
    await_copies(k_, 1);
    k_.sync_warp();
  }

  [[nodiscard]] Bytes half(KvPage::Side side) const { return buffer_ + side * kChunkTokens * shape_.pitch; }

  /// A warp for each head: the queries, and in the piece that ends the context the new key and value. Each warp gets
  /// ready before it waits for the previous kernel.
  void read_inputs() {
    const AttentionInputs& in = p_.in;
    const U32 row = piece_.sequence;
    const U32 tasks = select(piece_.end_chunk * kChunkTokens > piece_.position, U32(in.k ? 2 : 0), U32(0)) + heads_;
    const auto read_query = [&](U32 head) {
      const HeadTransform transform = HeadTransform::for_queries(k_, in, row);
      const TensorRef from = TensorRef(k_, "q", in.q).row(row) + column_of(head);
      k_.await_previous_kernel();
      PackedHead(k_, dim_, KvType::f16, transform.read(from)).store(queries_.at(head, 0));
    };
    const auto read_key = [&] {
      const HeadTransform transform = HeadTransform::for_keys(k_, in, row);
      const TensorRef from = TensorRef(k_, "k", in.k).row(row) + kv_head_ * dim_;
      store_newest(KvPage::keys, [&] { return transform.read(from); });
    };
    const auto read_value = [&] {
      const HeadLanes lanes(k_, dim_);
      const TensorRef from = TensorRef(k_, "v", in.v).row(row) + kv_head_ * dim_ + lanes.column;
      store_newest(KvPage::values, [&] { return from.load(lanes.run); });
    };
    k_.loop(k_.warp(), tasks, shape_.warps, [&](U32 task) {
      k_.when(
          in.k ? task < heads_ : Bool(true), [&] { read_query(task); },
          [&] { k_.when(task == heads_, read_key, read_value); });
    });
  }

  /// To shared memory for this launch, and to the cache for later ones.
  void store_newest(KvPage::Side side, const std::function<Vals<float>()>& load) {
    const U32 page = cache_.page_of(piece_.sequence, piece_.position);
    const Bytes head = cache_.head(page, kv_head_);
    const U32 slot = piece_.position % KvPage::kTokens;
    k_.await_previous_kernel();
    const PackedHead packed(k_, dim_, layout_.type, load());
    packed.store(newest_ + side * shape_.pitch, newest_scales_ + int{side});
    k_.when(cache_.holds(page, piece_.given_position) & (first_head_ == 0),
            [&] { packed.store(layout_.row(head, side, slot), layout_.scale(head, side, slot)); });
  }

  Bool is_newest(U32 chunk, U32 row) { return p_.in.k ? chunk * kChunkTokens + row == piece_.position : Bool(false); }

  F32 with_newest_scales(U32 chunk, const Var<float>& scales) {
    if (!layout_.quantized()) return {};
    k_.when(is_newest(chunk, k_.lane() % kChunkTokens),
            [&] { scales.set((newest_scales_ + k_.lane() / kChunkTokens).load()); });
    return *scales;
  }

  /// Where this lane points `load_matrices`. Rows have addresses of their own, so the newest token can stay apart.
  /// For each step, f16 makes four matrices: tokens 0 to 7 with both halves of the step, then tokens 8 to 15. Bytes
  /// make two.
  Bytes matrix_row(KvPage::Side side, U32 chunk) {
    const U32 lane = k_.lane();
    const U32 row = layout_.quantized() ? lane % 16 : lane % 8 + lane / 16 * 8;
    const auto address = [&](Bytes at) { return U32(&k_.recorder(), at.address().value()); };
    const U32 start =
        select(is_newest(chunk, row), address(newest_ + side * shape_.pitch), address(half(side) + row * shape_.pitch));
    return Bytes({&k_.recorder(), start.raw()}) + (layout_.quantized() ? U32(0) : lane / 8 % 2 * 16);
  }

  /// The row in its chunk of a lane's score i.
  U32 token_of(int i) { return k_.lane() % 4 * 2 + (i % 2 + i / 2 * 8); }

  /// The A fragment for the step at column `d` in rows 0 to 7, and with f16 for the next step in rows 8 to 15.
  Vals<uint32_t> query_fragment(int d) {
    const U32 lane = k_.lane();
    const int next = d + kStep < dim_ ? 2 * kStep : 0;
    const auto row = [&](U32 head) { return queries_.at(min(head, heads_ - 1), 0) + 2 * d; };
    if (!layout_.quantized()) return load_matrices(row(lane % 8) + (lane / 8 % 2 * next + lane / 16 * 16), 4);
    // A lane gets four adjacent bytes of a key, so it takes the same four columns of the query.
    const Vals<uint32_t> own = (row(lane / 4) + lane % 4 * 8).as<uint32_t>().load(2);
    return {own[0], 0, own[1], 0};
  }

  /// B fragments for the step at column `d`: of tokens 0 to 7, then of the rest.
  Vals<uint32_t> key_fragments(Bytes keys, int d) {
    if (!layout_.quantized()) return load_matrices(keys + 2 * d, 4);
    Vals<uint32_t> fragments;
    for (const U32& codes : load_matrices(keys + d, 2)) {
      for (const int low : {0, 2}) fragments.push_back(bitcast<uint32_t>(decode_kv_bytes(codes, low, low + 1)));
    }
    return fragments;
  }

  /// Two steps that share a query fragment have sums of their own, in which only their own rows count.
  Vals<float> scores(U32 chunk, F32 scale) {
    const Bytes keys = matrix_row(KvPage::keys, chunk);
    std::vector<Vals<float>> sums(4, Vals<float>(4));  // [odd][half of the tokens]
    Vals<uint32_t> q;
    for (int d = 0; d < dim_; d += kStep) {
      const int odd = layout_.quantized() || dim_ > kWidestPairedHead ? 0 : d / kStep % 2;
      if (odd == 0) q = query_fragment(d);
      const Vals<uint32_t> b = key_fragments(keys, d);
      for (int i = 0; i < 2; ++i) sums[2 * odd + i] = mma(q, slice(b, 2 * i, 2), sums[2 * odd + i]);
    }
    Vals<float> result;
    for (int i = 0; i < 4; ++i) {
      F32 score = sums[i / 2][i % 2] + sums[2 + i / 2][2 + i % 2];
      if (layout_.quantized()) score = score * shuffle(scale, token_of(i));
      score = p_.variant.score(k_, score);
      const U32 token = chunk * kChunkTokens + token_of(i);
      result.push_back(select(token - piece_.window_start <= piece_.position - piece_.window_start, score, -kInfinity));
    }
    return result;
  }

  void add_values(U32 chunk, const Vals<float>& weights, const Vals<float>& factors, const Vars<float>& sums) {
    const Bytes values = matrix_row(KvPage::values, chunk);
    const Vals<uint32_t> b{pack_weights(weights[0], weights[1]), pack_weights(weights[2], weights[3])};
    Vals<float> updated;
    for (int d = 0; d < dim_; d += kStep) {
      Vals<uint32_t> a;
      if (layout_.quantized()) {
        // Transposed in pairs of bytes: columns 2g and 2g + 1 become rows g and g + 8.
        for (const U32& codes : load_matrices(values + d, 2, true)) {
          for (const int low : {0, 1}) a.push_back(bitcast<uint32_t>(decode_kv_bytes(codes, low, low + 2)));
        }
      } else {
        a = load_matrices(values + 2 * d, 4, true);
      }
      Vals<float> c = read(slice(sums, d / 4, 4));
      for (int i = 0; i < 4; ++i) c[i] = c[i] * factors[i % 2];
      for (const F32& v : mma(a, b, c)) updated.push_back(v);
    }
    assign(sums, updated);
  }

  void share_partial_result(const RunningSoftmax& softmax, const Vals<float>& sums) {
    const U32 g = k_.lane() / 4;
    const U32 t = k_.lane() % 4;
    const F32 total = softmax.total();
    k_.when(t == 0, [&] {
      (peaks_ + (g * shape_.warps + k_.warp())).store(softmax.peak());
      (totals_ + (g * shape_.warps + k_.warp())).store(total);
    });
    k_.sync_warp();
    const Ptr<float> to = buffer_.as<float>() + (2 * t * shape_.result_pitch + (layout_.quantized() ? 2 * g : g));
    k_.when(2 * t < shape_.heads, [&] {
      for (int i = 0; i < std::ssize(sums); ++i) {
        const int column = i / 4 * kStep + i / 2 % 2 * (layout_.quantized() ? 1 : 8);
        (to + (i % 2 * shape_.result_pitch + column)).store(sums[i]);
      }
    });
    k_.sync_block();
  }

  /// Joins the warps' results. If the context was cut, the last block to finish a piece of it joins the pieces.
  void write_result() {
    const int run = shape_.heads * dim_ / 2 <= k_.threads() ? 2 : 4;
    const auto for_each_run = [&](const std::function<void(U32 head, U32 column)>& body) {
      k_.loop(k_.thread_index() * run, heads_ * dim_, k_.threads() * run, [&](U32 i) { body(i / dim_, i % dim_); });
    };
    const auto write = [&](U32 head, U32 column, PartialResult result) {
      const F32 share = p_.variant.share_of_keys(k_, column_of(head) / dim_, result.peak);
      for (F32& v : result.sums) v = v * share;
      (TensorRef(k_, "y", p_.y).row(piece_.sequence) + (column_of(head) + column)).store(result.sums);
    };
    const Bool is_cut = shape_.teams > 1 ? piece_.count > 1 : Bool(false);
    for_each_run([&](U32 head, U32 column) {
      const PartialResult result = join_warps(head, column, run);
      const auto leave_for_later = [&] {
        const Ptr<float> to = piece_result(team_, head);
        (to + column).store(result.sums);
        k_.when(column == 0, [&] { (to + dim_).store(result.peak); });
      };
      k_.when(is_cut, leave_for_later, [&] { write(head, column, result); });
    });
    k_.when(is_cut, [&] {
      const Ptr<uint32_t> counter = k_.global<uint32_t>("arrivals") + (piece_.first_team * shape_.team_size + member_);
      k_.when(is_last_to_arrive(k_, counter, piece_.count, k_.threads()), [&] {
        for_each_run([&](U32 head, U32 column) { write(head, column, join_pieces(head, column, run)); });
      });
    });
  }

  PartialResult join_warps(U32 head, U32 column, int run) {
    const Vals<float> peaks = (peaks_ + head * shape_.warps).load(shape_.warps);
    const Vals<float> totals = (totals_ + head * shape_.warps).load(shape_.warps);
    const Bytes from = buffers_ + (head * shape_.result_pitch + column) * 4;
    std::vector<PartialResult> parts;
    parts.reserve(shape_.warps);
    for (int w = 0; w < shape_.warps; ++w) {
      parts.push_back({peaks[w], totals[w], (from + w * shape_.buffer_bytes).as<float>().load(run)});
    }
    return join(parts);
  }

  PartialResult join_pieces(U32 head, U32 column, int run) {
    const int words_in_flight = p_.one_sequence ? 48 : 36;  // what the registers allow
    const int at_once = ceil_div(shape_.teams, ceil_div(shape_.teams, words_in_flight / (run + 1)));
    const Var<float> peak = k_.variable<float>(kNoScore);
    const Vars<float> sums = k_.variables<float>(run);
    k_.loop(0, piece_.count, at_once, [&](U32 first) {
      std::vector<PartialResult> parts{{*peak, 1.0F, read(sums)}};
      for (int i = 0; i < at_once; ++i) {
        const Ptr<float> from = piece_result(piece_.first_team + first, head) + i * shape_.team_floats();
        const Bool exists = first + i < piece_.count;
        parts.push_back({k_.values_if<float>(
                             exists, 1, [&] { return (from + dim_).load(1); }, -kInfinity)[0],
                         1.0F, k_.values_if<float>(exists, run, [&] { return (from + column).load(run); })});
      }
      const PartialResult joined = join(parts);
      peak.set(joined.peak);
      assign(sums, joined.sums);
    });
    return {*peak, 1.0F, read(sums)};
  }

  /// From one piece to the next, the team or the sequence rises and neither falls, so their sum numbers the pieces.
  Ptr<float> piece_result(U32 team, U32 head) {
    return k_.global<float>("pieces").with(ir::Cache::coherent) +
           mul_wide(team + piece_.sequence, shape_.team_floats()) +
           (member_ * shape_.heads + head) * shape_.result_pitch;
  }

  /// In q and y, of one of this block's heads.
  [[nodiscard]] U32 column_of(U32 head) const { return (kv_head_ * p_.in.group + first_head_ + head) * dim_; }

  DecodeAttentionProblem p_;
  KvPage layout_;
  int dim_;
  DecodeShape shape_;
  KernelBuilder k_;
  PagedCache cache_;
  Bytes buffers_;
  Bytes buffer_;  // this warp's
  SharedRows queries_;
  Bytes newest_;  // the key and the value of this step
  Ptr<float> newest_scales_;
  Ptr<float> peaks_;  // [head][warp]
  Ptr<float> totals_;
  U32 team_;
  U32 member_;
  U32 kv_head_;
  U32 first_head_;  // within the group
  U32 heads_;
  ContextPiece piece_;
};

Kernel decode_attention(const DecodeAttentionProblem& problem, const Target& target) {
  return DecodeAttention(problem, target).generate();
}

}  // namespace

void launch_decode_attention(const DecodeAttentionProblem& problem, int64_t sequences, Args args, Plan& plan) {
  const DecodeShape shape(problem.in, plan.target());
  const int64_t blocks = int64_t{shape.teams} * shape.team_size;
  args.pointer("pieces", plan.scratch((shape.teams + sequences) * shape.team_floats() * size_of(DType::f32)));
  args.pointer("arrivals", plan.counters(blocks));
  plan.launch(decode_attention, problem, {std::max<int64_t>(blocks, plan.target().sm_count)}, std::move(args));
  if (problem.one_sequence) plan.note_idle_blocks();
}

}  // namespace bitmill::gpu
