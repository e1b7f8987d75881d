// Sparse attention: the indexer that chooses blocks of keys, and the attention over chosen ones.
#include <numeric>

#include "base/sizes.h"
#include "selftest/cases/attention_case.h"

namespace bitmill::selftest {
namespace {

using enum DType;

struct IndexSpec {
  std::vector<int64_t> steps;  // rows of each of two sequences. A negative number takes back so many
  int64_t heads = 4;
  int64_t dim = 32;
  int64_t block_size = 4;
  int64_t budget = 3;
  int64_t pairs = 8;
  bool adjacent = false;
  float key_size = 1;
};

void run_index(Rig& rig, const IndexSpec& s) {
  int64_t most = 0;
  for (const int64_t rows : s.steps) most += std::max<int64_t>(rows, 0);
  const int64_t pages = ceil_div(most, kPageTokens);
  ChooseBlocks op{.cache = rig.cache(2 * pages, {1, s.dim, KvType::f16, s.dim}),
                  .q_norm = rig.rms_scale(s.dim),
                  .k_norm = rig.rms_scale(s.dim),
                  .rotation = rig.rotation(s.pairs, s.adjacent, 1.1F)};
  op.batch.page_table = rig.ints(2, rig.random().permutation(2 * pages));
  int64_t length = 0;
  for (const int64_t rows : s.steps) {
    length += rows;
    if (rows < 0) continue;
    std::vector<int32_t> positions(2 * rows);
    for (int64_t i = 0; i < 2 * rows; ++i) positions[i] = static_cast<int32_t>(length - rows + i % rows);
    op.batch.positions = rig.ints(1, positions);
    op.batch.starts = rig.ints(1, std::array{0, static_cast<int32_t>(rows), static_cast<int32_t>(2 * rows)});
    op.q = rig.normal(f32, 2 * rows, s.heads * s.dim);
    op.k = rig.normal(f32, 2 * rows, s.dim, s.key_size);
    op.blocks = {rig.output(i32, 2 * rows, s.budget), s.block_size};
    rig.run(op);
    rig.expect("chosen", op.blocks.chosen, kExact);
  }
}

Case index_case(const IndexSpec& s) {
  const int64_t length = std::reduce(s.steps.begin(), s.steps.end());
  const int64_t choosing = std::max<int64_t>(1, length - s.budget * s.block_size);
  return {fmt::format("choose_blocks/m{}/h{}/d{}/sparse{}/budget{}/", length, s.heads, s.dim, s.block_size, s.budget),
          cost_of(2 * length * s.heads * s.dim * (kWorkPerValue + choosing / s.block_size)),
          [s](Rig& rig) { run_index(rig, s); }};
}

void run_with_bad_block(Rig& rig) {
  constexpr int64_t kRows = 9;
  constexpr int64_t kDim = 64;
  std::vector<int32_t> positions(kRows);
  std::iota(positions.begin(), positions.end(), 0);
  const Tensor x = rig.normal(f32, kRows, kDim);
  Attention op{x, x, x, rig.output(f32, kRows, kDim), rig.cache(1, {1, kDim})};
  op.batch = {rig.ints(1, positions), rig.ints(1, std::array<int32_t, 2>{0, kRows}), rig.ints(1, std::array{0})};
  op.variant.blocks = {rig.ints(kRows, std::vector(kRows, 2)), 4};  // the last rows have only two whole blocks
  rig.run_faulting(op);
  rig.expect("the rows before", op.y.row_range(0, kRows - 2), attention_tolerance(KvType::f16));
}

}  // namespace

void add_sparse_cases(std::vector<Case>& cases) {
  for (const IndexSpec& spec : std::vector<IndexSpec>{
           {.steps = {1, 1, 13, 6, -3, 1, 1, 1, 1, 20}},
           {.steps = {30, -1, 4}, .heads = 1, .block_size = 1, .budget = 20, .pairs = 16},  // half the scores tie at 0
           {.steps = {70, 30},
            .heads = 9,
            .dim = 96,
            .block_size = 32,
            .budget = 1,
            .adjacent = true,
            .key_size = 1e7F},
           {.steps = {2047, 1, 14, 1}, .dim = 128, .budget = 512, .pairs = 32},        // Qwen3.8-Flash-Next
           {.steps = {2050, 6}, .heads = 16, .dim = 256, .budget = 512, .pairs = 32},  // Qwen4
       }) {
    cases.push_back(index_case(spec));
  }

  using Sequences = std::vector<SequenceSpec>;
  const Sequences mixed{{90, 1}, {0, 1}, {0, 19}, {75, 6}};
  std::vector<AttentionSpec> specs{
      {.sequences = mixed, .group = 3, .norms = true, .pairs = 8, .block_size = 4, .budget = 3},
      {.sequences = {{400, 1}}, .kv_heads = 1, .group = 12, .sinks = true, .block_size = 4, .budget = 40},
      {.sequences = {{60, 5}},
       .kv_heads = 1,
       .group = 34,
       .head_dim = 80,
       .kv = KvType::int8,
       .block_size = 1,
       .budget = 40},
      {.sequences = {{100, 3}}, .magnitudes = Magnitudes::uneven, .block_size = 32, .budget = 2},
  };
  for (const Sequences& sequences : {Sequences{{9000, 1}}, Sequences{{5, 1}, {2040, 90}}}) {  // Qwen3.8-Flash-Next
    for (const KvType kv : {KvType::f16, KvType::int8}) {
      specs.push_back({.sequences = sequences,
                       .group = 12,
                       .head_dim = 256,
                       .kv = kv,
                       .norms = true,
                       .pairs = 32,
                       .block_size = 4,
                       .budget = 512});
    }
  }
  for (const AttentionSpec& spec : specs) cases.push_back(attention_case(spec));
  cases.push_back({"attention/sparse4/bad_block/", Cost::tiny, run_with_bad_block, true});
}

}  // namespace bitmill::selftest
