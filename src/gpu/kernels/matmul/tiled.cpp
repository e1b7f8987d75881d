// Persistent blocks with three roles: one warp fetches weights, one fetches activations, and the rest multiply. The
// weights are the A operand, so that they go from the decoder's registers straight to the tensor cores and the number
// of tokens can be any multiple of 8. Hopper multiplies with wgmma and other cards with mma; all else is shared.
#include "gpu/kernels/matmul/tiled.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/matmul/e4m3_product.h"
#include "gpu/kernels/matmul/pack.h"
#include "gpu/kernels/matmul/parts.h"
#include "gpu/kernels/matmul/tiled_fetch.h"
#include "gpu/kernels/tiles/reader.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarpgroup = 4;
constexpr int kMostTokensWaitingLate = 32;

/// What a warp that multiplies keeps from one job to the next.
struct Inputs {
  const Pipe& x;
  const Pipe& w;
  RingCursor x_cursor;
  RingCursor w_cursor;
  std::span<const DecodeContext> contexts;  // for each part
};

/// One of the warps that multiply, in a job whose block of tokens has this `width`.
class Consumer {
 public:
  Consumer(KernelBuilder& k, const TiledProblem& p, const TiledResources& r, const Inputs& in, int width)
      : k_(k),
        p_(p),
        r_(r),
        in_(in),
        piece_bytes_(width * SwizzledTile::kRowBytes),
        steps_a_stage_(r.pieces_a_stage(width) * kStepsAPiece),
        tokens_(width / p.grid.tokens),
        first_tile_((p.grid.warps() == p.grid.rows ? k.warp() : k.warp() % p.grid.rows) * p.grid.tiles),
        own_depth_(p.grid.depth > 1 ? k.warp() / p.grid.rows : 0),
        first_token_(p.grid.tokens > 1 ? k.warp() / p.grid.rows * tokens_ : 0) {}

  void run(const Job& job) {
    std::vector<VarFragmentC> sums;
    for (int i = 0; i < p_.grid.tiles; ++i) sums.emplace_back(k_, tokens_);
    const std::vector<Token> tokens = load_tokens(job);
    in_part_of(k_, p_, job, [&](int index) {
      p_.packed.kind == ir::MmaKind::e4m3 ? multiply_e4m3(job, index, sums) : multiply(job, index, sums);
    });
    if (p_.grid.depth > 1) add_across_depth(sums);
    k_.when(own_depth_ == 0, [&] { write(job, sums, tokens); });
  }

 private:
  struct Token {
    U32 y_row;
    F32 factor;
  };

  /// The warp's tokens, dealt out to the lanes, which hold them through the job and pass them round at its end.
  std::vector<Token> load_tokens(const Job& job) {
    std::vector<Token> tokens;
    for (int first = 0; first < tokens_; first += kWarpSize) {
      const U32 place = job.first_place + min(first_token_ + k_.lane() + first, job.tokens - 1);
      tokens.push_back({p_.grouped ? (k_.global<uint32_t>("pairs") + place).load() : 0,
                        PackedRef(k_, "x", p_.packed).row_factor(place).load()});
    }
    return tokens;
  }

  /// The warp's `i`-th row of tiles within the job. A warp past the part's last one repeats that.
  [[nodiscard]] U32 own_tile(const Job& job, const TiledPart& part, int i) const {
    const int row_tiles = p_.row_tiles(part);
    if (row_tiles % p_.grid.job_tiles() == 0) return first_tile_ + i;
    return min(first_tile_ + i, row_tiles - 1 - job.first_row_tile);
  }

  [[nodiscard]] TileReader reader_of(U32 w_stage, U32 tile, int part_index) const {
    const TileLayout& layout = p_.parts[part_index].layout;
    return {layout, in_.w.at(w_stage) + (tile * p_.grid.depth + own_depth_) * layout.bytes(), k_.lane(),
            in_.contexts[part_index]};
  }

  /// While one warpgroup scales its partial sums, the other keeps the tensor cores busy.
  void multiply_e4m3(const Job& job, int part_index, const std::vector<VarFragmentC>& sums) {
    const E4m3Product product(k_, tokens_);
    k_.loop(job.first_turn, job.end_turn, 1, [&](U32) {
      const U32 w_stage = in_.w.pop(in_.w_cursor);
      U32 x_stage;
      for (int i = 0; i < p_.grid.tiles; ++i) {
        const E4m3Tile tile(reader_of(w_stage, own_tile(job, p_.parts[part_index], i), part_index));
        if (i == 0) x_stage = in_.x.pop(in_.x_cursor);
        if (i + 1 == p_.grid.tiles) in_.w.release(k_, w_stage);
        product.add(tile, SwizzledTile(in_.x.at(x_stage)), sums[i]);
      }
      in_.x.release(k_, x_stage);
    });
  }

  void multiply(const Job& job, int part_index, const std::vector<VarFragmentC>& sums) {
    const TiledPart& part = p_.parts[part_index];
    Vals<uint32_t> tiles;
    std::vector<RowScales> scales(p_.grid.tiles);
    for (int i = 0; i < p_.grid.tiles; ++i) {
      tiles.push_back(own_tile(job, part, i));
      if (!part.has_row_scales) continue;
      scales[i] = {k_.global<float>(name_of_part(part_index) + "_row_scales"),
                   job.expert * p_.row_tiles(part) + job.first_row_tile + tiles[i], k_.lane()};
    }

    const bool hopper = k_.target().is_hopper();
    const int steps = part.layout.cols() / kFragmentDepth;
    // Where it can, the warp decodes a batch of steps while the tensor cores work on the batch before. A stage of
    // activations is then free only once the first batch of the next has begun.
    const bool overlaps = hopper && steps > r_.steps_at_once;
    // With few tokens the wait for a batch comes only after the next is decoded, which lets ptxas put that work between
    // the products. With many, the tensor cores would run dry.
    const bool waits_late = overlaps && tokens_ <= kMostTokensWaitingLate;
    const Var<uint32_t> x_stage = k_.variable<uint32_t>();
    k_.loop(job.first_turn, job.end_turn, 1, [&](U32 turn) {
      const U32 w_stage = in_.w.pop(in_.w_cursor);
      std::vector<TileReader> readers;
      for (const U32& tile : tiles) readers.push_back(reader_of(w_stage, tile, part_index));
      for (int first = 0; first < steps; first += r_.steps_at_once) {
        const int end = first + r_.steps_at_once;
        std::vector<FragmentA> weights;  // [step][tile]
        for (int step = first; step < end; ++step) {
          for (int i = 0; i < p_.grid.tiles; ++i) {
            weights.emplace_back(readers[i].fragment(step, p_.packed.kind, scales[i], k_.scalar<uint32_t>("exponents")),
                                 p_.packed.kind);
          }
        }
        const bool new_stage = first % steps_a_stage_ == 0;
        const U32 previous = *x_stage;
        const auto await_batch_before = [&](int later_batches) {
          await_wgmma(k_, later_batches);
          if (new_stage) in_.x.release(k_, previous, first == 0 ? turn != job.first_turn : Bool(true));
        };
        if (waits_late) await_batch_before(0);
        if (new_stage) x_stage.set(in_.x.pop(in_.x_cursor));
        const Bytes x = in_.x.at(*x_stage) + own_depth_ * (r_.pieces_a_tile * piece_bytes_);
        hopper ? multiply_with_wgmma(weights, x, first % steps_a_stage_, sums)
               : multiply_with_mma(weights, x, first % steps_a_stage_, sums);
        if (end == steps) in_.w.release(k_, w_stage);
        if (overlaps && !waits_late) await_batch_before(1);
        if (hopper && !overlaps) await_wgmma(k_, 0);
        if (!overlaps && end % steps_a_stage_ == 0) in_.x.release(k_, *x_stage);
      }
    });
    if (overlaps) {
      await_wgmma(k_, 0);
      in_.x.release(k_, *x_stage);
    }
    for (int i = 0; part.has_row_scales && i < p_.grid.tiles; ++i) {
      sums[i].set((*sums[i]).map([&](Cell cell, F32 sum) { return sum * scales[i].inverse(cell.row / 8); }));
    }
  }

  void multiply_with_wgmma(const std::vector<FragmentA>& weights, Bytes stage, int first_step,
                           const std::vector<VarFragmentC>& sums) {
    const SwizzledTile x(stage);
    fence_wgmma(k_);
    for (int i = 0; i < std::ssize(weights); ++i) {
      const int step = first_step + i / p_.grid.tiles;
      wgmma(sums[i % p_.grid.tiles], weights[i],
            x + (step / kStepsAPiece * piece_bytes_ + step % kStepsAPiece * 2 * kFragmentDepth));
    }
    commit_wgmma(k_);
  }

  void multiply_with_mma(const std::vector<FragmentA>& weights, Bytes stage, int first_step,
                         const std::vector<VarFragmentC>& sums) {
    const int tiles = p_.grid.tiles;
    for (int step = 0; step < r_.steps_at_once; step += 2) {
      for (int token = 0; token < tokens_; token += 8) {
        const auto at = [&](U32 line, U32 column) {
          const U32 chunk = (column / 8 + (first_step + step) % kStepsAPiece * 2) ^ line;
          return stage + ((first_token_ + line) * SwizzledTile::kRowBytes + chunk * 16) +
                 ((first_step + step) / kStepsAPiece * piece_bytes_ + token * SwizzledTile::kRowBytes);
        };
        const std::array<FragmentB, 2> x = load_two_b(k_.lane(), at, p_.packed.kind);
        for (int i = 0; i < 2 * tiles; ++i) {
          const VarFragmentC c = sums[i % tiles].column_range(token, 8);
          c.set(mma(weights[step * tiles + i], x[i / tiles], *c));
        }
      }
    }
  }

  /// Into the warps of depth 0, in a fixed order.
  void add_across_depth(const std::vector<VarFragmentC>& sums) {
    constexpr int kBarrier = 1;
    const int threads = p_.grid.warps() * kWarpSize;
    const Ptr<float> exchange = k_.shared<float>(r_.exchange_floats);
    const auto for_each_block = [&](U32 depth, const std::function<void(const VarFragmentC&, Ptr<float>)>& body) {
      const Ptr<float> first =
          exchange + (((depth - 1) * p_.grid.job_tiles() + first_tile_) * (kTileRows * tokens_) + k_.lane() * 4);
      for (int i = 0; i < p_.grid.tiles * tokens_; i += 8) {
        body(sums[i / tokens_].column_range(i % tokens_, 8), first + i * kTileRows);
      }
    };
    k_.when(own_depth_ > 0, [&] {
      for_each_block(own_depth_, [](const VarFragmentC& block, Ptr<float> at) { at.store((*block).registers()); });
    });
    k_.sync_threads(kBarrier, threads);
    k_.when(own_depth_ == 0, [&] {
      for (int depth = 1; depth < p_.grid.depth; ++depth) {
        for_each_block(depth, [](const VarFragmentC& block, Ptr<float> at) {
          const FragmentC<> other(at.load(4));
          block.set((*block).map([&](Cell cell, F32 sum) { return sum + other[cell]; }));
        });
      }
    });
    k_.sync_threads(kBarrier, threads);
  }

  void write(const Job& job, const std::vector<VarFragmentC>& sums, const std::vector<Token>& tokens) {
    const Epilogue& epilogue = p_.epilogue;
    const FragmentLane lane(k_.lane());
    const int per_tile = epilogue.outputs_a_tile();
    const bool all_exist = std::ranges::all_of(
        p_.parts, [&](const TiledPart& part) { return part.outputs % (p_.grid.job_tiles() * per_tile) == 0; });
    const U32 outputs = of_part(p_, job, [&](int i) { return U32(p_.parts[i].outputs); });
    const U32 first_column = of_part(p_, job, [&](int i) { return U32(p_.parts[i].first_output); });
    const F32 scale = of_part(p_, job, [&](int i) { return k_.scalar<float>(name_of_part(i) + "_scale"); });
    const U32 first = (job.first_row_tile + first_tile_) * per_tile + lane.row();
    std::vector<OutputBias> biases;
    for (int row = 0; row < p_.grid.tiles * per_tile; row += 8) {
      biases.push_back(epilogue.load_bias(k_, first_column + min(first + row, outputs - 1), job.expert));
    }

    const U32 first_token = first_token_ + lane.column();
    TensorRef y = TensorRef(k_, "y", epilogue.y) + (first_column + first);
    if (p_.split) y = y + job.split * k_.scalar<uint32_t>("split_stride");
    if (!p_.grouped) y = y.row(job.first_place + first_token);
    // Only the stores are conditional. With a branch around each token's arithmetic, its latencies would add up.
    for (const int column : sums[0].cell_columns()) {
      const Token& held = tokens[column / kWarpSize];
      const U32 holder = lane.column() + column % kWarpSize;
      const F32 factor = shuffle(held.factor * scale, holder);
      const TensorRef y_row = y.row(p_.grouped ? shuffle(held.y_row, holder) : column);
      const Bool has_token = first_token + column < job.tokens;
      for (int row = 0; row < p_.grid.tiles * per_tile; row += 8) {
        const VarFragmentC& tile = sums[row / per_tile];
        const F32 value =
            epilogue.apply(*tile[{row % per_tile, column}] * factor, *tile[{8, column}] * factor, biases[row / 8]);
        k_.when(all_exist ? has_token : has_token & (first + row < outputs),
                [&] { epilogue.write(y_row + row, value); });
      }
    }
  }

  KernelBuilder& k_;
  const TiledProblem& p_;
  const TiledResources& r_;
  const Inputs& in_;
  int piece_bytes_;  // in a stage
  int steps_a_stage_;
  int tokens_;      // of this warp
  U32 first_tile_;  // these three within the job
  U32 own_depth_;
  U32 first_token_;
};

Kernel tiled_matmul(const TiledProblem& p, const Target& target) {
  const bool takes_half = p.footprint != Footprint::whole;
  const int warps = p.grid.warps();
  // Registers can move only between warpgroups, so a block that has the SM to itself pays for two idle warps.
  const bool trades_registers = target.is_hopper() && !takes_half;
  const int threads = (warps + (trades_registers ? kWarpgroup : 2)) * kWarpSize;
  KernelBuilder k("tiled_matmul", target, {threads, takes_half ? kChainBlocksPerSm : 1});

  // Set up the rings.
  const TiledResources r(p.parts, p.packed.kind, p.packed.block_tokens, p.grid, p.footprint, target);
  const Pipe x(k, r.x_stages, r.x_bytes, 1024, warps);
  const Pipe w(k, r.w_stages, r.w_bytes, 128, warps);
  std::vector<DecodeContext> contexts;
  for (const TiledPart& part : p.parts)
    contexts.push_back(DecodeContext::with_staged_codebook(k, part.layout.format()));
  publish_barriers(k);
  k.sync_block();
  if (!p.grouped) k.release_next_kernel();

  // Take up the roles.
  const auto consume = [&] {
    if (trades_registers) raise_register_count(k, warps == 8 ? 232 : 112);
    k.await_previous_kernel();
    if (p.grouped) k.release_next_kernel();  // not sooner, so that the next op can read the groups early
    const Inputs in{x, w, {k, x.stages}, {k, w.stages}, contexts};
    for_each_job(k, p, [&](const Job& job) { Consumer(k, p, r, in, job.width).run(job); });
  };
  const auto produce = [&] {
    if (trades_registers) lower_register_count(k, warps == 8 ? 40 : 32);
    const auto other_warps = [&] {
      k.when(k.warp() == warps + 1, [&] { fetch_activations(k, p, r, x); }, [&] { k.await_previous_kernel(); });
    };
    k.when(k.warp() == warps, [&] { fetch_weights(k, p, w); }, other_warps);
  };
  k.when(k.warp() < warps, consume, produce);
  if (takes_half) claim_half_of_sm(k, p.footprint == Footprint::chained);
  return k.finish();
}

}  // namespace

void lower_tiled(const Matmul& op, std::span<const Segment> segments, const Packed& packed, const TiledShape& shape,
                 const PackFormat& wanted, Plan& plan) {
  const bool split = shape.splits > 1;
  const bool gated = segments[0].gated;
  const int64_t term_cols = gated ? segments[0].row_tiles() * kTileRows : op.y.cols;
  const Tensor y = split ? allocate_terms(op.y.rows * shape.splits, term_cols, plan) : op.y;
  TiledProblem p{.parts = tiled_parts(segments, split),
                 .packed = packed.format,
                 .grid = shape.grid,
                 .footprint = shape.footprint,
                 .split = split,
                 .grouped = packed.groups.has_value(),
                 .read_once = !segments[0].transient &&
                              (packed.groups ? shape.block_tokens <= 64 : op.y.rows <= shape.block_tokens),
                 .starts_early = packed.groups ? packed.groups->reused : !segments[0].transient,
                 .epilogue = split ? Epilogue({.y = y}, false) : Epilogue(op, gated)};
  p.packed.norm = {};  // it is in the factors
  p.packed.fixed_order = false;
  Args args;
  for (int i = 0; i < std::ssize(segments); ++i) {
    const Matrix& matrix = segments[i].matrix;
    args.pointer(name_of_part(i), matrix.streams[0]).real(name_of_part(i) + "_scale", matrix.scale);
    args.pointer(name_of_part(i) + "_row_scales", segments[i].row_scales);
    if (packed.format.kind != ir::MmaKind::f16) p.parts[i].has_row_scales = false;
  }
  packed.pass(args, "x");
  if (packed.groups) packed.groups->pass(args);
  args.pointer("y", y.data).integer("y_stride", y.stride * shape.splits).integer("split_stride", y.stride);
  Epilogue::pass(op, args);
  args.integer("exponents", TileReader::kExponents);
  args.integer("rows", op.y.rows).integer("splits", shape.splits);
  const int blocks_an_sm = shape.footprint == Footprint::paired ? kChainBlocksPerSm : 1;
  plan.launch(tiled_matmul, std::move(p), {blocks_an_sm * plan.target().sm_count}, std::move(args));
  if (split) lower_sum(Rows(y, op, gated), wanted, shape.footprint == Footprint::chained, plan);
}

}  // namespace bitmill::gpu
