#include "gpu/kernels/attention/flash.h"

#include "gpu/kernels/attention/packed_head.h"

namespace bitmill::gpu {
namespace {

constexpr int kUnitColumns = RowTile::kUnitBytes / 2;
constexpr int kLineColumns = RowTile::kLineBytes / 2;

}  // namespace

Vals<uint32_t> widen_kv_bytes(const Vals<uint32_t>& codes, F32 scale) {
  Vals<uint32_t> halves;
  for (const U32& word : codes) {
    for (const int low : {0, 2}) {
      halves.push_back(bitcast<uint32_t>(decode_kv_bytes(word, low, low + 1) * pack_f16(scale, scale)));
    }
  }
  return halves;
}

int64_t FlashBlock::count(const FlashAttentionProblem& problem, int block_rows, int64_t rows, int64_t sequences) {
  return (rows * problem.group + sequences * (block_rows - 1)) / block_rows * problem.page.heads;
}

FlashBlock::FlashBlock(KernelBuilder& k, const FlashAttentionProblem& problem, int block_rows, U32 number)
    : k_(k), p_(problem), block_rows_(block_rows), cache_(k, problem.page), kv_head_(number % problem.page.heads) {
  const U32 index = (k.scalar<uint32_t>("blocks") - 1 - number) / p_.page.heads;
  const U32 single_rows = k.scalar<uint32_t>("single_rows");
  const U32 rows = k.scalar<uint32_t>("rows");
  // Giving each sequence the most padding that it could need spares a sum over the others.
  const auto first_block = [&](U32 sequence, U32 start) {
    return ((start - single_rows) * p_.group + (sequence - single_rows) * (block_rows - 1)) / block_rows;
  };
  sequence_ = find_sequence(k, single_rows, [&](U32 s, U32 start) { return first_block(s, start) <= index; });

  const Ptr<uint32_t> starts = k.constant<uint32_t>("starts") + sequence_;
  const U32 start = starts.load();
  const U32 end = (starts + 1).load();
  const Bool is_valid = (start >= single_rows) & (start < end) & (end <= rows);
  cache_.fault_unless(is_valid);
  first_ = start * p_.group + (index - first_block(sequence_, start)) * block_rows;
  end_ = select(is_valid & (index >= first_block(sequence_, start)), end * p_.group, U32(0));
  if (p_.variant.is_sparse()) end_ = min(end_, first_ + block_rows);  // its warps may have more rows than that

  const U32 first_position = cache_.checked(cache_.position_of(min(start, rows - 1)));
  position_shift_ = first_position - start;
  last_position_ = cache_.checked(end - 1 + position_shift_);
  const KeyRange top = keys_of(0);
  const KeyRange bottom = keys_of(block_rows - 1);
  keys_ = {top.first, bottom.last};
  common_keys_ = {bottom.first, top.last};
}

Bool FlashBlock::needs_mask(U32 first_key, int count) const {
  return (first_key < common_keys_.first) | (first_key + (count - 1) > common_keys_.last);
}

KeyRange FlashBlock::keys_of(U32 row) const {
  const U32 position = min(query_of(row) / p_.group + position_shift_, last_position_);
  return p_.variant.keys(k_, position, last_position_);
}

F32 FlashBlock::score(U32 row, U32 key, F32 scaled) const {
  const F32 changed = p_.variant.score(k_, scaled);
  if (!p_.variant.is_biased()) return changed;
  const U32 head = kv_head_ * p_.group + query_of(row) % p_.group;
  return Variant::with_bias(k_, changed, head, query_of(row) / p_.group + position_shift_, key);
}

Bytes FlashBlock::queries() const {
  const int pitch = PackedQuery::pitch(p_.page.head_dim);
  return k_.global<uint8_t>("queries") + mul_wide(kv_head_ * k_.scalar<uint32_t>("rows"), p_.group * pitch) +
         mul_wide(first_, pitch);
}

F32 FlashBlock::output_factor(U32 row, const OnlineSoftmax& softmax) const {
  const F32 total = softmax.weight_sum();
  const U32 head = kv_head_ * p_.group + query_of(row) % p_.group;
  return reciprocal(total) * p_.variant.share_of_keys(k_, head, softmax.max_score() + log2(total));
}

void FlashBlock::with_query(U32 row, const std::function<void(U32, U32)>& body) const {
  const U32 index = first_ + row;
  k_.when(index < end_, [&] { body(index / p_.group, kv_head_ * p_.group + index % p_.group); });
}

void FlashBlock::with_output(U32 row, const std::function<void(const TensorRef&)>& write) const {
  with_query(row,
             [&](U32 token, U32 head) { write(TensorRef(k_, "y", p_.y).row(token) + head * p_.page.value_dim()); });
}

U32 FlashBlock::position_of_key(U32 key) const {
  if (!p_.variant.is_sparse()) return key;
  const U32 token = first_ / p_.group;
  const U32 position = min(token + position_shift_, last_position_);
  return cache_.checked(p_.variant.position_of_key(k_, token, position, key), position);
}

Vals<uint32_t> FlashBlock::pages(U32 first_key, int count) const {
  Vals<uint32_t> entries;
  for (int i = 0; i < count; i += KvPage::kTokens) {
    entries.push_back(cache_.page_of(sequence_, keys_.nearest(first_key + i)));
  }
  return entries;
}

void FlashBlock::fetch(const CopyThreads& threads, const RowTile& to, KvPage::Side side, U32 first_key, int count,
                       const Vals<uint32_t>& pages, U32 first_column, int columns) const {
  const KvPage& page = p_.page;
  const U32 own_column = threads.index % RowTile::kLineUnits * kUnitColumns;
  const auto source = [&](const RowTile& from, U32 row, int column) {
    const int size = page.element_bytes();
    return columns == page.head_dim ? from.at(row, column * size, own_column * size)
                                    : from.at(row, (first_column + own_column + column) * size);
  };
  const U32 first_slot = count < KvPage::kTokens ? first_key % KvPage::kTokens : U32(0);
  std::vector<Bytes> heads;
  for (const U32& entry : pages) heads.push_back(head(entry));

  for (int i = 0; i < count; i += threads.count / RowTile::kLineUnits) {
    const int group = i - i % RowTile::kGroupRows;  // apart, so that it stays a constant in each address
    const U32 row = threads.index / RowTile::kLineUnits + i % RowTile::kGroupRows;
    const U32 key = first_key + row + group;
    const Bytes start = heads[i / KvPage::kTokens];
    const RowTile from = page.rows(start, side);
    const U32 seen_slot = keys_.nearest(key) % KvPage::kTokens;
    const F32 scale = page.quantized() ? page.scale(start, int{side}, seen_slot).load() : F32();
    for (int column = 0; column < columns; column += kLineColumns) {
      k_.when(column + kLineColumns <= columns ? Bool(true) : own_column < columns - column, [&] {
        const Bytes target = to.from(group).at(row, 2 * column, own_column * 2);
        if (page.quantized()) {
          return target.as<uint32_t>().store(
              widen_kv_bytes(source(from, seen_slot, column).as<uint32_t>().load(2), scale));
        }
        copy_async(target, source(from.from(first_slot).from(group % KvPage::kTokens), row, column), keys_.has(key));
      });
    }
  }
}

}  // namespace bitmill::gpu
