#include "gpu/kernels/attention/flash_rows.h"

#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu {
namespace {

/// Weights may reach 2^8, which f16 holds as well as 1. In return a row's maximum seldom moves after its first tile,
/// and then its sums need no rescaling.
constexpr float kSlack = 8;

}  // namespace

TileExponents::TileExponents(KernelBuilder& k, Ptr<uint32_t> words, int count)
    : own_(words + FragmentLane(k.lane()).column()) {
  const int run = ceil_div(count, kWarpSize);
  U32 bits = 0;
  for (const U32& word : (words + k.lane() * run % count).load(run)) bits = bits | word;
  any_ = ballot(bits != 0) != 0;
}

FlashRows::FlashRows(KernelBuilder& k, const FlashAttentionProblem& problem, const FlashBlock& block, U32 first_row,
                     int columns)
    : k_(k),
      p_(problem),
      block_(block),
      lane_(k.lane()),
      row_(first_row + lane_.row()),
      softmax_{OnlineSoftmax(k, kSlack), OnlineSoftmax(k, kSlack)},
      sums_(k, columns) {}

FlashRows::PerRow FlashRows::load_units(const RowTile& queries) const {
  const auto load = [&](U32 row) { return PackedQuery::load_unit(queries, p_.page.head_dim, block_.real_row(row)); };
  return {load(row_), load(row_ + 8)};
}

FlashRows::PerRow FlashRows::weigh(const VarFragmentC& scores, PerRow units, const TileExponents& exponents,
                                   U32 first_key) const {
  const auto apply = [&](KvPage::Side side, const std::function<F32(int half, F32 score, F32 exponent)>& change) {
    for (const int column : scores.cell_columns()) {
      const F32 exponent = exponents.of(side, column);
      for (const int row : kCellRows) scores[{row, column}].set(change(row / 8, *scores[{row, column}], exponent));
    }
  };
  const auto apply_keys = [&] { apply(KvPage::keys, [](int, F32 score, F32 e) { return score * exp2(e); }); };
  const auto apply_values = [&] {
    apply(KvPage::values, [&](int half, F32 score, F32 e) { return fma(e, reciprocal(units[half]), score); });
  };
  if (p_.variant.changes_scores()) {
    k_.when(exponents.any(), apply_keys);
    scores.set((*scores).map([&](Cell cell, F32 score) {
      return block_.score(row_ + cell.row, first_key + lane_.column() + cell.column, score * units[cell.row / 8]);
    }));
    units.fill(F32(&k_.recorder(), F32(1.0F).raw()));
  }
  k_.when(exponents.any(), [&] {
    if (!p_.variant.changes_scores()) apply_keys();
    apply_values();
  });
  k_.when(block_.needs_mask(first_key, scores.columns()), [&] { mask(scores, first_key); });

  PerRow factors;
  const Vars<float> totals = k_.variables<float>(2);
  for (int half = 0; half < 2; ++half) {
    Vals<float> weights = read(scores.row(8 * half));
    factors[half] = softmax_[half].advance(weights, units[half]);
    assign(scores.row(8 * half), weights);
    totals[half].set(sum(weights));
  }
  k_.when(exponents.any(), [&] {
    std::array<Vals<float>, 2> plain;
    for (const int column : scores.cell_columns()) {
      const F32 factor = without_exponent(exponents.of(KvPage::values, column));
      for (const int row : kCellRows) plain[row / 8].push_back(*scores[{row, column}] * factor);
    }
    assign(totals, {sum(plain[0]), sum(plain[1])});
  });
  for (int half = 0; half < 2; ++half) softmax_[half].add(factors[half], *totals[half]);
  return factors;
}

void FlashRows::mask(const VarFragmentC& scores, U32 first_key) const {
  for (const Cell cell : scores.cells()) {
    const KeyRange seen = block_.keys_of(row_ + cell.row);
    const U32 from_first = first_key + lane_.column() - seen.first;
    scores[cell].set(select(from_first + cell.column <= seen.last - seen.first, *scores[cell], -kInfinity));
  }
}

void FlashRows::rescale(const PerRow& factors) const {
  k_.when(ballot((factors[0] != 1.0F) | (factors[1] != 1.0F)) != 0,
          [&] { sums_.set((*sums_).map([&](Cell cell, F32 sum) { return sum * factors[cell.row / 8]; })); });
}

void FlashRows::write(U32 first_column, Bool overlaps) const {
  for (const int row : kCellRows) {
    const F32 factor = block_.output_factor(row_ + row, softmax_[row / 8]);
    block_.with_output(row_ + row, [&](const TensorRef& head) {
      const TensorRef to = head + (first_column + lane_.column());
      for (int column = 0; column < sums_.columns(); column += 8) {
        k_.when(column >= 16 ? Bool(true) : !overlaps,
                [&] { (to + column).store({*sums_[{row, column}] * factor, *sums_[{row, column + 1}] * factor}); });
      }
    });
  }
}

}  // namespace bitmill::gpu
