// Persistent blocks with three roles: one warp fetches weights, one fetches activations, and eight multiply. The
// weights are the A operand, so that they go from the decoder's registers straight to the tensor cores and the number
// of tokens can be any multiple of 8. Hopper multiplies with wgmma and other cards with mma; all else is shared.
#include "gpu/kernels/matmul/tiled.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/tiles/reader.h"

namespace bitmill::gpu {
namespace {

constexpr int kConsumers = kTiledWarps * kWarpSize;
constexpr int kBandTokens = 1024;
constexpr int kStepsAPiece = 4;  // of 16 values of k, in one SwizzledTile

struct Problem {
  TileLayout layout;
  PackFormat packed;
  int outputs = 0;
  int k_tiles = 0;
  int tiles_a_warp = 1;
  bool split = false;
  bool grouped = false;
  bool transient = false;
  bool starts_early = false;  // knows which weights to fetch before the previous kernel has ended
  bool in_chain = false;
  Epilogue epilogue;
  bool has_row_scales = false;

  auto operator<=>(const Problem&) const = default;

  [[nodiscard]] int row_tiles() const { return ceil_div(outputs, epilogue.outputs_a_tile()); }
  [[nodiscard]] int job_tiles() const { return kTiledWarps * tiles_a_warp; }
  [[nodiscard]] int row_blocks() const { return ceil_div(row_tiles(), job_tiles()); }
  [[nodiscard]] int sums() const { return packed.block_tokens / 2; }  // of one tile, in each lane
  [[nodiscard]] int steps_a_tile() const { return layout.cols() / 16; }
  /// As many as are decoded together. The registers hold two such batches of four fragments.
  [[nodiscard]] int steps_at_once() const { return kStepsAPiece / tiles_a_warp; }
  [[nodiscard]] int pieces_a_tile() const { return layout.cols() / 64; }
  [[nodiscard]] int piece_bytes() const { return packed.block_tokens * SwizzledTile::kRowBytes; }
  [[nodiscard]] int pieces_a_stage() const { return packed.block_tokens <= 32 ? pieces_a_tile() : 1; }
};

/// A ring that one warp fills and the eight that multiply empty.
struct Pipe {
  int stages;
  int stage_bytes;
  Bytes memory;
  Mbarrier full;
  Mbarrier free;

  Pipe(KernelBuilder& k, int stage_count, int bytes, int alignment)
      : stages(stage_count),
        stage_bytes(bytes),
        memory(k.shared<uint8_t>(stages * bytes, alignment)),
        full(Mbarrier::allocate(k, stages)),
        free(Mbarrier::allocate(k, stages)) {
    k.when(k.thread_index() < stages, [&] {
      full[k.thread_index()].init(fetch_arrivals(k.target()));
      free[k.thread_index()].init(kTiledWarps);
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

struct Job {
  U32 output_block;  // numbers the (token block, row block) pairs
  U32 token_block;
  U32 first_row_tile;
  U32 split;
  U32 first_k_tile;
  U32 end_k_tile;
  U32 expert;
  U32 tokens;
  std::vector<RowScales> row_scales;  // for each of the warp's tiles
};

class TiledProgram {
 public:
  TiledProgram(KernelBuilder& k, const Problem& p, int x_stages, int w_stages)
      : k_(k),
        p_(p),
        x_(k, x_stages, p.pieces_a_stage() * p.piece_bytes(), 1024),
        w_(k, w_stages, p.job_tiles() * p.layout.bytes(), 128),
        context_(DecodeContext::with_staged_codebook(k, p.layout.format())) {}

  void fetch_weights() {
    if (!p_.starts_early) k_.await_previous_kernel();
    const RingCursor cursor(k_, w_.stages);
    const int bytes = p_.layout.bytes();
    const Bytes tiles =
        k_.global<uint8_t>("w").with(p_.in_chain && !p_.transient ? ir::Cache::once : ir::Cache::normal);
    for_each_job([&](const Job& job) {
      const U32 first = (job.expert * p_.row_tiles() + job.first_row_tile) * p_.k_tiles;
      const U32 count = min(p_.row_tiles() - job.first_row_tile, p_.job_tiles());
      k_.loop(job.first_k_tile, job.end_k_tile, 1, [&](U32 k_tile) {
        w_.push(k_, cursor, tiles + mul_wide(first + k_tile, bytes), bytes, count, int64_t{p_.k_tiles} * bytes);
      });
    });
    if (p_.starts_early) k_.await_previous_kernel();
  }

  void fetch_activations() {
    k_.await_previous_kernel();
    const RingCursor cursor(k_, x_.stages);
    const int stages_a_tile = p_.pieces_a_tile() / p_.pieces_a_stage();
    for_each_job([&](const Job& job) {
      const U32 first = job.token_block * (p_.k_tiles * stages_a_tile);
      k_.loop(first + job.first_k_tile * stages_a_tile, first + job.end_k_tile * stages_a_tile, 1, [&](U32 index) {
        x_.push(k_, cursor, k_.global<uint8_t>("x") + mul_wide(index, x_.stage_bytes), x_.stage_bytes);
      });
    });
  }

  void multiply() {
    k_.await_previous_kernel();
    if (p_.grouped) k_.release_next_kernel();  // not sooner, so that the next op can read the groups early
    const RingCursor x_cursor(k_, x_.stages);
    const RingCursor w_cursor(k_, w_.stages);
    for_each_job([&](Job job) {
      job.row_scales = load_row_scales(job);
      const Vars<float> sums = k_.variables<float>(p_.tiles_a_warp * p_.sums());
      const Var<uint32_t> x_stage = k_.variable<uint32_t>();
      const std::vector<Token> tokens = load_tokens(job);
      k_.loop(job.first_k_tile, job.end_k_tile, 1, [&](U32 k_tile) {
        multiply_tiles(job, w_.pop(w_cursor), x_cursor, x_stage, k_tile == job.first_k_tile, sums);
      });
      if (overlaps()) {
        await_wgmma(k_, 0);
        x_.release(k_, *x_stage);
      }
      const Bool complete = p_.split ? gather_splits(job, sums) : Bool(true);
      k_.when(complete, [&] { write(job, read(sums), tokens); });
    });
  }

 private:
  /// Whether fragments are decoded while the tensor cores work on those before them.
  [[nodiscard]] bool overlaps() const { return k_.target().is_hopper() && p_.steps_a_tile() > p_.steps_at_once(); }

  // Jobs go through all the weights for one band of token blocks, which stays in L2, before the next band.
  void for_each_job(const std::function<void(const Job&)>& body) {
    const U32 splits = p_.split ? k_.scalar<uint32_t>("splits") : 1;
    const U32 token_blocks = p_.grouped ? k_.global<uint32_t>("block_count").with(ir::Cache::coherent).load()
                                        : k_.scalar<uint32_t>("token_blocks");
    k_.loop(k_.block_index(), token_blocks * p_.row_blocks() * splits, k_.block_count(), [&](U32 index) {
      Job job{.output_block = index / splits, .split = index % splits};
      job.first_k_tile = job.split * p_.k_tiles / splits;
      job.end_k_tile = (job.split + 1) * p_.k_tiles / splits;
      if (p_.grouped) {
        job.token_block = job.output_block / p_.row_blocks();
        job.first_row_tile = job.output_block % p_.row_blocks() * p_.job_tiles();
        const Vals<uint32_t> entry =
            (k_.global<uint32_t>("blocks").with(ir::Cache::coherent) + job.token_block * 2).load(2);
        job.expert = entry[0];
        job.tokens = entry[1];
      } else {
        const int band = kBandTokens / p_.packed.block_tokens;
        const U32 first = job.output_block / p_.row_blocks() / band * band;
        const U32 within = job.output_block - first * p_.row_blocks();
        const U32 width = min(token_blocks - first, band);
        job.token_block = first + within % width;
        job.first_row_tile = within / width * p_.job_tiles();
        job.tokens =
            min(k_.scalar<uint32_t>("rows") - job.token_block * p_.packed.block_tokens, p_.packed.block_tokens);
      }
      body(job);
    });
  }

  /// One stage of weights. `x_stage` carries the stage of activations that is still in use from one call to the next.
  void multiply_tiles(const Job& job, U32 w_stage, const RingCursor& x_cursor, const Var<uint32_t>& x_stage,
                      Bool is_first, const Vars<float>& sums) {
    std::vector<TileReader> readers;
    for (int i = 0; i < p_.tiles_a_warp; ++i) {
      const bool all_exist = p_.row_tiles() % p_.job_tiles() == 0;
      const U32 tile = all_exist ? own_tile(i) : min(own_tile(i), p_.row_tiles() - 1 - job.first_row_tile);
      readers.emplace_back(p_.layout, w_.at(w_stage) + tile * p_.layout.bytes(), k_.lane(), context_);
    }
    const int steps_a_stage = kStepsAPiece * p_.pieces_a_stage();
    for (int first = 0; first < p_.steps_a_tile(); first += p_.steps_at_once()) {
      const int end = first + p_.steps_at_once();
      std::vector<Vals<uint32_t>> fragments;  // [step][tile]
      for (int step = first; step < end; ++step) {
        for (int i = 0; i < p_.tiles_a_warp; ++i) {
          fragments.push_back(
              readers[i].fragment(step, p_.packed.kind, job.row_scales[i], k_.scalar<uint32_t>("exponents")));
        }
      }
      const bool new_stage = first % steps_a_stage == 0;
      const U32 previous = *x_stage;
      if (new_stage) x_stage.set(x_.pop(x_cursor));
      const Bytes x = x_.at(*x_stage) + first % steps_a_stage / kStepsAPiece * p_.piece_bytes();
      k_.target().is_hopper() ? multiply_with_wgmma(fragments, x, first % kStepsAPiece, sums)
                              : multiply_with_mma(fragments, x, sums);
      if (end == p_.steps_a_tile()) w_.release(k_, w_stage);
      if (k_.target().is_hopper()) await_wgmma(k_, overlaps() ? 1 : 0);
      if (overlaps() && new_stage) x_.release(k_, previous, first == 0 ? !is_first : Bool(true));
      if (!overlaps() && end % steps_a_stage == 0) x_.release(k_, *x_stage);
    }
  }

  void multiply_with_wgmma(const std::vector<Vals<uint32_t>>& fragments, Bytes x, int first_step,
                           const Vars<float>& sums) {
    const SwizzledTile b(x);
    fence_wgmma(k_);
    for (int i = 0; i < std::ssize(fragments); ++i) {
      wgmma(slice(sums, i % p_.tiles_a_warp * p_.sums(), p_.sums()), fragments[i],
            b + (first_step + i / p_.tiles_a_warp) * 32, p_.packed.kind);
    }
    commit_wgmma(k_);
  }

  void multiply_with_mma(const std::vector<Vals<uint32_t>>& fragments, Bytes x, const Vars<float>& sums) {
    const U32 row = k_.lane() % 8;
    for (int step = 0; step < kStepsAPiece; step += 2) {
      const Bytes chunk = x + (row * SwizzledTile::kRowBytes + ((k_.lane() / 8 + 2 * step) ^ row) * 16);
      for (int octet = 0; octet < p_.packed.block_tokens / 8; ++octet) {
        const Vals<uint32_t> b = load_matrices(chunk + octet * 8 * SwizzledTile::kRowBytes, 4);
        for (int i = 0; i < 2 * p_.tiles_a_warp; ++i) {
          const Vars<float> c = slice(sums, i % p_.tiles_a_warp * p_.sums() + 4 * octet, 4);
          assign(c, mma(fragments[step * p_.tiles_a_warp + i], slice(b, i / p_.tiles_a_warp * 2, 2), read(c),
                        p_.packed.kind));
        }
      }
    }
  }

  [[nodiscard]] U32 own_tile(int i) const { return k_.warp() * p_.tiles_a_warp + i; }

  /// Leaves this range's sums in global memory. The last block to do so adds them all, in order, and goes on.
  Bool gather_splits(const Job& job, const Vars<float>& sums) {
    const U32 splits = k_.scalar<uint32_t>("splits");
    const int count = static_cast<int>(sums.size());
    const auto partial = [&](U32 split, int i) {
      const U64 first = mul_wide(job.output_block * splits + split, count * kConsumers);
      return k_.global<float>("partials").with(ir::Cache::coherent) + first + k_.thread_index() * 4 + i * kConsumers;
    };
    for (int i = 0; i < count; i += 4) partial(job.split, i).store(read(slice(sums, i, 4)));
    const Bool last = is_last_to_arrive(k_, k_.global<uint32_t>("arrivals") + job.output_block, splits, kConsumers);
    k_.when(last, [&] {
      assign(sums, Vals<float>(count));
      const int splits_at_once = std::clamp(32 / count, 1, 4);  // so that their loads are in flight together
      k_.loop(0, splits, splits_at_once, [&](U32 first) {
        for (int i = 0; i < count; i += 32) {
          const Vars<float> some = slice(sums, i, std::min(32, count - i));
          Vals<float> totals = read(some);
          for (int s = 0; s < splits_at_once; ++s) {
            for (int j = 0; j < std::ssize(some); j += 4) {
              const Vals<float> values = partial(s == 0 ? first : min(first + s, splits - 1), i + j).load(4);
              const Bool exists = s == 0 ? Bool(true) : first + s < splits;
              for (int e = 0; e < 4; ++e) totals[j + e] = totals[j + e] + select(exists, values[e], F32(0.0F));
            }
          }
          assign(some, totals);
        }
      });
    });
    return last;
  }

  std::vector<RowScales> load_row_scales(const Job& job) {
    std::vector<RowScales> scales(p_.tiles_a_warp);
    for (int i = 0; p_.has_row_scales && i < p_.tiles_a_warp; ++i) {
      const U32 row_tile = min(job.first_row_tile + own_tile(i), p_.row_tiles() - 1);
      scales[i] = {k_.global<float>("row_scales"), job.expert * p_.row_tiles() + row_tile, k_.lane()};
    }
    return scales;
  }

  struct Token {
    U32 y_row;
    F32 factor;
  };

  /// The block's tokens, dealt out to the lanes, which hold them through the job and pass them round at its end.
  std::vector<Token> load_tokens(const Job& job) {
    std::vector<Token> tokens;
    for (int first = 0; first < p_.packed.block_tokens; first += kWarpSize) {
      const U32 place = job.token_block * p_.packed.block_tokens + min(k_.lane() + first, job.tokens - 1);
      tokens.push_back({p_.grouped ? (k_.global<uint32_t>("pairs") + place).load() : 0,
                        (k_.global<float>("factors") + place).load()});
    }
    return tokens;
  }

  void write(const Job& job, const Vals<float>& sums, const std::vector<Token>& tokens) {
    const Epilogue& epilogue = p_.epilogue;
    const int per_tile = epilogue.outputs_a_tile();
    const U32 first = (job.first_row_tile + own_tile(0)) * per_tile + k_.lane() / 4;
    const bool all_exist = p_.outputs % (p_.job_tiles() * per_tile) == 0;
    Vals<float> biases;
    for (int row = 0; row < p_.tiles_a_warp * per_tile; row += 8) {
      biases.push_back(epilogue.load_bias(k_, min(first + row, p_.outputs - 1)));
    }
    const TensorRef y = TensorRef(k_, "y", epilogue.y) + first;
    for (int i = 0; i < p_.packed.block_tokens / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;  // of the C fragments, in the lanes with t = 0
      const U32 index = k_.lane() % 4 * 2 + column;
      const Token& held = tokens[column / kWarpSize];
      const F32 factor = shuffle(held.factor * k_.scalar<float>("w_scale"), index % kWarpSize);
      const U32 y_row =
          p_.grouped ? shuffle(held.y_row, index % kWarpSize) : job.token_block * p_.packed.block_tokens + index;
      k_.when(index < job.tokens, [&] {
        for (int row = 0; row < p_.tiles_a_warp * per_tile; row += 8) {
          const int upper = row / per_tile * p_.sums() + i / 2 * 4 + i % 2;
          const RowScales& scales = job.row_scales[row / per_tile];
          const F32 sum = sums[upper + row % per_tile / 4] * (factor * scales.inverse(row % per_tile / 8));
          const F32 value = epilogue.apply(sum, sums[upper + 2] * (factor * scales.inverse(1)), biases[row / 8]);
          k_.when(all_exist ? Bool(true) : first + row < p_.outputs,
                  [&] { epilogue.write(y.row(y_row) + row, value); });
        }
      });
    }
  }

  KernelBuilder& k_;
  const Problem& p_;
  Pipe x_;
  Pipe w_;
  DecodeContext context_;
};

Kernel tiled_matmul(const Problem& p, const Target& target) {
  // Registers can move only between groups of four warps, so a big job pays for two idle ones.
  const bool trades_registers = target.is_hopper() && !p.in_chain;
  const int threads = kConsumers + (trades_registers ? 4 : 2) * kWarpSize;
  KernelBuilder k("tiled_matmul", target, {threads, target.is_hopper() && p.in_chain ? kChainBlocksPerSm : 1});

  // The two rings get about the same reach along K; in a chain the weights, which come from memory, get more.
  const int room = (p.in_chain ? chain_shared_bytes(target) : target.shared_bytes_per_block) - 1024 -
                   DecodeContext::staged_bytes(p.layout.format());
  const int x_bytes = p.pieces_a_stage() * p.piece_bytes();
  const int w_bytes = p.job_tiles() * p.layout.bytes();
  const int even_stages = room / (w_bytes + p.pieces_a_tile() * p.piece_bytes());
  const int w_stages =
      std::clamp(p.in_chain ? std::min(even_stages + 1, (room - 2 * x_bytes) / w_bytes) : even_stages, 2, 8);
  TiledProgram program(k, p, std::min(16, (room - w_stages * w_bytes) / x_bytes), w_stages);
  publish_barriers(k);
  k.sync_block();
  if (!p.grouped) k.release_next_kernel();

  k.when(
      k.warp() < kTiledWarps,
      [&] {
        if (trades_registers) raise_register_count(k, 232);
        program.multiply();
      },
      [&] {
        if (trades_registers) lower_register_count(k, 40);
        k.when(
            k.warp() == kTiledWarps, [&] { program.fetch_weights(); },
            [&] {
              k.when(
                  k.warp() == kTiledWarps + 1, [&] { program.fetch_activations(); },
                  [&] { k.await_previous_kernel(); });
            });
      });
  if (p.in_chain) claim_half_of_sm(k, true);
  return k.finish();
}

}  // namespace

void lower_tiled(const Matmul& op, const Segment& segment, const Packed& packed, const TiledShape& shape, Plan& plan) {
  const Problem p{.layout = *segment.tiles,
                  .packed = packed.format,
                  .outputs = static_cast<int>(segment.outputs()),
                  .k_tiles = segment.tiles->k_tiles(segment.matrix.cols),
                  .tiles_a_warp = shape.tiles_a_warp,
                  .split = shape.splits > 1,
                  .grouped = packed.groups.has_value(),
                  .transient = segment.transient,
                  .starts_early = packed.groups ? packed.groups->reused : !segment.transient,
                  .in_chain = packed.in_chain,
                  .epilogue = {op, segment.gated},
                  .has_row_scales = segment.row_scales != nullptr && packed.format.kind == ir::MmaKind::f16};
  const int64_t token_blocks = packed.groups ? packed.groups->most_blocks : ceil_div(op.y.rows, shape.block_tokens);
  const int64_t output_blocks = token_blocks * p.row_blocks();
  Args args;
  args.pointer("w", segment.matrix.streams[0]).real("w_scale", segment.matrix.scale).pointer("bias", op.bias.data);
  args.pointer("x", packed.values).pointer("factors", packed.factors).tensor("y", op.y);
  args.integer("exponents", TileReader::kExponents).pointer("row_scales", segment.row_scales);
  args.integer("rows", op.y.rows).integer("token_blocks", token_blocks).integer("splits", shape.splits);
  if (packed.groups) {
    args.pointer("block_count", packed.groups->block_count).pointer("blocks", packed.groups->blocks);
    args.pointer("pairs", packed.groups->pairs);
  }
  if (p.split) {
    args.pointer("partials", plan.scratch(output_blocks * shape.splits * p.tiles_a_warp * p.sums() * kConsumers * 4));
    args.pointer("arrivals", plan.counters(output_blocks));
  }
  plan.launch(tiled_matmul, p, {plan.target().sm_count}, std::move(args));
}

}  // namespace bitmill::gpu
