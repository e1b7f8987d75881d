// Persistent blocks with three roles: one warp fetches weights, one fetches activations, and the rest multiply. The
// weights are the A operand, so that they go from the decoder's registers straight to the tensor cores and the number
// of tokens can be any multiple of 8. Hopper multiplies with wgmma and other cards with mma; all else is shared.
#include "gpu/kernels/matmul/tiled.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/e4m3_product.h"
#include "gpu/kernels/matmul/pack.h"
#include "gpu/kernels/matmul/parts.h"
#include "gpu/kernels/matmul/tiled_resources.h"
#include "gpu/kernels/tiles/reader.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarpgroup = 4;

/// A ring that one warp fills and those that multiply empty.
struct Pipe {
  int stages;
  int stage_bytes;
  Bytes memory;
  Mbarrier full;
  Mbarrier free;

  Pipe(KernelBuilder& k, int stage_count, int bytes, int alignment, int readers)
      : stages(stage_count),
        stage_bytes(bytes),
        memory(k.shared<uint8_t>(stages * bytes, alignment)),
        full(Mbarrier::allocate(k, stages)),
        free(Mbarrier::allocate(k, stages)) {
    k.when(k.thread_index() < stages, [&] {
      full[k.thread_index()].init(fetch_arrivals(k.target()));
      free[k.thread_index()].init(readers);
    });
  }

  [[nodiscard]] Bytes at(U32 stage) const { return memory + stage * stage_bytes; }

  void push(KernelBuilder& k, const RingCursor& cursor, Bytes from, int bytes, U32 count = 1,
            int64_t stride = 0) const {
    const U32 stage = cursor.stage();
    free[stage].await(cursor.parity() ^ 1);
    fetch(k, full[stage], at(stage), from, bytes, count, stride);
    cursor.advance();
  }

  /// Returns the next stage, once it is full.
  [[nodiscard]] U32 pop(const RingCursor& cursor) const {
    const U32 stage = cursor.stage();
    full[stage].await(cursor.parity());
    cursor.advance();
    return stage;
  }

  void release(KernelBuilder& k, U32 stage, Bool wanted = true) const {
    k.sync_warp();
    k.when((k.lane() == 0) & wanted, [&] { free[stage].arrive(); });
  }
};

std::string name_of_part(int index) { return "w" + std::to_string(index); }

void fetch_weights(KernelBuilder& k, const TiledProblem& p, const Pipe& pipe) {
  if (!p.starts_early) k.await_previous_kernel();
  const RingCursor cursor(k, pipe.stages);
  for_each_job(k, p, [&](const Job& job) {
    in_part_of(k, p, job, [&](int index) {
      const int row_tiles = p.row_tiles(p.parts[index]);
      const int bytes = p.parts[index].layout.bytes();
      const Bytes tiles =
          k.global<uint8_t>(name_of_part(index)).with(p.read_once ? ir::Cache::once : ir::Cache::normal);
      const int job_tiles = p.grid.job_tiles();
      const U32 first = (job.expert * row_tiles + job.first_row_tile) * p.k_tiles();
      const U32 count = row_tiles % job_tiles == 0 ? job_tiles : min(row_tiles - job.first_row_tile, job_tiles);
      const int early_turns = most_early_stages(p.parts[index].layout);
      k.loop(job.first_turn, job.end_turn, 1, [&](U32 turn) {
        // Experts are bound by memory, and so go as far ahead as they can.
        if (!p.grouped) k.when(turn == job.first_turn + early_turns, [&] { k.await_previous_kernel(); });
        pipe.push(k, cursor, tiles + mul_wide(first + turn * p.grid.depth, bytes), p.grid.depth * bytes, count,
                  int64_t{p.k_tiles()} * bytes);
      });
    });
  });
  if (p.starts_early) k.await_previous_kernel();
}

void fetch_activations(KernelBuilder& k, const TiledProblem& p, const TiledResources& r, const Pipe& pipe) {
  k.await_previous_kernel();
  const RingCursor cursor(k, pipe.stages);
  const int stages_a_turn = r.x_by_turns ? 1 : r.pieces_a_tile;
  for_each_job(k, p, [&](const Job& job) {
    const U32 first = job.token_block * (p.k_tiles() / p.grid.depth * stages_a_turn);
    k.loop(first + job.first_turn * stages_a_turn, first + job.end_turn * stages_a_turn, 1,
           [&](U32 index) { pipe.push(k, cursor, k.global<uint8_t>("x") + mul_wide(index, r.x_bytes), r.x_bytes); });
  });
}

/// One of the warps that multiply.
class Consumer {
 public:
  Consumer(KernelBuilder& k, const TiledProblem& p, const TiledResources& r, const Pipe& x, const Pipe& w,
           std::span<const DecodeContext> contexts)
      : k_(k),
        p_(p),
        r_(r),
        x_(x),
        w_(w),
        contexts_(contexts),
        x_cursor_(k, x.stages),
        w_cursor_(k, w.stages),
        tokens_(p.packed.block_tokens / p.grid.tokens),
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
      const U32 place =
          job.token_block * p_.packed.block_tokens + min(first_token_ + k_.lane() + first, job.tokens - 1);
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
    return {layout, w_.at(w_stage) + (tile * p_.grid.depth + own_depth_) * layout.bytes(), k_.lane(),
            contexts_[part_index]};
  }

  /// While one warpgroup scales its partial sums, the other keeps the tensor cores busy.
  void multiply_e4m3(const Job& job, int part_index, const std::vector<VarFragmentC>& sums) {
    const E4m3Product product(k_, tokens_);
    k_.loop(job.first_turn, job.end_turn, 1, [&](U32) {
      const U32 w_stage = w_.pop(w_cursor_);
      U32 x_stage;
      for (int i = 0; i < p_.grid.tiles; ++i) {
        const E4m3Tile tile(reader_of(w_stage, own_tile(job, p_.parts[part_index], i), part_index));
        if (i == 0) x_stage = x_.pop(x_cursor_);
        if (i + 1 == p_.grid.tiles) w_.release(k_, w_stage);
        product.add(tile, SwizzledTile(x_.at(x_stage)), sums[i]);
      }
      x_.release(k_, x_stage);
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
    const int steps_a_stage = r_.x_by_turns ? steps : kStepsAPiece;
    // Where it can, the warp decodes a batch of steps while the tensor cores work on the batch before. A stage of
    // activations is then free only once the first batch of the next has begun.
    const bool overlaps = hopper && steps > r_.steps_at_once;
    const Var<uint32_t> x_stage = k_.variable<uint32_t>();
    k_.loop(job.first_turn, job.end_turn, 1, [&](U32 turn) {
      const U32 w_stage = w_.pop(w_cursor_);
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
        const bool new_stage = first % steps_a_stage == 0;
        const U32 previous = *x_stage;
        if (new_stage) x_stage.set(x_.pop(x_cursor_));
        const Bytes x = x_.at(*x_stage) + own_depth_ * (r_.pieces_a_tile * r_.piece_bytes);
        hopper ? multiply_with_wgmma(weights, x, first % steps_a_stage, sums)
               : multiply_with_mma(weights, x, first % steps_a_stage, sums);
        if (end == steps) w_.release(k_, w_stage);
        if (hopper) await_wgmma(k_, overlaps ? 1 : 0);
        if (overlaps && new_stage) x_.release(k_, previous, first == 0 ? turn != job.first_turn : Bool(true));
        if (!overlaps && end % steps_a_stage == 0) x_.release(k_, *x_stage);
      }
    });
    if (overlaps) {
      await_wgmma(k_, 0);
      x_.release(k_, *x_stage);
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
            x + (step / kStepsAPiece * r_.piece_bytes + step % kStepsAPiece * 2 * kFragmentDepth));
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
                 ((first_step + step) / kStepsAPiece * r_.piece_bytes + token * SwizzledTile::kRowBytes);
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
    if (!p_.grouped) y = y.row(job.token_block * p_.packed.block_tokens + first_token);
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
  const Pipe& x_;
  const Pipe& w_;
  std::span<const DecodeContext> contexts_;  // for each part
  RingCursor x_cursor_;
  RingCursor w_cursor_;
  int tokens_;      // of this warp
  U32 first_tile_;  // these three within the job
  U32 own_depth_;
  U32 first_token_;
};

Kernel tiled_matmul(const TiledProblem& p, const Target& target) {
  const bool in_chain = p.in_chain;
  const int warps = p.grid.warps();
  // Registers can move only between warpgroups, so a block that has the SM to itself pays for two idle warps.
  const bool trades_registers = target.is_hopper() && !in_chain;
  const int threads = (warps + (trades_registers ? kWarpgroup : 2)) * kWarpSize;
  KernelBuilder k("tiled_matmul", target, {threads, target.is_hopper() && in_chain ? kChainBlocksPerSm : 1});

  // Set up the rings.
  const TiledResources r(p.parts, p.packed.kind, p.packed.block_tokens, p.grid, in_chain, target);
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
    Consumer consumer(k, p, r, x, w, contexts);
    for_each_job(k, p, [&](const Job& job) { consumer.run(job); });
  };
  const auto produce = [&] {
    if (trades_registers) lower_register_count(k, warps == 8 ? 40 : 32);
    const auto other_warps = [&] {
      k.when(k.warp() == warps + 1, [&] { fetch_activations(k, p, r, x); }, [&] { k.await_previous_kernel(); });
    };
    k.when(k.warp() == warps, [&] { fetch_weights(k, p, w); }, other_warps);
  };
  k.when(k.warp() < warps, consume, produce);
  if (in_chain) claim_half_of_sm(k, true);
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
                 .in_chain = shape.in_chain,
                 .split = split,
                 .grouped = packed.groups.has_value(),
                 .read_once = !segments[0].transient &&
                              (packed.groups ? shape.block_tokens <= 64 : op.y.rows <= shape.block_tokens),
                 .starts_early = packed.groups ? packed.groups->reused : !segments[0].transient,
                 .epilogue = split ? Epilogue({.y = y}, false) : Epilogue(op, gated)};
  p.packed.norm = {};  // it is in the factors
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
  plan.launch(tiled_matmul, std::move(p), {plan.target().sm_count}, std::move(args));
  if (split) lower_sum(Rows(y, op, gated), wanted, shape.in_chain, plan);
}

}  // namespace bitmill::gpu
