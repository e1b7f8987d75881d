// A warp keeps the fragments of x for one column of tiles in registers while it goes down the block's rows, so x takes
// no shared memory, whatever K is. The epilogue packs y for the next matmul, so a layer is five launches, as for one
// row.
#include "gpu/kernels/matmul/batch.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/fragment_dot.h"
#include "gpu/kernels/matmul/parts.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = kBatchRows;    // so that each can add up the squares of one row
constexpr int kRingBytes = 64 << 10;  // longer rings delay the loads of x that queue behind them
constexpr int kEarlyFloats = 8;       // that a lane reads for its first row of tiles before it multiplies

struct Problem {
  std::vector<Part> parts;
  PackFormat x;
  Epilogue epilogue;
  PackFormat next;
  bool exclusive = false;

  auto operator<=>(const Problem&) const = default;
};

/// The warps form a grid over a block's tiles: `across` share out the columns, and `down` the rows.
struct Geometry {
  int cols, across = 1, down = kWarps;
  int partials_at, early_at, codebook_at, factors_at, barriers_at, shared_bytes;

  Geometry(const Problem& p, const Part& part) : cols(part.layout.k_tiles(p.x.cols)) {
    constexpr int kMostPartials = 72;
    // Loading a column's fragments costs about a quarter of a tile.
    const auto cost = [&](int warps) {
      return ceil_div(cols, warps) * (4 * ceil_div(part.most_rows(), kWarps / warps) + 1);
    };
    for (int warps = 2; warps <= kWarps && warps * part.most_rows() <= kMostPartials; warps *= 2) {
      if (cost(warps) < cost(across)) across = warps;
    }
    down = kWarps / across;
    partials_at = kWarps * part.stages * part.layout.bytes();
    early_at = partials_at + part.most_rows() * across * kTileRows * kBatchRows * 4;
    codebook_at = early_at + (p.next ? std::min(part.most_rows(), kWarps) * kWarpSize * kEarlyFloats * 4 : 0);
    factors_at = codebook_at + DecodeContext::staged_bytes(part.layout.format());
    barriers_at = factors_at + kBatchRows * 4;
    shared_bytes = barriers_at + kWarps * part.stages * 8;
  }
};

/// A warp's own ring, through which its tiles come in the order in which it multiplies by them.
class TileStream {
 public:
  TileStream(KernelBuilder& k, const OwnPart& own, const Geometry& at, Bytes shared)
      : k_(k),
        own_(own),
        at_(at),
        ring_(shared + k.warp() * (own.part.stages * own.part.layout.bytes())),
        landed_(Mbarrier(shared + at.barriers_at)[k.warp() * own.part.stages]),
        cursor_(k, own.part.stages),
        row_(k.variable(k.warp() / at.across)),
        col_(k.variable(k.warp() % at.across)) {
    k.when(k.lane() < own.part.stages, [&] { landed_[k.lane()].init(fetch_arrivals(k.target())); });
    publish_barriers(k);
    k.sync_warp();
  }

  /// Each stage is filled once before the first `await`, in order.
  void fill(int first, int end) const {
    k_.loop(first, end, 1, [&](U32 stage) { fetch_next(stage); });
  }

  [[nodiscard]] Bytes await() const {
    landed_[cursor_.stage()].await(cursor_.parity());
    return memory(cursor_.stage());
  }

  void release() const {
    k_.sync_warp();
    fetch_next(cursor_.stage());
    cursor_.advance();
  }

 private:
  [[nodiscard]] Bytes memory(U32 stage) const { return ring_ + stage * own_.part.layout.bytes(); }

  void fetch_next(U32 stage) const {
    const int bytes = own_.part.layout.bytes();
    const U32 row = *row_;
    const U32 col = *col_;
    k_.when((row < own_.row_count) & (col < at_.cols), [&] {
      fetch(k_, landed_[stage], memory(stage), own_.tiles + mul_wide((own_.first_row + row) * at_.cols + col, bytes),
            bytes);
    });
    const Bool wraps = row + at_.down >= own_.row_count;
    row_.set(select(wraps, k_.warp() / at_.across, row + at_.down));
    col_.set(select(wraps, col + at_.across, col));
  }

  KernelBuilder& k_;
  const OwnPart& own_;
  const Geometry& at_;
  Bytes ring_;
  Mbarrier landed_;
  RingCursor cursor_;
  Var<uint32_t> row_;  // of the next tile to fetch
  Var<uint32_t> col_;
};

/// Of row `k.warp()`.
F32 sum_of_row_squares(KernelBuilder& k, const PackFormat& format) {
  const Ptr<float> first = PackedRef(k, "x", format).squares(min(k.warp(), k.scalar<uint32_t>("rows") - 1));
  const int count = format.padded_cols() / kSquaresCols;
  F32 total = 0.0F;
  for (int i = 0; i < count; i += 4 * kWarpSize) {
    const U32 at = k.lane() * 4 + i;
    total = total + select(at < count, sum((first + min(at, count - 4)).load(4)), F32(0.0F));
  }
  return warp_sum(total);
}

/// The lane's cells of y in one row of tiles.
class Outputs {
 public:
  Outputs(KernelBuilder& k, const Problem& p, const OwnPart& own, U32 row_tile)
      : k_(k),
        p_(p),
        own_(own),
        lane_(k.lane()),
        next_(k, "next", p.next),
        first_((own.first_row + row_tile) * p.epilogue.outputs_a_tile() + lane_.row()) {}

  /// What packing needs from memory: y as it was, as a fragment, and the gains of the two rows.
  [[nodiscard]] Vals<float> load_for_packing() const {
    Vals<float> values(kEarlyFloats);
    for (const Cell cell : cells()) {
      if (p_.epilogue.accumulate) values[cell.row / 4 + cell.column] = y(cell).load();
      if (cell.column == 0) values[4 + cell.row / 8] = next_.gains(column(cell), 1)[0];
    }
    return values;
  }

  void write(const FragmentC<>& sums) const {
    for (const Cell cell : cells()) {
      const F32 value = finished(sums, cell);
      k_.when(has_token(cell.column) & (first_ + cell.row < own_.part.outputs),
              [&] { p_.epilogue.write(y(cell), value); });
    }
  }

  /// All the shuffles come before the first branch, so that their latencies overlap.
  void write_and_pack(const FragmentC<>& sums, const Vals<float>& loaded) const {
    const FragmentC<> old(slice(loaded, 0, 4));
    FragmentC<> values = old;
    FragmentC<> scaled = old;
    FragmentC<> factors = old;
    Vals<float> squares(2);
    for (const Cell cell : cells()) {
      values[cell] = finished(sums, cell) + old[cell];
      squares[cell.column] = fma(values[cell], values[cell], squares[cell.column]);
      const F32 weighed = values[cell] * loaded[4 + cell.row / 8];
      const HalfRange range(warp_max(bitcast<uint32_t>(abs(weighed)), kLanesOfColumn));
      scaled[cell] = weighed * range.scale;
      factors[cell] = range.factor;
    }
    for (F32& total : squares) total = warp_sum(total, kLanesOfColumn);

    for (int i = 0; i < 2; ++i) {
      const U32 token = lane_.column() + i;
      k_.when(has_token(i), [&] {
        // Lanes with the same result for one address may as well all store it.
        if (p_.next.norm) next_.squares(token, first_).store(squares[i]);
        for (int row = 0; row < p_.epilogue.outputs_a_tile(); row += 8) {
          const Cell cell{row, i};
          y(cell).store(values[cell]);
          const U32 half = bitcast<uint32_t>(pack_f16(scaled[cell], scaled[cell]));
          (next_.pair(token, first_ + row).as<uint16_t>() + first_ % 2).store(half);
          next_.store_factor(token, first_ + row, factors[cell]);
        }
      });
    }
  }

 private:
  [[nodiscard]] std::vector<Cell> cells() const {
    return slice(FragmentC<>::zeros(kBatchRows).cells(), 0, p_.epilogue.outputs_a_tile() / 4);
  }
  [[nodiscard]] Bool has_token(int i) const { return lane_.column() + i < k_.scalar<uint32_t>("rows"); }
  /// Cells past the end stand for the last one.
  [[nodiscard]] U32 column(Cell cell) const {
    return min(first_ + cell.row, own_.part.outputs - 1) + own_.part.first_output;
  }
  [[nodiscard]] TensorRef y(Cell cell) const {
    const U32 token = min(lane_.column() + cell.column, k_.scalar<uint32_t>("rows") - 1);
    return TensorRef(k_, "y", p_.epilogue.y).row(token) + column(cell);
  }
  [[nodiscard]] F32 finished(const FragmentC<>& sums, Cell cell) const {
    return p_.epilogue.apply(sums[cell], sums[{8, cell.column}], p_.epilogue.load_bias(k_, column(cell)));
  }

  KernelBuilder& k_;
  const Problem& p_;
  const OwnPart& own_;
  FragmentLane lane_;
  PackedRef next_;
  U32 first_;  // the lane's upper output
};

void multiply_part(KernelBuilder& k, const Problem& p, const OwnPart& own, Bytes shared) {
  const Geometry at(p, own.part);
  const U32 first_col = k.warp() % at.across;
  const auto for_own_rows = [&](const std::function<void(U32)>& body) {
    k.loop(k.warp() / at.across, own.row_count, at.down, body);
  };
  // A C fragment for each row of tiles and each warp across it.
  constexpr int kSums = kTileRows * kBatchRows;
  const Ptr<float> partials = (shared + at.partials_at).as<float>() + k.lane() * 4;
  const Ptr<float> own_partials = partials + first_col * kSums;
  const auto own_partial = [&](U32 row) { return own_partials + row * (at.across * kSums); };
  const Ptr<float> row_factors = (shared + at.factors_at).as<float>();

  // Start on the weights while the previous kernel runs.
  const TileStream tiles(k, own, at, shared);
  const int early_stages = std::min(most_early_stages(own.part.layout), own.part.stages);
  tiles.fill(0, early_stages);
  for_own_rows([&](U32 row) { own_partial(row).store(Vals<float>(4)); });
  const Format& format = own.part.layout.format();
  const DecodeContext context = DecodeContext::with_staged_codebook(k, format, shared + at.codebook_at);
  if (format.code.codebook != nullptr) k.sync_block();
  k.await_previous_kernel();

  // Ask at once for all else that has to come from memory.
  const LoadedColumn column(k, p.x);
  column.load(min(first_col, at.cols - 1));
  const Ptr<float> early = (shared + at.early_at).as<float>() + k.thread_index() * kEarlyFloats;
  const F32 norm = p.x.norm ? PackedRef(k, "x", p.x).norm_factor(sum_of_row_squares(k, p.x)) : 1.0F;
  k.when(k.lane() == 0, [&] { (row_factors + k.warp()).store(norm * own.scale); });
  if (p.next) k.when(k.warp() < own.row_count, [&] { early.store(Outputs(k, p, own, k.warp()).load_for_packing()); });
  tiles.fill(early_stages, own.part.stages);

  // Multiply, a column of tiles at a time.
  k.loop(first_col, at.cols, at.across, [&](U32 col) {
    const FragmentDot x(column, own.part.layout);
    k.when(col + at.across < at.cols, [&] { column.load(col + at.across); });
    for_own_rows([&](U32 row) {
      const RowScales scales =
          own.part.has_row_scales ? RowScales(own.row_scales, own.first_row + row, k.lane()) : RowScales();
      TileReader reader(own.part.layout, tiles.await(), k.lane(), context);
      const FragmentC<> sums(own_partial(row).load(4));
      const FragmentC<> product = x.multiply(reader, scales);
      tiles.release();
      const auto add = [&](Cell cell, F32 total) { return fma(product[cell], x.factor(cell), total); };
      own_partial(row).store(sums.map(add).registers());
    });
  });
  k.sync_block();

  // Add up the warps' sums, a row of tiles for each warp.
  const Vals<float> factors = (row_factors + FragmentLane(k.lane()).column()).load(2);
  k.loop(k.warp(), own.row_count, kWarps, [&](U32 row) {
    FragmentC<> sums = FragmentC<>::zeros(kBatchRows);
    for (int warp = 0; warp < at.across; ++warp) {
      const FragmentC<> part((partials + row * (at.across * kSums) + warp * kSums).load(4));
      sums = sums.map([&](Cell cell, F32 total) { return fma(part[cell], factors[cell.column], total); });
    }
    const Outputs outputs(k, p, own, row);
    if (!p.next) return outputs.write(sums);
    const Vars<float> loaded = k.variables<float>(kEarlyFloats);
    k.when(
        own.part.most_rows() <= kWarps ? Bool(true) : row < kWarps, [&] { assign(loaded, early.load(kEarlyFloats)); },
        [&] { assign(loaded, outputs.load_for_packing()); });
    outputs.write_and_pack(sums, read(loaded));
  });
}

Kernel batch_matmul(const Problem& p, const Target& target) {
  KernelBuilder k("batch_matmul", target, {kWarps * kWarpSize, kChainBlocksPerSm});
  int bytes = 0;
  for (const Part& part : p.parts) bytes = std::max(bytes, Geometry(p, part).shared_bytes);
  const Bytes shared = k.shared<uint8_t>(bytes, 128);
  k.release_next_kernel();
  in_own_part(k, p.parts, [&](const OwnPart& own) { multiply_part(k, p, own, shared); });
  claim_half_of_sm(k, p.exclusive);
  return k.finish();
}

}  // namespace

void lower_batch(const Matmul& op, std::span<const Segment> segments, const Packed& packed, const PackFormat& wanted,
                 Plan& plan) {
  const Target& target = plan.target();
  const bool gated = segments[0].gated;
  Args args;
  Problem p{make_parts(segments, 1, target.sm_count, args), packed.format, {op, gated}};
  // A warp packs one row of tiles, which must hold all the columns whose squares a norm sums.
  if (wanted.form == PackedForm::fragments && segments.size() == 1 && !(gated && wanted.norm)) p.next = wanted;
  for (Part& part : p.parts) {
    part.has_row_scales =
        segments[&part - p.parts.data()].row_scales != nullptr && FragmentDot::takes_row_scales(part.layout);
    part.stages = std::clamp(kRingBytes / (kWarps * part.layout.bytes()), 2, 8);
    while (part.stages > 1 && Geometry(p, part).shared_bytes > chain_shared_bytes(target)) --part.stages;
  }
  const int blocks = total_blocks(p.parts);
  p.exclusive = plan.follows_idle_blocks() && blocks == target.sm_count;
  packed.pass(args, "x");
  pack_for_next_op(p.next, plan).pass(args, "next");
  Epilogue::pass(op, args);
  args.tensor("y", op.y);
  args.integer("rows", op.x.rows).integer("exponents", TileReader::kExponents);
  plan.launch(batch_matmul, std::move(p), {blocks}, std::move(args));
}

}  // namespace bitmill::gpu
