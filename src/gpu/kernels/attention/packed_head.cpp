#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu {
namespace {

Vals<uint32_t> pack_halves(const Vals<float>& values, F32 scale) {
  Vals<uint32_t> words;
  for (size_t i = 0; i < values.size(); i += 2) {
    words.push_back(bitcast<uint32_t>(pack_f16(values[i] * scale, values[i + 1] * scale)));
  }
  return words;
}

Vals<uint32_t> pack_bytes(const Vals<float>& values, F32 scale) {
  constexpr float kRoundsToLowByte = (1 << 23) + 128;
  const auto code = [&](size_t i) { return bitcast<uint32_t>(fma(values[i], scale, kRoundsToLowByte)); };
  Vals<uint32_t> words;
  for (size_t i = 0; i < values.size(); i += 4) {
    words.push_back(permute(permute(code(i), code(i + 1), 0x40), permute(code(i + 2), code(i + 3), 0x40), 0x5410));
  }
  return words;
}

/// Each lane's run, a unit at a time.
void store_runs(KernelBuilder& k, int head_dim, const RowTile& rows, U32 row, const Vals<uint32_t>& words) {
  const HeadLanes lanes(k, head_dim);
  const int count = static_cast<int>(words.size());
  k.when(lanes.active, [&] {
    for (int i = 0; i < count; i += 4) {
      const Bytes to = rows.at(row, lanes.column * (4 * count / lanes.run) + 4 * i);
      to.as<uint32_t>().store(slice(words, i, std::min(4, count)));
    }
  });
}

}  // namespace

PackedQuery::PackedQuery(KernelBuilder& k, int head_dim, const Vals<float>& values)
    : k_(k),
      head_dim_(head_dim),
      excess_(largest_bits(values), KvPage::kHighestBinade, KvPage::kHighestBinade),
      words_(pack_halves(values, excess_.inverse())) {}

void PackedQuery::store(const RowTile& queries, U32 row) const {
  store_runs(k_, head_dim_, queries, row, words_);
  k_.when(k_.lane() == 0, [&] { store_unit(queries, head_dim_, row, excess_.factor()); });
}

CacheRow::CacheRow(KernelBuilder& k, const KvPage& page, const Vals<float>& values) : k_(k), page_(page) {
  const U32 largest = largest_bits(values);
  const Excess excess(largest, KvPage::kLowestBinade, KvPage::kHighestBinade);
  exponent_ = bitcast<uint32_t>(pack_f16(excess.exponent(), 0.0F));
  if (!page.quantized()) {
    words_ = pack_halves(values, excess.inverse());
    return;
  }
  const F32 kept = bitcast<float>(largest) * excess.inverse();
  scale_ = kept * (128.0F / 127);  // a NaN spreads through it
  words_ = pack_bytes(values, reciprocal(max(kept, F32(0x1p-20F))) * 127.0F * excess.inverse());
}

void CacheRow::store(const RowTile& rows, U32 row, Ptr<uint16_t> exponent, Ptr<float> scale) const {
  store_runs(k_, page_.head_dim, rows, row, words_);
  k_.when(k_.lane() == 0, [&] {
    exponent.store(exponent_);
    if (page_.quantized()) scale.store(scale_);
  });
}

}  // namespace bitmill::gpu
