// A block owns whole rows of tiles, which lie together in memory. Its warps take those tiles in turn, each through a
// ring of its own that it starts to fill before the previous kernel has ended. RMSNorm's factor is linear, so it
// waits for the epilogue, and the activations are read just once. `multiply_part` has the flow.
#include "gpu/kernels/matmul/streaming.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/matmul/parts.h"
#include "gpu/kernels/matmul/tile_dot.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 8;

struct Problem {
  std::vector<Part> parts;
  int cols = 0;
  TensorKind x;
  TensorKind norm;
  Epilogue epilogue;
  ExpertProblem experts;
  bool exclusive = false;
  int heads = 1;  // matrices that the rows of x take in turn

  auto operator<=>(const Problem&) const = default;
  [[nodiscard]] bool stacked() const { return experts.form == ExpertForm::stacked; }
  [[nodiscard]] bool side_by_side() const { return experts.form == ExpertForm::side_by_side; }
};

/// A part's sizes in tiles, and its places in shared memory, which starts with the rings.
struct Geometry {
  int expert_rows, expert_cols, cols;
  int most_rows;  // of any one block
  int partials;   // the warps that add to one row
  int x_at, partials_at, squares_at, barriers_at, shared_bytes;

  Geometry(const Problem& p, const Part& part)
      : expert_rows(ceil_div(part.outputs, p.epilogue.outputs_a_tile())),
        expert_cols(part.layout.k_tiles(p.cols)),
        cols(expert_cols * (p.side_by_side() ? p.experts.slots : 1)),
        most_rows(part.most_rows()),
        partials(std::min(cols, kWarps)),
        x_at(round_up(std::min(kWarps * part.stages, most_rows * cols) * part.layout.bytes(), 128)),
        partials_at(x_at + TileDot::shared_bytes(part.layout, cols)),
        squares_at(partials_at + most_rows * partials * kTileRows * 4),
        barriers_at(squares_at + kWarps * 4),
        shared_bytes(barriers_at + kWarps * part.stages * 8) {}
};

/// What every phase knows.
struct Block {
  KernelBuilder& k;
  const Problem& p;
  const OwnPart& own;
  Geometry at;
  Bytes shared;
  U32 token;

  [[nodiscard]] U32 tile_count() const { return own.row_count * at.cols; }
  [[nodiscard]] Ptr<float> partials() const { return (shared + at.partials_at).as<float>(); }
  [[nodiscard]] Ptr<float> squares() const { return (shared + at.squares_at).as<float>(); }
};

/// A warp's own ring. Tiles are counted within the block.
class TileRing {
 public:
  explicit TileRing(const Block& b)
      : b_(b),
        stages_(b.own.part.stages),
        bytes_(b.own.part.layout.bytes()),
        ring_(b.shared + b.k.warp() * bytes_),
        landed_(Mbarrier(b.shared + b.at.barriers_at)[b.k.warp() * stages_]) {
    b.k.when(b.k.lane() < stages_, [&] { landed_[b.k.lane()].init(fetch_arrivals(b.k.target())); });
    publish_barriers(b.k);
    b.k.sync_warp();
  }

  void fill(const TokenExperts& experts) const {
    KernelBuilder& k = b_.k;
    k.loop(stages_, [&](U32 stage) { fetch_tile(k.warp() + stage * kWarps, stage, experts); });
  }

  /// Asks L2 for the tiles that `fill` will fetch.
  void prefetch(const TokenExperts& experts) const {
    const U32 tile = b_.k.warp() + b_.k.lane() * kWarps;
    const Bytes from = address(tile, experts);
    b_.k.when((b_.k.lane() < stages_) & (tile < b_.tile_count()), [&] { bulk_prefetch(from, bytes_); });
  }

  [[nodiscard]] bool holds_all() const { return b_.at.most_rows * b_.at.cols <= stages_ * kWarps; }

  [[nodiscard]] Bytes await(const RingCursor& cursor) const {
    landed_[cursor.stage()].await(cursor.parity());
    return memory(cursor.stage());
  }

  /// `tile` has been read, and its stage gets the next one that is due there.
  void release(U32 tile, const RingCursor& cursor, const TokenExperts& experts) const {
    if (!holds_all()) {
      b_.k.sync_warp();
      fetch_tile(tile + stages_ * kWarps, cursor.stage(), experts);
    }
    cursor.advance();
  }

 private:
  [[nodiscard]] Bytes memory(U32 stage) const { return ring_ + stage * (kWarps * bytes_); }

  [[nodiscard]] Bytes address(U32 tile, const TokenExperts& experts) const {
    const Geometry& at = b_.at;
    if (!b_.p.experts) return b_.own.tiles + mul_wide(b_.own.first_row * at.cols + tile, bytes_);
    const U32 row = b_.own.first_row + tile / at.cols;
    const U32 col = tile % at.cols;
    const U32 expert = experts.id_of(b_.p.stacked() ? row / at.expert_rows : col / at.expert_cols);
    return b_.own.tiles +
           mul_wide((expert * at.expert_rows + row % at.expert_rows) * at.expert_cols + col % at.expert_cols, bytes_);
  }

  void fetch_tile(U32 tile, U32 stage, const TokenExperts& experts) const {
    // L2 should keep an expert that another token may want.
    const ir::Cache cache = b_.p.experts.several_tokens ? ir::Cache::normal : ir::Cache::once;
    b_.k.when(tile < b_.tile_count(),
              [&] { fetch(b_.k, landed_[stage], memory(stage), address(tile, experts).with(cache), bytes_); });
  }

  const Block& b_;
  int stages_;
  int bytes_;
  Bytes ring_;  // the warps' stages lie in turn
  Mbarrier landed_;
};

using Runs = std::vector<Vals<float>>;

/// The row of x. In each pass over it a thread takes one run of adjacent columns, and it loads as many passes at once
/// as its registers hold. Those are a batch, which is named by its first pass.
class InputRow {
 public:
  explicit InputRow(const Block& b)
      : b_(b),
        padded_cols_(b.at.expert_cols * b.own.part.layout.cols()),
        runs_(b.at.cols * b.own.part.layout.cols() / TileDot::kRun) {}

  [[nodiscard]] int passes() const { return ceil_div(runs_, b_.k.threads()); }
  [[nodiscard]] int batch_passes() const { return (b_.p.norm ? 32 : 64) / kWarps; }

  /// The norm's weights, or ones.
  [[nodiscard]] Runs load_gains(int batch) const {
    Runs gains(end_of(batch) - batch, Vals<float>(TileDot::kRun, 1.0F));
    for (int pass = batch; b_.p.norm && pass < end_of(batch); ++pass) {
      gains[pass - batch] = load_run(TensorRef(b_.k, "norm", b_.p.norm, ir::Cache::constant), pass);
    }
    return gains;
  }

  [[nodiscard]] Runs load(int batch) const {
    Runs values;
    for (int pass = batch; pass < end_of(batch); ++pass) {
      const U32 row = b_.p.side_by_side() ? b_.token * b_.p.experts.slots + slot_of(pass) : b_.token;
      const TensorRef x = TensorRef(b_.k, "x", b_.p.x).row(row);
      values.push_back(b_.k.values_if<float>(has_run(pass), TileDot::kRun, [&] { return load_run(x, pass); }));
    }
    return values;
  }

  /// Returns the sum of the values' squares.
  [[nodiscard]] F32 stage(int batch, Runs values, const Runs& gains, const TokenExperts& experts,
                          const TileDot& dot) const {
    F32 squares = 0.0F;
    for (int pass = batch; pass < end_of(batch); ++pass) {
      Vals<float>& run = values[pass - batch];
      squares = squares + sum_of_squares(run);
      const F32 mix = b_.p.side_by_side() ? experts.mix_of(slot_of(pass)) : 1.0F;
      for (int i = 0; i < TileDot::kRun; ++i) run[i] = run[i] * gains[pass - batch][i] * mix;
      dot.stage(run_of(pass), run, has_run(pass));
    }
    return squares;
  }

 private:
  [[nodiscard]] int end_of(int batch) const { return std::min(passes(), batch + batch_passes()); }
  [[nodiscard]] U32 run_of(int pass) const { return b_.k.thread_index() + pass * b_.k.threads(); }
  [[nodiscard]] Bool has_run(int pass) const {
    return (pass + 1) * b_.k.threads() <= runs_ ? Bool(true) : run_of(pass) < runs_;
  }
  [[nodiscard]] U32 slot_of(int pass) const {
    return min(run_of(pass) * TileDot::kRun / padded_cols_, b_.p.experts.slots - 1);
  }

  /// Past the last tile, any values will do.
  [[nodiscard]] Vals<float> load_run(const TensorRef& row, int pass) const {
    const bool wraps = (pass + 1) * b_.k.threads() * TileDot::kRun > padded_cols_;
    const U32 column = wraps ? run_of(pass) * TileDot::kRun % padded_cols_ : run_of(pass) * TileDot::kRun;
    if (padded_cols_ == b_.p.cols) return (row + column).load(TileDot::kRun);
    return row.load_within(column, TileDot::kRun, b_.p.cols);
  }

  const Block& b_;
  int padded_cols_;  // of one expert
  int runs_;
};

/// An element of y that a thread finishes.
struct Output {
  U32 row_tile;  // within the block
  U32 row;       // within the tile
  U32 slot;
  U32 column;  // of y
  Bool exists;
  OutputBias bias;
};

OutputBias load_bias(const Block& b, const Output& out, const TokenExperts& experts) {
  const Epilogue& epilogue = b.p.epilogue;
  const U32 column = min(out.column, b.own.part.first_output + b.own.part.outputs - 1);
  if (!epilogue.bias_by_expert) return epilogue.load_bias(b.k, column);
  if (b.p.stacked()) return epilogue.load_bias(b.k, column, experts.id_of(min(out.slot, b.p.experts.slots - 1)));
  F32 mixed = 0.0F;
  for (int slot = 0; slot < b.p.experts.slots; ++slot) {
    const F32 mix = experts.mix_of(slot);
    mixed = fma(mix, epilogue.load_bias(b.k, column, experts.id_of(slot)).sum, mixed);
  }
  return {mixed};
}

std::vector<Output> own_outputs(const Block& b, const TokenExperts& experts) {
  const int per_tile = b.p.epilogue.outputs_a_tile();
  std::vector<Output> outputs;
  for (int first = 0; first < b.at.most_rows * per_tile; first += b.k.threads()) {
    const U32 index = b.k.thread_index() + first;
    Output out{.row_tile = index / per_tile, .row = index % per_tile};
    if (b.p.stacked()) out.slot = (b.own.first_row + out.row_tile) / b.at.expert_rows;
    const U32 output = (b.own.first_row + out.row_tile - out.slot * b.at.expert_rows) * per_tile + out.row;
    out.column = output + b.own.part.first_output;
    out.exists = (out.row_tile < b.own.row_count) & (output < b.own.part.outputs);
    out.bias = load_bias(b, out, experts);
    outputs.push_back(out);
  }
  return outputs;
}

/// Adds up the four lanes of each of a tile's rows. Even lanes collect the upper row and odd lanes the lower.
class PartialSums {
 public:
  explicit PartialSums(const Block& b)
      : b_(b), t_(b.k.lane() % 4), is_odd_(t_ % 2 == 1), own_(b.partials() + (t_ * 8 + b.k.lane() / 4)) {}

  void store(U32 row_tile, U32 col, const Vals<float>& sums) const {
    const F32 pair = select(is_odd_, sums[1], sums[0]) + shuffle_xor(select(is_odd_, sums[0], sums[1]), 1);
    const F32 total = pair + shuffle_xor(pair, 2);
    const Ptr<float> partial = own_ + (row_tile * b_.at.partials + col % kWarps) * kTileRows;
    b_.k.when(t_ < 2, [&] { partial.store(total); });
  }

 private:
  const Block& b_;
  U32 t_;
  Bool is_odd_;
  Ptr<float> own_;
};

F32 add_partials(const Block& b, const Output& out, int row_offset) {
  const Ptr<float> first = b.partials() + (out.row_tile * (b.at.partials * kTileRows) + out.row);
  Vals<float> partials;
  for (int i = 0; i < b.at.partials; ++i) partials.push_back((first + (i * kTileRows + row_offset)).load());
  return sum(partials);
}

void multiply_part(KernelBuilder& k, const Problem& p, const OwnPart& own, Bytes shared) {
  const Geometry at(p, own.part);
  const Block b{k, p, own, at, shared, k.block_index(1)};
  const TileDot dot(k, own.part.layout, at.cols, shared + at.x_at);
  const TileRing ring(b);
  const InputRow x(b);

  // Prologue: while the previous kernel runs, load the constants and, if it is known which, fetch the weights.
  TokenExperts experts;
  Runs gains = x.load_gains(0);
  const Vals<float> choice_bias = p.experts.routing ? load_choice_bias(k, *p.experts.routing) : Vals<float>();
  std::vector<Output> outputs;
  if (!p.epilogue.bias_by_expert) outputs = own_outputs(b, experts);
  // The wait lasts until the SM's copies have landed. So one token's short down projection asks only L2 before it.
  const bool is_short_down = p.side_by_side() && !p.experts.several_tokens && ring.holds_all();
  const bool fills_early = p.experts.known_early && !(is_short_down && k.target().is_hopper());
  if (p.experts && p.experts.known_early) experts = find_experts(k, p.experts, b.token, choice_bias);
  if (p.experts.known_early) fills_early ? ring.fill(experts) : ring.prefetch(experts);
  k.await_previous_kernel();
  if (p.side_by_side()) k.release_next_kernel();  // no sooner, or its fetches would hold up ours

  // Bring x into shared memory, with the norm's weights and the mix applied. Its loads go ahead of any late fetches.
  F32 squares = 0.0F;
  for (int batch = 0; batch < x.passes(); batch += x.batch_passes()) {
    if (batch > 0) gains = x.load_gains(batch);
    Runs values = x.load(batch);
    if (batch == 0) {
      if (!p.experts.known_early) experts = find_experts(k, p.experts, b.token, choice_bias);
      if (p.side_by_side() && !p.experts.routing) experts.mix = load_mix(k, p.experts, b.token);
      if (!fills_early) ring.fill(experts);
      if (p.stacked()) k.release_next_kernel();
    }
    squares = squares + x.stage(batch, std::move(values), gains, experts, dot);
  }
  if (p.norm) {
    const F32 total = warp_sum(squares);
    k.when(k.lane() == 0, [&] { (b.squares() + k.warp()).store(total); });
  }
  if (p.experts) publish_experts(k, p.experts, b.token, experts);
  if (p.epilogue.bias_by_expert) outputs = own_outputs(b, experts);
  k.sync_block();
  F32 factor = own.scale;
  if (p.norm) {
    const F32 total = sum(b.squares().load(kWarps));
    factor = factor * rsqrt(fma(total, 1 / static_cast<float>(p.cols), k.scalar<float>("eps")));
  }

  // Main loop: a warp sums along a row of tiles, and leaves its partial sums in shared memory at the row's end.
  const RingCursor cursor(k, own.part.stages);
  const PartialSums partials(b);
  const Vars<float> sums = k.variables<float>(2);
  k.loop(k.warp(), b.tile_count(), kWarps, [&](U32 tile) {
    const U32 col = tile % at.cols;
    const std::array<F32, 2> dots = dot.multiply(ring.await(cursor), col);
    assign(sums, {*sums[0] + dots[0], *sums[1] + dots[1]});
    ring.release(tile, cursor, experts);
    k.when(at.cols <= kWarps ? Bool(true) : col + kWarps >= at.cols, [&] {
      partials.store(tile / at.cols, col, read(sums));
      assign(sums, {0.0F, 0.0F});
    });
  });
  k.sync_block();

  // Epilogue: a thread for each output.
  const U32 live_slots = p.stacked() ? ballot(experts.exists) : 1;
  for (const Output& out : outputs) {
    k.when(out.exists, [&] {
      const F32 value = p.epilogue.apply(add_partials(b, out, 0) * factor, add_partials(b, out, 8) * factor, out.bias);
      const TensorRef y =
          TensorRef(k, "y", p.epilogue.y).row(p.stacked() ? b.token * p.experts.slots + out.slot : b.token);
      p.epilogue.write(y + out.column, select((live_slots >> out.slot & 1) == 1, value, F32(0.0F)));
    });
  }
}

Kernel streaming_matmul(const Problem& p, const Target& target) {
  KernelBuilder k("streaming_matmul", target, {kWarps * kWarpSize, kChainBlocksPerSm});
  int bytes = 0;
  for (const Part& part : p.parts) bytes = std::max(bytes, Geometry(p, part).shared_bytes);
  const Bytes shared = k.shared<uint8_t>(bytes, 128);
  if (!p.experts) k.release_next_kernel();
  in_own_part(k, p.parts, [&](OwnPart own) {
    const int head_bytes = own.part.row_tiles * own.part.layout.k_tiles(p.cols) * own.part.layout.bytes();
    if (p.heads > 1) own.tiles = own.tiles + mul_wide(k.block_index(1) % p.heads, head_bytes);
    multiply_part(k, p, own, shared);
  });
  claim_half_of_sm(k, p.exclusive);
  return k.finish();
}

/// The tokens share the chip, two blocks to an SM, and all run at once. An expert's tiles are dealt alike in every
/// slot, so the pairs that share an expert read it at the same time, and only the first has to go to memory.
int blocks_for_each_token(const Problem& p, int tokens, int sm_count) {
  constexpr int kMostRowTiles = 64;
  const int row_tiles = p.parts[0].row_tiles;
  const int unit = p.stacked() ? p.experts.slots : 1;
  const int share = kChainBlocksPerSm * sm_count / static_cast<int>(rounded_rows(tokens)) / unit * unit;
  return std::min(row_tiles, round_up(std::max(share, ceil_div(row_tiles, kMostRowTiles)), unit));
}

bool choose_stages(Problem& p, const Target& target) {
  const int bytes_in_flight = (p.experts && target.is_hopper() ? 82 : 76) << 10;
  for (Part& part : p.parts) {
    const Geometry at(p, part);
    part.stages = std::min(ceil_div(at.most_rows * at.cols, kWarps),
                           std::clamp(bytes_in_flight / (kWarps * part.layout.bytes()), 2, 16));
    while (part.stages > 1 && Geometry(p, part).shared_bytes > chain_shared_bytes(target)) --part.stages;
    if (Geometry(p, part).shared_bytes > chain_shared_bytes(target)) return false;
  }
  return true;
}

}  // namespace

bool lower_streaming(const Matmul& op, std::span<const Segment> segments, Plan& plan, const FusedRoute* route) {
  Args args;
  args.tensor("x", op.x).tensor("y", op.y).tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  args.integer("experts", segments[0].experts);
  Epilogue::pass(op, args);
  Problem p{.cols = static_cast<int>(op.x.cols),
            .x = op.x,
            .norm = op.norm.weight,
            .epilogue = {op, segments[0].gated},
            .experts = ExpertProblem(op, route, plan, args)};
  const Target& target = plan.target();
  const auto rows = static_cast<int>(op.expert_ids ? op.expert_ids.rows : op.x.rows);
  p.heads = op.expert_ids ? 1 : static_cast<int>(segments[0].experts);
  const int sms = std::max(1, target.sm_count / (p.heads > 1 ? rows : 1));
  p.parts = make_parts(segments, p.stacked() ? p.experts.slots : 1, sms, args);
  if (p.experts.several_tokens && target.is_hopper()) p.parts[0].blocks = blocks_for_each_token(p, rows, sms);
  if (!choose_stages(p, target)) return false;
  const int blocks = total_blocks(p.parts);
  p.exclusive = plan.follows_idle_blocks() && blocks == target.sm_count;
  plan.launch(streaming_matmul, p, {blocks, rows}, std::move(args));
  offer_experts(op, p.experts, route, plan);
  return true;
}

}  // namespace bitmill::gpu
