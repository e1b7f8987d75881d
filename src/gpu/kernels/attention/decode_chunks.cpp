#include "gpu/kernels/attention/decode_chunks.h"

#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/common/ring.h"

namespace bitmill::gpu {
namespace {

constexpr int kBytesAtOnce = 2 * RowTile::kUnitBytes;

/// Four adjacent bytes as two pairs of f16: bytes 0 and `partner`, then the other two.
std::array<U32, 2> decode_pairs(U32 codes, int partner) {
  const int other = 3 - partner;
  return {bitcast<uint32_t>(decode_kv_bytes(codes, 0, partner)), bitcast<uint32_t>(decode_kv_bytes(codes, other, 3))};
}

}  // namespace

DecodeChunks::DecodeChunks(const DecodeBlock& block, const ContextPiece& piece, const Var<uint32_t>& parity)
    : block_(block),
      k_(block.k),
      page_(block.page),
      piece_(piece),
      parity_(parity),
      first_chunk_(piece.first_chunk + k_.warp() - block.own_kv_head * block.round()),
      buffer_(block.buffers + k_.warp() * block.shape.buffer_bytes),
      exponent_(k_.variable<uint32_t>()),
      scale_(k_.variable<float>()) {
  const U32 page = page_of(first_chunk_);
  fetch_side(KvPage::keys, first_chunk_, page);
  fetch_side(KvPage::values, first_chunk_, page);
}

OnlineSoftmax DecodeChunks::attend() const {
  const FragmentLane lane(k_.lane());
  const OnlineSoftmax softmax(k_);
  std::vector<VarFragmentC> sums;  // for each 16 columns of the values
  for (int d = 0; d < page_.head_dim; d += kFragmentRows) sums.emplace_back(k_, DecodeShape::kMostHeads);

  k_.loop(first_chunk_, piece_.end_chunk, block_.round(), [&](U32 chunk) {
    const U32 next = chunk + block_.round();
    const U32 next_page = page_of(next);
    share_token_numbers(chunk);

    // Scores.
    block_.landed[int{KvPage::keys}].await(*parity_);
    const FragmentC raw = scores(chunk);
    const F32 unit = PackedQuery::load_unit(block_.queries, page_.head_dim, query_row(lane.row()));
    const Vals<float> key_factors = token_numbers(key_factor);
    const Vals<float> addends = token_numbers(score_addend);
    Vals<float> weights = raw.row(0);
    for (size_t i = 0; i < weights.size(); ++i) {
      weights[i] = block_.problem.variant.score(k_, weights[i] * unit * key_factors[i]) + addends[i];
    }
    fetch_side(KvPage::keys, next, next_page);

    // Weights.
    const F32 factor = softmax.advance(weights);
    const Vals<float> sum_factors = token_numbers(sum_factor);
    const Vals<float> scales = page_.quantized() ? token_numbers(value_scale) : Vals<float>(weights.size(), 1.0F);
    FragmentC tile = FragmentC<>::zeros(kChunkTokens);
    F32 weight_sum = 0.0F;
    for (size_t i = 0; i < weights.size(); ++i) {
      weight_sum = fma(weights[i], sum_factors[i], weight_sum);
      tile[{0, tile.cell_columns()[i]}] = weights[i] * scales[i];
    }
    softmax.add(factor, weight_sum);

    // Values.
    block_.landed[int{KvPage::values}].await(*parity_);
    add_values(chunk, transposed_to_b(tile), factor, sums);
    fetch_side(KvPage::values, next, next_page);
    parity_.set(*parity_ ^ 1);
  });
  leave_sums(sums);
  return softmax;
}

U32 DecodeChunks::page_of(U32 chunk) const {
  return block_.cache.page_of(piece_.table_row, min(chunk, piece_.end_chunk - 1) * kChunkTokens);
}

/// The copy takes in slots that may hold anything, and `landed_at` keeps clear of them.
void DecodeChunks::fetch_side(KvPage::Side side, U32 chunk, U32 page) const {
  k_.when(chunk < piece_.end_chunk, [&] {
    const int bytes = block_.shape.side_bytes;
    const U32 slot = chunk * kChunkTokens % KvPage::kTokens;
    const Bytes head = block_.cache.head(page, block_.first_kv_head + block_.own_kv_head);
    k_.sync_warp();
    fetch(k_, block_.landed[int{side}], buffer_ + side * bytes, page_.rows(head, side).from(slot).start(), bytes);
    if (side != KvPage::keys) return;

    const U32 own = k_.lane() % kChunkTokens;
    const U32 own_side = k_.lane() / kChunkTokens;
    const U32 cached = piece_.keys.last + (block_.problem.in.k ? 0 : 1) - piece_.keys.first;
    exponent_.set(0);
    scale_.set(0.0F);
    k_.when(chunk * kChunkTokens + own - piece_.keys.first < cached, [&] {
      exponent_.set(page_.exponent(head, own_side, slot + own).load());
      if (page_.quantized()) scale_.set(page_.scale(head, own_side, slot + own).load());
    });
  });
}

void DecodeChunks::share_token_numbers(U32 chunk) const {
  const U32 token = k_.lane() % kChunkTokens;
  const U32 side = k_.lane() / kChunkTokens;
  k_.when(block_.problem.in.k ? chunk * kChunkTokens + token == piece_.keys.last : Bool(false), [&] {
    const U32 row = DecodeBlock::newest_row(block_.own_kv_head, side);
    exponent_.set((block_.newest_exponents + row).load());
    if (page_.quantized()) scale_.set((block_.newest_scales + row).load());
  });
  const F32 exponent = unpack_f16(*exponent_, 0);
  const F32 scale = page_.quantized() ? *scale_ : F32(1.0F);
  const Bool is_key = side == int{KvPage::keys};
  const Ptr<float> to = block_.token_numbers + token;
  const F32 power = exp2(select(is_key, exponent, -exponent));
  (to + select(is_key, U32(key_factor * kChunkTokens), U32(sum_factor * kChunkTokens)))
      .store(power * select(is_key, scale, F32(1.0F)));
  k_.when(!is_key, [&] {
    (to + score_addend * kChunkTokens)
        .store(select(piece_.keys.has(chunk * kChunkTokens + token), exponent, -kInfinity));
    if (page_.quantized()) (to + value_scale * kChunkTokens).store(scale);
  });
  k_.sync_warp();
}

/// For the lane's columns of the scores.
Vals<float> DecodeChunks::token_numbers(TokenNumber which) const {
  Vals<float> numbers;
  for (int column = 0; column < kChunkTokens; column += 8) {
    const Ptr<float> pair = block_.token_numbers + FragmentLane(k_.lane()).column() + (which * kChunkTokens + column);
    for (const F32& v : pair.load(2)) numbers.push_back(v);
  }
  return numbers;
}

/// As `RowTile::at`, for a token of the chunk. In ldmatrix each row has an address of its own, so this step's token can
/// stay where it was made, and one that the row does not see can be replaced by one that it does.
Bytes DecodeChunks::landed_at(KvPage::Side side, U32 chunk, U32 token, int first, U32 more) const {
  const U32 key = piece_.keys.nearest(chunk * kChunkTokens + token);
  const Bool is_newest = block_.problem.in.k ? key == piece_.keys.last : Bool(false);
  const auto address = [&](Bytes at) { return U32(&k_.recorder(), at.address().value()); };
  const U32 start =
      select(is_newest, address(block_.newest.start()), address(buffer_ + side * block_.shape.side_bytes));
  const U32 row = select(is_newest, DecodeBlock::newest_row(block_.own_kv_head, int{side}), key % kChunkTokens);
  return RowTile::swizzled(Bytes({&k_.recorder(), start.raw()}), page_.row_bytes()).at(row, first, more);
}

/// Up to `kBytesAtOnce` columns of an int8 chunk through ldmatrix, as pairs of bytes; values transposed. Each 16
/// columns give a register of tokens 0 to 7 and one of the rest.
Vals<uint32_t> DecodeChunks::load_bytes(KvPage::Side side, U32 chunk, int first) const {
  // No load moves up past this. Otherwise ptxas starts so many of a wide head's at once that it spills.
  if (side == KvPage::keys && page_.head_dim > 128 && first > 0 && first % (2 * kBytesAtOnce) == 0) k_.sync_warp();
  const int count = first + RowTile::kUnitBytes < page_.head_dim ? 4 : 2;
  const U32 unit = count == 4 ? k_.lane() / kChunkTokens : U32(0);
  const Bytes row = landed_at(side, chunk, k_.lane() % kChunkTokens, first, unit * RowTile::kUnitBytes);
  return load_matrices(row, count, side == KvPage::values);
}

/// For one of the warp's eight heads. Those that do not exist repeat the last.
U32 DecodeChunks::query_row(U32 head) const {
  return min(block_.own_kv_head * block_.shape.heads + head, block_.head_count - 1);
}

/// Rows 0 to 7 hold the chunk's scores.
FragmentC<> DecodeChunks::scores(U32 chunk) const {
  const int dim = page_.head_dim;
  const FragmentLane lane(k_.lane());
  FragmentC sums = FragmentC<>::zeros(kChunkTokens);
  if (page_.quantized()) {
    Vals<uint32_t> loaded;
    for (int d = 0; d < dim; d += kFragmentDepth) {
      if (d % kBytesAtOnce == 0) loaded = load_bytes(KvPage::keys, chunk, d);
      // ldmatrix gives a lane four adjacent bytes of a key, so it takes the same four columns of the query.
      const Vals<uint32_t> q = block_.queries.at(query_row(lane.line), 2 * d, lane.quarter * 8).as<uint32_t>().load(2);
      Vals<uint32_t> keys;
      for (const U32& codes : slice(loaded, d % kBytesAtOnce / 8, 2)) {
        for (const U32& pair : decode_pairs(codes, 1)) keys.push_back(pair);
      }
      sums = mma(FragmentA({q[0], 0, q[1], 0}), FragmentB(keys), sums);
    }
    return sums;
  }

  for (int d = 0; d < dim; d += kFragmentDepth) {
    const auto query = [&](U32 line, U32 column) { return block_.queries.at(query_row(line % 8), 2 * d, column * 2); };
    const auto key = [&](U32 token, U32 column) { return landed_at(KvPage::keys, chunk, token, 2 * d, column * 2); };
    sums = mma(load_a(k_.lane(), Major::k, query), load_b(k_.lane(), Major::k, key), sums);
  }
  return sums;
}

void DecodeChunks::add_values(U32 chunk, const FragmentB& weights, F32 factor,
                              const std::vector<VarFragmentC>& sums) const {
  // A head's factor is in the lanes of its row of the scores, and here the heads are columns.
  const U32 head = FragmentLane(k_.lane()).column();
  const std::array factors{shuffle(factor, FragmentLane::at(head)), shuffle(factor, FragmentLane::at(head + 1))};
  Vals<uint32_t> loaded;
  const auto values = [&](int d) {
    if (!page_.quantized()) {
      return load_a(k_.lane(), Major::mn,
                    [&](U32 token, U32 column) { return landed_at(KvPage::values, chunk, token, 2 * d, column * 2); });
    }
    // Bytes are transposed in pairs: columns 2g and 2g + 1 become rows g and g + 8.
    if (d % kBytesAtOnce == 0) loaded = load_bytes(KvPage::values, chunk, d);
    Vals<uint32_t> registers;
    for (const U32& codes : slice(loaded, d % kBytesAtOnce / 8, 2)) {
      for (const U32& pair : decode_pairs(codes, 2)) registers.push_back(pair);
    }
    return FragmentA(registers);
  };
  std::vector<FragmentC<>> updated;
  for (int i = 0; i < std::ssize(sums); ++i) {
    const FragmentC faded = (*sums[i]).map([&](Cell cell, F32 sum) { return sum * factors[cell.column]; });
    updated.push_back(mma(values(i * kFragmentRows), weights, faded));
  }
  for (size_t i = 0; i < sums.size(); ++i) sums[i].set(updated[i]);
}

void DecodeChunks::leave_sums(const std::vector<VarFragmentC>& sums) const {
  const FragmentLane lane(k_.lane());
  const int pitch = block_.shape.result_pitch;
  const Ptr<float> to = buffer_.as<float>() + (lane.column() * pitch + lane.row() * (page_.quantized() ? 2 : 1));
  k_.sync_warp();
  k_.when(lane.column() < block_.shape.heads, [&] {
    for (int i = 0; i < std::ssize(sums); ++i) {
      for (const Cell cell : sums[i].cells()) {
        const int column = i * kFragmentRows + (page_.quantized() ? cell.row / 8 : cell.row);
        (to + (cell.column * pitch + column)).store(*sums[i][cell]);
      }
    }
  });
}

}  // namespace bitmill::gpu
