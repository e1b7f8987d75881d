// Weights times a few rows of x. A group of lanes, usually a whole simdgroup, walks along a few weight rows with its
// units side by side. A lane loads its activations once, and keeps them in registers for all of those rows.
#include "gpu/kernels/apple/matmul.h"

namespace bitmill::gpu::apple {
namespace {

constexpr int kThreads = 128;
constexpr int kWeightRows = 4;
constexpr int kMostXRows = 4;

struct MatvecProblem {
  Product product;
  int lanes = kWarpSize;  // of a lane group
  int outputs = 1;        // of a lane group
  int x_rows = 1;

  auto operator<=>(const MatvecProblem&) const = default;
};

/// Adds this lane's share of each product to `sums`, which is [row of x][weight row].
void multiply(KernelBuilder& k, const MatvecProblem& p, const std::vector<RowStreams>& rows,
              const std::vector<TensorRef>& x, const DecodeContext& context, const Vars<float>& sums) {
  const FileLayout& layout = p.product.layout;
  const U32 lane = k.thread_index() % p.lanes;
  const U32 part = lane % layout.units_per_block();
  const U32 first_column = layout.first_column(part);
  k.loop(lane / layout.units_per_block(), layout.cols / layout.block, p.lanes / layout.units_per_block(),
         [&](U32 block) {
           std::vector<Decoder> units;
           for (const RowStreams& row : rows) units.push_back(load_unit(layout, row, block, part, context));
           Vals<float> totals = read(sums);
           auto total = totals.begin();
           for (const TensorRef& row : x) {
             const Vals<float> values = load_unit_columns(layout, row + (block * layout.block + first_column));
             for (Decoder& unit : units) {
               *total = unit.add_dot(*total, layout.unit_columns(), values);
               ++total;
             }
           }
           assign(sums, totals);
         });
}

Kernel matvec(const MatvecProblem& p, const Target& target) {
  const Product& product = p.product;
  KernelBuilder k("apple_matvec", target, {kThreads});
  k.await_previous_kernel();
  const DecodeContext context = DecodeContext::with_pair_table(k, *product.layout.format);
  const U32 rows = k.scalar<uint32_t>("rows");
  const U32 outputs = k.scalar<uint32_t>("outputs");
  // Neighbouring blocks have the same weights, which the cache then serves. A lane group that would cross the last
  // output moves back, so that its rows are always a fixed distance apart.
  const U32 groups = ceil_div(rows, p.x_rows);
  const U32 tile = k.block_index() / groups;
  const U32 first_row = (k.block_index() - tile * groups) * p.x_rows;
  const U32 own_output = (tile * (kThreads / p.lanes) + k.thread_index() / p.lanes) * p.outputs;
  const U32 first_output = min(own_output, outputs - p.outputs);

  U32 expert = 0;
  Bool known = true;
  if (product.slots > 0) {
    const U64 token = mul_wide(first_row / product.slots, k.scalar<uint32_t>("ids_stride"));
    expert = (k.global<uint32_t>("ids") + token + first_row % product.slots).load();
    known = expert < k.scalar<uint32_t>("experts");
    k.when((!known) & (tile == 0) & (k.thread_index() == 0), [&] { report_fault(k); });
  }
  const int weight_rows = p.outputs * product.matrices();
  const Vars<float> sums = k.variables<float>(p.x_rows * weight_rows);
  k.when(known & (own_output < outputs), [&] {
    const U64 first = convert<uint64_t>(first_output) + (product.slots > 0 ? mul_wide(expert, outputs) : U64(0));
    std::vector<RowStreams> weights;
    for (int r = 0; r < weight_rows; ++r) {
      RowStreams row = row_streams(k, r < p.outputs ? "w" : "up", product.layout, first, ir::Cache::once);
      for (int s = 0; s < kMaxStreams; ++s)
        row[s] = row[s] + r % p.outputs * product.layout.format->row_bytes(s, product.layout.cols);
      weights.push_back(row);
    }
    std::vector<TensorRef> x;
    for (int m = 0; m < p.x_rows; ++m)
      x.push_back(TensorRef(k, "x", product.x).row(product.x_row(min(first_row + m, rows - 1))));
    multiply(k, p, weights, x, context, sums);
  });

  // Each of a lane group's first lanes finishes one output.
  const U32 lane = k.thread_index() % p.lanes;
  const auto own_sum = [&](int first) {
    F32 own = 0.0F;
    for (int i = 0; i < p.outputs; ++i) own = select(lane == i, warp_sum(*sums[first + i], {p.lanes}), own);
    return own;
  };
  const U32 output = first_output + lane;
  for (int m = 0; m < p.x_rows; ++m) {
    const F32 sum = own_sum(m * weight_rows);
    const F32 up = product.epilogue.gated ? own_sum(m * weight_rows + p.outputs) : 0.0F;
    k.when((lane < p.outputs) & (output >= own_output) & (first_row + m < rows),
           [&] { product.finish(k, first_row + m, output, sum, up, expert, known); });
  }
  return k.finish();
}

/// The widest lane group that leaves few lanes idle in a row's last turn.
int choose_lanes(const FileLayout& layout) {
  int lanes = kWarpSize;
  while (lanes > std::max(kWeightRows, layout.units_per_block()) &&
         7 * round_up(layout.units(), lanes) > 8 * layout.units())
    lanes /= 2;
  return lanes;
}

}  // namespace

void launch_matvec(const Product& product, int64_t rows, int64_t outputs, Args args, Plan& plan) {
  // Several rows of long units would not fit in the registers.
  const int most_x_rows = product.slots > 0 ? 1 : product.layout.unit_weights() > 32 ? kMostXRows / 2 : kMostXRows;
  const MatvecProblem p{product, choose_lanes(product.layout),
                        static_cast<int>(std::min<int64_t>(kWeightRows / product.matrices(), outputs)),
                        static_cast<int>(ceil_div(rows, ceil_div(rows, most_x_rows)))};
  plan.launch(matvec, p, {ceil_div(outputs, kThreads / p.lanes * p.outputs) * ceil_div(rows, p.x_rows)},
              std::move(args));
}

}  // namespace bitmill::gpu::apple
