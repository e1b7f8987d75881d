#include "gpu/kernels/matmul/pack.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostThreads = 512;
// The kernel that adds and packs fits beside any matmul of a chain with these threads and a third of the registers.
constexpr int kSummingThreads = 256;
constexpr int kMostSummedRuns = 4;  // of one thread, which keeps them in registers
constexpr int kMostSummedLoads = 20;
constexpr int64_t kMostIdsCounted = 1 << 21;  // by all blocks together, beyond which a sort is faster

struct SpreadProblem {
  RowSource source;
  PackFormat format;  // fragments, or none
  int threads = 0;
  bool in_chain = false;

  auto operator<=>(const SpreadProblem&) const = default;
  [[nodiscard]] int cols() const { return format ? format.padded_cols() : source.cols; }
  [[nodiscard]] int blocks_a_row() const { return ceil_div(cols(), threads * kRun); }
};

// Nothing here depends on a whole row, so a row is spread over several blocks, with one run for each thread.
Kernel spread(const SpreadProblem& p, const Target& target) {
  KernelBuilder k(p.source.terms > 0 ? "add_terms" : "make_fragments", target, {p.threads, kChainBlocksPerSm});
  k.release_next_kernel();
  const PackedRef packed(k, "packed", p.format);
  const U32 row = k.block_index() / p.blocks_a_row();
  const U32 column = (k.block_index() % p.blocks_a_row() * p.threads + k.thread_index()) * kRun;
  const Vals<float> gains = packed.gains(column, kRun);
  k.await_previous_kernel();

  k.when(row < k.scalar<uint32_t>("rows"), [&] {
    const Vals<float> values = p.source.load(k, row, column, p.source.cols == p.blocks_a_row() * p.threads * kRun);
    p.source.store(k, row, column, values);
    if (p.format) packed.store_runs(row, column, values, gains, column < p.cols());
  });
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

void launch_spread(const Rows& rows, const Packed& packed, bool in_chain, Plan& plan) {
  const int sm_count = plan.target().sm_count;
  SpreadProblem p{rows.source, packed.format, kMostThreads / 2};
  if (in_chain && rounded_rows(rows.count) * p.blocks_a_row() > sm_count) p.threads = kMostThreads;
  p.in_chain = in_chain && rounded_rows(rows.count) * p.blocks_a_row() <= sm_count;
  const int64_t blocks = rows.count * p.blocks_a_row();
  Args args = rows.args;
  packed.pass(args, "packed");
  plan.launch(spread, p, {p.in_chain ? sm_count : blocks}, std::move(args.integer("rows", rows.count)));
  plan.note_idle_blocks();
}

/// A "unit" is one run of each of `spans()` spans. All four make a step, which is one mma's 16 values of k.
struct PackProblem {
  RowSource source;
  PackFormat format;
  int copies = 0;    // of a row, one for each pair that uses it; 0 without experts
  SortProblem sort;  // if the kernel places the pairs itself
  TensorKind results;
  int result_cols = 0;
  bool in_chain = false;

  auto operator<=>(const PackProblem&) const = default;
  /// Whether threads take the row as they do a sum, which is also the order for a row that could have been one.
  [[nodiscard]] bool goes_as_sum() const {
    return source.terms > 0 || (format.fixed_order && format.cols <= kMostSummedRuns * kSummingThreads * kRun);
  }
  /// Sums take many loads, which more threads have in flight at once. Otherwise whole steps make wide stores.
  [[nodiscard]] int spans() const { return goes_as_sum() ? 1 : 4; }
  [[nodiscard]] int units() const {
    return round_up(format.padded_cols() / (kRun * spans()), spans() == 1 ? kWarpSize : 1);
  }
  /// Whether the threads' runs are exactly those of the padded row.
  [[nodiscard]] bool exact() const { return format.padded_cols() % (units_a_pass() * spans() * kRun) == 0; }
  [[nodiscard]] int units_a_thread() const {
    if (goes_as_sum()) return ceil_div(units(), kSummingThreads);
    return units() > kMostThreads && !format.norm ? 2 : 1;
  }
  [[nodiscard]] int threads() const {
    const int fewest = sort.experts > 0 ? kMostThreads / 2 : kWarpSize;
    return std::clamp(round_up(ceil_div(units(), units_a_thread()), kWarpSize), fewest, kMostThreads);
  }
  [[nodiscard]] int units_a_pass() const { return units_a_thread() * threads(); }

  /// Of the runs that the thread takes in the pass in which its first unit is `first`.
  [[nodiscard]] Vals<uint32_t> columns(U32 first) const {
    const int steps_a_tile = format.tile_cols / 16;
    Vals<uint32_t> all;
    for (int i = 0; i < units_a_thread(); ++i) {
      const U32 unit = first + i * threads();
      // A quarter of a warp reads one whole line of memory.
      const U32 step = spans() == 1 ? unit / kWarpSize * 8 + unit % 8 : unit;
      const U32 first_span = spans() == 1 ? unit / 8 % 4 : 0;
      const int span_cols = format.tile_cols / 4;
      const U32 column = step / steps_a_tile * format.tile_cols + step % steps_a_tile * kRun + first_span * span_cols;
      for (int span = 0; span < spans(); ++span) all.push_back(column + span * span_cols);
    }
    return all;
  }
};

using Runs = std::vector<Vals<float>>;

/// What brings a row into the range of its type, and the inverse of that.
struct RowRange {
  F32 scale;
  F32 factor;
};

/// E4M3 is so coarse that it pays to make the largest value exact, as one outlier may outweigh the rest of the row.
RowRange row_range(ir::MmaKind kind, F32 largest) {
  if (kind != ir::MmaKind::e4m3) {
    const HalfRange range(bitcast<uint32_t>(largest));
    return {range.scale, range.factor};
  }
  constexpr float kLargestE4m3 = 448;
  const F32 factor = max(largest, 0x1p-100F) * (1 / kLargestE4m3);
  return {reciprocal(factor), factor};
}

/// From `values[first]` on.
U32 packed_word(ir::MmaKind kind, const Vals<float>& values, int first, F32 scale) {
  const auto at = [&](int i) { return values[first + i] * scale; };
  if (kind == ir::MmaKind::e4m3) return permute(pack_e4m3(at(0), at(1)), pack_e4m3(at(2), at(3)), 0x5410);
  return kind == ir::MmaKind::bf16 ? pack_bf16(at(0), at(1)) : bitcast<uint32_t>(pack_f16(at(0), at(1)));
}

void store_runs(KernelBuilder& k, const PackProblem& p, U32 place, U32 halvings, U32 first, const Runs& runs,
                F32 scale) {
  const Vals<uint32_t> columns = p.columns(first);
  for (int run = 0; run < std::ssize(runs); run += p.spans()) {
    k.when(p.exact() ? Bool(true) : columns[run] < p.format.padded_cols(), [&] {
      for (int i = 0; i < kRun; i += 4 / operand_bytes(p.format.kind)) {
        Vals<uint32_t> words;
        for (const Vals<float>& values : slice(runs, run, p.spans())) {
          words.push_back(packed_word(p.format.kind, values, i, scale));
        }
        PackedRef(k, "packed", p.format).pair(place, columns[run] + i, halvings).store(words);
      }
    });
  }
}

// One block a row. A row that takes one pass stays in registers; a longer one is read twice.
Kernel pack(const PackProblem& p, const Target& target) {
  KernelBuilder k(p.source.terms > 0 ? "add_and_pack" : "pack", target,
                  {p.threads(), p.source.terms > 0 ? 3 : kChainBlocksPerSm});
  k.release_next_kernel();
  const PackedRef packed(k, "packed", p.format);
  const bool one_pass = p.units() <= p.units_a_pass();
  const bool inside = p.format.cols == p.format.padded_cols() && p.exact();
  const auto load_gains = [&](U32 first) {
    Runs gains;
    for (const U32& column : p.columns(first)) gains.push_back(packed.gains(column, kRun));
    return gains;
  };
  const Runs early_gains = one_pass ? load_gains(k.thread_index()) : Runs();
  const std::optional<PairPlacer> placer = p.sort.experts > 0 ? std::optional(PairPlacer(k, p.sort)) : std::nullopt;
  const Ptr<uint32_t> places = k.shared<uint32_t>(std::max(p.copies, 1));
  k.await_previous_kernel();

  const U32 row = k.block_index();
  k.when(row < k.scalar<uint32_t>("rows"), [&] {
    const Var<float> squares = k.variable<float>();
    const Var<float> largest = k.variable<float>();
    const auto load = [&](U32 first) {
      Runs runs;
      for (const U32& column : p.columns(first)) runs.push_back(p.source.load(k, row, column, inside));
      return runs;
    };
    const auto weigh = [&](U32 first, Runs runs) {
      const Runs gains = one_pass ? early_gains : load_gains(first);
      for (size_t r = 0; r < runs.size(); ++r) {
        p.source.store(k, row, p.columns(first)[r], runs[r]);
        squares.add(sum_of_squares(runs[r]));
        for (int i = 0; i < kRun; ++i) runs[r][i] = runs[r][i] * gains[r][i];
        largest.set(max(*largest, max_magnitude(runs[r])));
      }
      return runs;
    };

    // Read the row, and meanwhile learn where its copies go.
    Runs kept = one_pass ? load(k.thread_index()) : Runs();
    if (placer) {
      placer->place(row * p.copies, p.copies, places);
    } else if (p.copies > 0) {
      k.loop(k.thread_index(), p.copies, p.threads(),
             [&](U32 i) { (places + i).store((k.global<uint32_t>("places") + (row * p.copies + i)).load()); });
    }
    if (one_pass) kept = weigh(k.thread_index(), kept);
    if (!one_pass) k.loop(k.thread_index(), p.units(), p.units_a_pass(), [&](U32 first) { weigh(first, load(first)); });

    // Find its scale.
    if (p.copies > 0) k.sync_block();
    const RowRange range = row_range(p.format.kind, block_max(k, *largest));
    const F32 factor = p.format.norm ? range.factor * packed.norm_factor(block_sum(k, *squares)) : range.factor;

    // Store it.
    k.loop(std::max(p.copies, 1), [&](U32 copy) {
      const U32 listed = p.copies > 0 ? (places + copy).load() : U32(0);
      const U32 place = p.copies > 0 ? listed % (1U << kHalvingsBit) : row;
      const auto store = [&] {
        k.loop(k.thread_index(), p.units(), p.units_a_pass(), [&](U32 first) {
          store_runs(k, p, place, listed >> kHalvingsBit, first, one_pass ? kept : weigh(first, load(first)),
                     range.scale);
        });
        k.when(k.thread_index() == 0, [&] { packed.row_factor(place).store(factor); });
      };
      k.when(listed != kNoPlace, store, [&] {
        const TensorRef results = TensorRef(k, "results", p.results).row(row * p.copies + copy);
        k.loop(k.thread_index(), p.result_cols, p.threads(), [&](U32 column) { (results + column).store(0.0F); });
      });
    });
  });
  if (p.in_chain) claim_half_of_sm(k);
  return k.finish();
}

void launch_pack(PackProblem p, const Rows& rows, const Packed& packed, Plan& plan) {
  const int sm_count = plan.target().sm_count;
  p.in_chain = rounded_rows(rows.count) <= sm_count;  // or else the blocks would crowd onto the first SM that has room
  Args args = rows.args;
  packed.pass(args, "packed");
  if (packed.groups) packed.groups->pass(args);
  plan.launch(pack, p, {p.in_chain && packed.groups ? sm_count : rows.count},
              std::move(args.integer("rows", rows.count)));
}

}  // namespace

void lower_pack(const Rows& rows, const Packed& packed, Plan& plan) {
  if (packed.format.form == PackedForm::fragments) return launch_spread(rows, packed, true, plan);
  launch_pack({rows.source, packed.format}, rows, packed, plan);
}

void lower_pack_pairs(const Tensor& x, const Packed& packed, bool sorted, const Tensor& results, Plan& plan) {
  const ExpertGroups& groups = *packed.groups;
  const int64_t pairs = groups.ids.rows * groups.ids.cols;
  Rows rows(x);
  rows.args.tensor("results", results);
  PackProblem p{.source = rows.source,
                .format = packed.format,
                .copies = static_cast<int>(pairs / x.rows),
                .results = results,
                .result_cols = results ? static_cast<int>(results.cols) : 0};
  if (!sorted) {
    if (pairs <= PairPlacer::kMostPairs && p.copies <= kWarpSize && x.rows * pairs <= kMostIdsCounted) {
      p.sort = groups.sort;
    } else {
      lower_sort(groups, plan);
    }
  }
  launch_pack(p, rows, packed, plan);
}

void lower_sum(const Rows& rows, const PackFormat& wanted, bool in_chain, Plan& plan) {
  const RowSource& source = rows.source;
  const int runs = ceil_div(source.cols, kSummingThreads * kRun);
  const int loads = runs * (source.terms * (source.epilogue.gated ? 2 : 1) + 1);
  const bool one_block_will_do = runs <= kMostSummedRuns && loads <= kMostSummedLoads;
  if (wanted.form == PackedForm::fragments || (wanted && one_block_will_do)) {
    return lower_pack(rows, pack_for_next_op(wanted, plan), plan);
  }
  launch_spread(rows, {}, in_chain, plan);
}

}  // namespace bitmill::gpu
