// Two launches. The first turns x into mma B fragments, once for all blocks. In the second a warp keeps the fragments
// of one column of tiles in registers while it goes down the block's rows, so x takes no shared memory, whatever K is.
#include "gpu/kernels/matmul/batch.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/matmul/parts.h"
#include "gpu/kernels/tiles/reader.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kRingBytes = 64 << 10;      // longer rings delay the loads of x that queue behind them
constexpr int kRun = 8;                   // columns: 16 bytes of f16, or two steps of a span
constexpr int kStrip = kRun * kWarpSize;  // the columns of a row that share a scale
constexpr int kFragmentWords = 4 * kWarpSize;

struct FragmentsProblem {
  int cols = 0;
  int tile_cols = 0;
  TensorKind x;
  TensorKind norm;

  auto operator<=>(const FragmentsProblem&) const = default;
};

// A warp takes one strip of one row. Each strip leaves a factor and a sum of squares, as [strip][row].
Kernel make_fragments(const FragmentsProblem& p, const Target& target) {
  KernelBuilder k("make_fragments", target, {kBatchRows * kWarpSize, kChainBlocksPerSm});
  k.release_next_kernel();
  const U32 strip = k.block_index();
  const U32 column = strip * kStrip + k.lane() * kRun;
  const Vals<float> gains = p.norm ? TensorRef(k, "norm", p.norm, ir::Cache::constant).load_within(column, kRun, p.cols)
                                   : Vals<float>(kRun, 1.0F);
  k.await_previous_kernel();
  k.when(strip < ceil_div(p.cols, kStrip), [&] {
    const TensorRef x = TensorRef(k, "x", p.x).row(min(k.warp(), k.scalar<uint32_t>("rows") - 1));
    Vals<float> values = x.load_within(column, kRun, p.cols);
    const F32 squares = p.norm ? warp_sum(sum_of_squares(values)) : 0.0F;
    for (int i = 0; i < kRun; ++i) values[i] = values[i] * gains[i];
    const HalfRange range(warp_max(bitcast<uint32_t>(max_magnitude(values))));
    Vals<uint32_t> pairs;
    for (int i = 0; i < kRun; i += 2) {
      pairs.push_back(bitcast<uint32_t>(pack_f16(values[i] * range.scale, values[i + 1] * range.scale)));
    }
    const int span = p.tile_cols / 4;
    const U32 fragment = column / p.tile_cols * (span / kRun) + column % span / kRun;
    const U32 lane = k.warp() * 4 + column / span % 4;
    (k.global<uint32_t>("fragments") + (fragment * kFragmentWords + lane * 4)).store(pairs);
    k.when(k.lane() == 0, [&] {
      (k.global<float>("factors") + (strip * kBatchRows + k.warp())).store(range.factor);
      if (p.norm) (k.global<float>("squares") + (strip * kBatchRows + k.warp())).store(squares);
    });
  });
  claim_half_of_sm(k);
  return k.finish();
}

struct Problem {
  std::vector<Part> parts;
  int cols = 0;
  bool norm = false;
  Epilogue epilogue;

  auto operator<=>(const Problem&) const = default;
};

/// The warps form a grid over a block's tiles: `across` share out the columns, and `down` the rows.
struct Geometry {
  int cols, across = 1, down = kWarps;
  int partials_at, codebook_at, barriers_at, shared_bytes;

  Geometry(const Problem& p, const Part& part) : cols(part.layout.k_tiles(p.cols)) {
    constexpr int kMostPartials = 64;
    // Loading a column's fragments costs about a quarter of a tile.
    const auto cost = [&](int warps) {
      return ceil_div(cols, warps) * (4 * ceil_div(part.most_rows(), kWarps / warps) + 1);
    };
    for (int warps = 2; warps <= kWarps && warps * part.most_rows() <= kMostPartials; warps *= 2) {
      if (cost(warps) < cost(across)) across = warps;
    }
    down = kWarps / across;
    partials_at = kWarps * part.stages * part.layout.bytes();
    codebook_at = partials_at + part.most_rows() * across * kFragmentWords * 4;
    barriers_at = codebook_at + DecodeContext::staged_bytes(part.layout.format());
    shared_bytes = barriers_at + kWarps * part.stages * 8;
  }
};

class BatchProgram {
 public:
  BatchProgram(KernelBuilder& k, const Problem& p, const OwnPart& own, Bytes shared)
      : k_(k),
        p_(p),
        own_(own),
        layout_(own.part.layout),
        at_(p, own.part),
        shared_(shared),
        barriers_(Mbarrier(shared + at_.barriers_at)[k.warp() * own.part.stages]),
        first_row_(k.warp() / at_.across),
        first_col_(k.warp() % at_.across),
        fetch_row_(k.variable(first_row_)),
        fetch_col_(k.variable(first_col_)),
        context_(DecodeContext::with_staged_codebook(k, layout_.format(), shared + at_.codebook_at)) {}

  void run() {
    const int stages = own_.part.stages;
    k_.when(k_.lane() < stages, [&] { barriers_[k_.lane()].init(fetch_arrivals(k_.target())); });
    publish_barriers(k_);
    k_.sync_warp();
    k_.loop(stages, [&](U32 stage) { fetch_next(stage); });
    for_own_rows([&](U32 row) { partial(row, first_col_).store(Vals<float>(4)); });
    if (layout_.format().code.codebook != nullptr) k_.sync_block();
    k_.await_previous_kernel();

    const Vars<uint32_t> next = k_.variables<uint32_t>(layout_.span() / 2);
    const Vars<float> next_factors = k_.variables<float>(2);
    const auto load_column = [&](U32 col) {
      const Ptr<uint32_t> first =
          k_.global<uint32_t>("fragments") + (col * (layout_.span() / kRun * kFragmentWords) + k_.lane() * 4);
      for (int i = 0; i < std::ssize(next); i += 4) assign(slice(next, i, 4), (first + i * kWarpSize).load(4));
      assign(next_factors, of_own_tokens("factors", col / (kStrip / layout_.cols())));
    };
    load_column(min(first_col_, at_.cols - 1));
    const Vals<float> factors = output_factors();
    const RingCursor cursor(k_, stages);
    k_.loop(first_col_, at_.cols, at_.across, [&](U32 col) {
      const Vals<uint32_t> b = read(next);
      const Vals<float> b_factors = read(next_factors);
      k_.when(col + at_.across < at_.cols, [&] { load_column(col + at_.across); });
      for_own_rows([&](U32 row) { multiply(cursor, b, b_factors, row); });
    });
    k_.sync_block();
    k_.loop(k_.warp(), own_.row_count, kWarps, [&](U32 row) { finish(row, factors); });
  }

 private:
  void for_own_rows(const std::function<void(U32)>& body) { k_.loop(first_row_, own_.row_count, at_.down, body); }

  [[nodiscard]] Bytes stage_memory(U32 stage) const {
    return shared_ + (k_.warp() * own_.part.stages + stage) * layout_.bytes();
  }

  /// The lane's part of a C fragment.
  [[nodiscard]] Ptr<float> partial(U32 row, U32 warp_across) const {
    return (shared_ + at_.partials_at).as<float>() + (row * (at_.across * kFragmentWords) + k_.lane() * 4) +
           warp_across * kFragmentWords;
  }

  [[nodiscard]] Vals<float> of_own_tokens(const std::string& name, U32 strip) const {
    return (k_.global<float>(name) + (strip * kBatchRows + k_.lane() % 4 * 2)).load(2);
  }

  void fetch_next(U32 stage) {
    const U32 row = *fetch_row_;
    const U32 col = *fetch_col_;
    k_.when((row < own_.row_count) & (col < at_.cols), [&] {
      const Bytes tile = own_.tiles + mul_wide((own_.first_row + row) * at_.cols + col, layout_.bytes());
      fetch(k_, barriers_[stage], stage_memory(stage), tile, layout_.bytes());
    });
    const Bool wraps = row + at_.down >= own_.row_count;
    fetch_row_.set(select(wraps, first_row_, row + at_.down));
    fetch_col_.set(select(wraps, col + at_.across, col));
  }

  Vals<float> output_factors() {
    if (!p_.norm) return {own_.scale, own_.scale};
    const int strips = ceil_div(p_.cols, kStrip);
    Vals<float> factors(2);
    for (int first = 0; first < strips; first += 8) {
      const U32 strip = k_.lane() / 4 + first;
      const Vals<float> squares = of_own_tokens("squares", min(strip, strips - 1));
      for (int i = 0; i < 2; ++i) factors[i] = factors[i] + select(strip < strips, squares[i], F32(0.0F));
    }
    for (F32& factor : factors) {
      const F32 squares = warp_sum(factor, {8, 4});
      factor = own_.scale * rsqrt(fma(squares, 1 / static_cast<float>(p_.cols), k_.scalar<float>("eps")));
    }
    return factors;
  }

  void multiply(const RingCursor& cursor, const Vals<uint32_t>& b, const Vals<float>& b_factors, U32 row) {
    const Ptr<float> total = partial(row, first_col_);
    const RowScales scales =
        own_.part.has_row_scales ? RowScales(own_.row_scales, own_.first_row + row, k_.lane()) : RowScales();
    const U32 stage = cursor.stage();
    barriers_[stage].await(cursor.parity());
    TileReader reader(layout_, stage_memory(stage), k_.lane(), context_);
    std::array<Vals<float>, 2> c{Vals<float>(4), Vals<float>(4)};  // two chains, to hide the mma's latency
    for (int step = 0; step < layout_.span() / 4; ++step) {
      const Vals<uint32_t> a = reader.fragment(step, ir::MmaKind::f16, scales, k_.scalar<uint32_t>("exponents"));
      c[step % 2] = mma(a, slice(b, 2 * step, 2), c[step % 2]);
    }
    Vals<float> sums = total.load(4);
    k_.sync_warp();
    fetch_next(stage);
    cursor.advance();
    for (int i = 0; i < 4; ++i) sums[i] = fma(c[0][i] + c[1][i], b_factors[i % 2] * scales.inverse(i / 2), sums[i]);
    total.store(sums);
  }

  void finish(U32 row, const Vals<float>& factors) {
    const Epilogue& epilogue = p_.epilogue;
    Vals<float> sums(4);
    for (int warp = 0; warp < at_.across; ++warp) {
      const Vals<float> values = partial(row, warp).load(4);
      for (int i = 0; i < 4; ++i) sums[i] = fma(values[i], factors[i % 2], sums[i]);
    }
    for (int half = 0; half < epilogue.outputs_a_tile() / 8; ++half) {
      const U32 output = (own_.first_row + row) * epilogue.outputs_a_tile() + k_.lane() / 4 + 8 * half;
      const U32 column = min(output, own_.part.outputs - 1) + own_.part.first_output;
      const F32 bias = epilogue.load_bias(k_, column);
      for (int i = 0; i < 2; ++i) {
        const U32 token = k_.lane() % 4 * 2 + i;
        const F32 value = epilogue.apply(sums[2 * half + i], sums[2 + i], bias);
        k_.when((output < own_.part.outputs) & (token < k_.scalar<uint32_t>("rows")),
                [&] { epilogue.write(TensorRef(k_, "y", epilogue.y).row(token) + column, value); });
      }
    }
  }

  KernelBuilder& k_;
  const Problem& p_;
  OwnPart own_;
  TileLayout layout_;
  Geometry at_;
  Bytes shared_;
  Mbarrier barriers_;
  U32 first_row_;
  U32 first_col_;
  Var<uint32_t> fetch_row_;
  Var<uint32_t> fetch_col_;
  DecodeContext context_;
};

Kernel batch_matmul(const Problem& p, const Target& target) {
  KernelBuilder k("batch_matmul", target, {kWarps * kWarpSize, kChainBlocksPerSm});
  int bytes = 0;
  for (const Part& part : p.parts) bytes = std::max(bytes, Geometry(p, part).shared_bytes);
  const Bytes shared = k.shared<uint8_t>(bytes, 128);
  k.release_next_kernel();
  in_own_part(k, p.parts, [&](const OwnPart& own) { BatchProgram(k, p, own, shared).run(); });
  claim_half_of_sm(k, total_blocks(p.parts) == target.sm_count);
  return k.finish();
}

}  // namespace

void lower_batch(const Matmul& op, std::span<const Segment> segments, Plan& plan) {
  const Target& target = plan.target();
  const int cols = static_cast<int>(op.x.cols);
  const int64_t strips = ceil_div(cols, kStrip);
  Args args;
  args.tensor("x", op.x).tensor("y", op.y).tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  args.pointer("bias", op.bias.data).integer("rows", op.x.rows).integer("exponents", TileReader::kExponents);
  args.pointer("fragments", plan.scratch(strips * kStrip * kBatchRows * 2));
  for (const char* name : {"factors", "squares"}) args.pointer(name, plan.scratch(strips * kBatchRows * 4));
  plan.launch(make_fragments, {cols, segments[0].tiles->cols(), op.x, op.norm.weight},
              {round_up(strips, target.sm_count)}, args);

  Problem p{make_parts(segments, 1, target.sm_count, args), cols, bool(op.norm), {op, segments[0].gated}};
  for (Part& part : p.parts) {
    part.has_row_scales = segments[&part - p.parts.data()].row_scales != nullptr;
    part.stages = std::clamp(kRingBytes / (kWarps * part.layout.bytes()), 2, 8);
    while (part.stages > 1 && Geometry(p, part).shared_bytes > chain_shared_bytes(target)) --part.stages;
  }
  const int blocks = total_blocks(p.parts);
  plan.launch(batch_matmul, std::move(p), {blocks}, std::move(args));
}

}  // namespace bitmill::gpu
