#include "gpu/kernels/attention/flash.h"

namespace bitmill::gpu {
namespace {

constexpr int kRowsAtOnce = kCopyThreads / SharedRows::kLineChunks;

}  // namespace

int64_t FlashBlock::count(const FlashAttentionProblem& problem, int block_rows, int64_t rows, int64_t sequences) {
  return (rows * problem.group + sequences * (block_rows - 1)) / block_rows * problem.page.heads;
}

FlashBlock::FlashBlock(KernelBuilder& k, const FlashAttentionProblem& problem, int block_rows, U32 number)
    : k_(k), p_(problem), cache_(k, problem.page), kv_head_(number % problem.page.heads) {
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
  const U32 position = min(token_of(row) + position_shift_, last_position_);
  return p_.variant.keys(k_, position, last_position_);
}

void FlashBlock::fetch_queries(U32 thread, const SharedRows& to, U32 first_row, int count) const {
  const int row_bytes = 2 * p_.page.head_dim;
  const U32 chunk = thread % SharedRows::kLineChunks;
  const Bytes from = k_.global<uint8_t>("queries") +
                     mul_wide(kv_head_ * k_.scalar<uint32_t>("rows"), p_.group * row_bytes) + chunk * 16;
  k_.loop(thread / SharedRows::kLineChunks, count, kRowsAtOnce, [&](U32 row) {
    const U32 index = min(first_ + first_row + row, end_ - 1);
    copy_row(k_, thread, to.at(row, chunk), to.line_pitch, from + mul_wide(index, row_bytes), row_bytes, true);
  });
}

F32 FlashBlock::output_factor(U32 row, const RunningSoftmax& softmax) const {
  const F32 total = softmax.total();
  const U32 head = kv_head_ * p_.group + query_of(row) % p_.group;
  return reciprocal(total) * p_.variant.share_of_keys(k_, head, softmax.peak() + log2(total));
}

void FlashBlock::with_output(U32 row, const std::function<void(const TensorRef&)>& write) const {
  const U32 index = first_ + row;
  k_.when(index < end_, [&] {
    write(TensorRef(k_, "y", p_.y).row(index / p_.group) + (kv_head_ * p_.group + index % p_.group) * p_.page.head_dim);
  });
}

Vals<uint32_t> FlashBlock::pages(U32 first_key, int count) const {
  Vals<uint32_t> entries;
  for (int i = 0; i < count; i += KvPage::kTokens) {
    entries.push_back(cache_.page_of(sequence_, keys_.nearest(first_key + i)));
  }
  return entries;
}

void FlashBlock::fetch(U32 thread, const SharedRows& to, KvPage::Side side, U32 first_key, int count,
                       const Vals<uint32_t>& pages, U32 first_column, int columns) const {
  const KvPage& layout = p_.page;
  const U32 row = thread / SharedRows::kLineChunks;
  const U32 chunk = thread % SharedRows::kLineChunks;
  const U32 offset = (first_column + chunk * 8) * layout.element_bytes();
  const U32 first_slot = count < KvPage::kTokens ? first_key % KvPage::kTokens : U32(0);
  std::vector<Bytes> heads;
  for (const U32& page : pages) heads.push_back(cache_.head(page, kv_head_));
  for (int i = 0; i < count; i += kRowsAtOnce) {
    const Bytes head = heads[i / KvPage::kTokens];
    const Bytes target = to.at(row, chunk) + i * to.pitch;
    const U32 key = first_key + row + i;
    if (layout.quantized()) {
      const U32 slot = keys_.nearest(key) % KvPage::kTokens;
      fetch_bytes(thread, target, to.line_pitch, layout.row(head, side, slot) + offset,
                  layout.scale(head, side, slot).load(), columns);
    } else {
      const Bytes from = layout.row(head, side, first_slot + row) + offset + i % KvPage::kTokens * layout.row_bytes();
      copy_row(k_, thread, target, to.line_pitch, from, 2 * columns, keys_.has(key));
    }
  }
}

void FlashBlock::fetch_bytes(U32 thread, Bytes to, int line_pitch, Bytes codes, F32 scale, int columns) const {
  constexpr int kLineColumns = SharedRows::kLineBytes / 2;
  const F16x2 scales = pack_f16(scale, scale);
  for (int at = 0; at < columns; at += kLineColumns) {
    k_.when(at + kLineColumns <= columns ? Bool(true) : thread % SharedRows::kLineChunks < (columns - at) / 8, [&] {
      Vals<uint32_t> halves;
      for (const U32& word : (codes + at).as<uint32_t>().load(2)) {
        for (const int low : {0, 2}) halves.push_back(bitcast<uint32_t>(decode_kv_bytes(word, low, low + 1) * scales));
      }
      (to + at / kLineColumns * line_pitch).as<uint32_t>().store(halves);
    });
  }
}

FlashRows::FlashRows(KernelBuilder& k, const FlashAttentionProblem& problem, const FlashBlock& block, U32 first_row,
                     int columns)
    : k_(k), block_(block), variant_(problem.variant), row_(first_row + k.lane() / 4) {
  for (int half = 0; half < 2; ++half) softmax_.emplace_back(k);
  sums_ = k.variables<float>(columns / 2);
}

Vals<float> FlashRows::weigh(const Vars<float>& scores, U32 first_key) const {
  const int count = static_cast<int>(scores.size());
  if (variant_.changes_scores()) {
    for (const Var<float>& score : scores) score.set(variant_.score(k_, *score));
  }
  k_.when(block_.needs_mask(first_key, 2 * count), [&] {
    for (int i = 0; i < count; ++i) {
      const KeyRange seen = block_.keys_of(row_ + i / 2 % 2 * 8);
      const U32 from_first = first_key + k_.lane() % 4 * 2 - seen.first;
      scores[i].set(select(from_first + (i / 4 * 8 + i % 2) <= seen.last - seen.first, *scores[i], -kInfinity));
    }
  });
  Vals<float> factors;
  for (int half = 0; half < 2; ++half) {
    Vars<float> row;
    for (int i = 2 * half; i < count; i += 4) row.insert(row.end(), {scores[i], scores[i + 1]});
    Vals<float> weights = read(row);
    factors.push_back(softmax_[half].advance(weights));
    assign(row, weights);
  }
  return factors;
}

void FlashRows::rescale(const Vals<float>& factors) const {
  for (size_t i = 0; i < sums_.size(); ++i) sums_[i].set(*sums_[i] * factors[i / 2 % 2]);
}

void FlashRows::write(U32 first_column, Bool overlaps) const {
  for (int half = 0; half < 2; ++half) {
    const F32 factor = block_.output_factor(row_ + 8 * half, softmax_[half]);
    block_.with_output(row_ + 8 * half, [&](const TensorRef& head) {
      const TensorRef to = head + (first_column + k_.lane() % 4 * 2);
      for (int i = 2 * half; i < std::ssize(sums_); i += 4) {
        k_.when(i / 4 * 8 >= 16 ? Bool(true) : !overlaps,
                [&] { (to + i / 4 * 8).store({*sums_[i] * factor, *sums_[i + 1] * factor}); });
      }
    });
  }
}

Vals<uint32_t> weight_fragments(const Vars<float>& weights) {
  Vals<uint32_t> fragments;
  for (size_t i = 0; i < weights.size(); i += 2) fragments.push_back(pack_weights(*weights[i], *weights[i + 1]));
  return fragments;
}

}  // namespace bitmill::gpu
