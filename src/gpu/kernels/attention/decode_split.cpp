#include "gpu/kernels/attention/decode_split.h"

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostRoundsUncut = 2;

/// All of a sequence's context.
ContextPiece locate(const ContextSplit& split, U32 sequence) {
  const U32 given = split.cache.position_of(sequence);
  const U32 position = split.cache.checked(given);
  const KeyRange keys = split.variant.keys(split.k, position, position);
  return {sequence, given, keys, keys.first / kChunkTokens, keys.last / kChunkTokens + 1};
}

/// The sum over this lane and those before it.
U32 running_sum(KernelBuilder& k, U32 value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    value = value + select(k.lane() >= step, shuffle(value, (k.lane() - step) % kWarpSize), U32(0));
  }
  return value;
}

}  // namespace

void ContextSplit::for_each_piece(const std::function<void(const ContextPiece&)>& body) const {
  const U32 sequences = k.scalar<uint32_t>("single_rows");
  // Less than a round takes as long as a round, and is given that much room.
  const auto room_for = [&](const ContextPiece& whole) { return max(whole.end_chunk - whole.first_chunk, U32(round)); };
  const auto length_of = [&](U32 sequence) {
    return select(sequence < sequences, room_for(locate(*this, min(sequence, sequences - 1))), U32(0));
  };

  const Var<uint32_t> total = k.variable<uint32_t>();
  k.loop(0, sequences, kWarpSize, [&](U32 base) { total.add(warp_sum(length_of(base + k.lane()))); });
  const U32 length = max(ceil_div(*total, count), U32(round));
  const U32 begin = index * length;
  const U32 end = begin + length;

  k.when(begin < *total, [&] {
    // Skip the sequences that end before this split begins.
    const Var<uint32_t> next_sequence = k.variable<uint32_t>();
    const Var<uint32_t> next_start = k.variable<uint32_t>();
    k.repeat([&] {
      const U32 start = *next_start;
      const U32 stop = start + running_sum(k, length_of(*next_sequence + k.lane()));
      const U32 skipped = count_bits(ballot(stop <= begin));
      next_start.set(warp_max(select(stop <= begin, stop, start)));
      next_sequence.add(skipped);
      return skipped == kWarpSize;
    });

    k.repeat([&] {
      ContextPiece piece = locate(*this, *next_sequence);
      const U32 start = *next_start;
      const U32 stop = start + room_for(piece);
      const Bool uncut = stop - start <= kMostRoundsUncut * round;
      const U32 shift = piece.first_chunk - start;
      piece.first_chunk = max(start, begin) + shift;
      piece.end_chunk = select(uncut, piece.end_chunk, min(stop, end) + shift);
      piece.first_split = start / length;
      piece.count = select(uncut, U32(1), (stop - 1) / length - piece.first_split + 1);
      next_start.set(select(piece.sequence + 1 < sequences, stop, end));
      k.when((start >= begin) | !uncut, [&] { body(piece); });
      next_sequence.add(1);
      return *next_start < end;
    });
  });
}

void ContextSplit::for_piece_of_only_sequence(const std::function<void(const ContextPiece&)>& body) const {
  const ContextPiece whole = locate(*this, 0);
  const U32 chunks = whole.end_chunk - whole.first_chunk;
  const U32 length = select(chunks <= kMostRoundsUncut * round, chunks, max(ceil_div(chunks, count), U32(round)));
  ContextPiece piece = whole;
  piece.first_chunk = whole.first_chunk + index * length;
  piece.end_chunk = min(piece.first_chunk + length, whole.end_chunk);
  piece.count = ceil_div(chunks, length);
  k.when(piece.first_chunk < whole.end_chunk, [&] { body(piece); });
}

PartialResult join(const std::vector<PartialResult>& parts) {
  Vals<float> maxima;
  for (const PartialResult& part : parts) maxima.push_back(part.max_score);
  const F32 highest = maximum(maxima);
  F32 total = 0.0F;
  Vals<float> sums(parts[0].sums.size());
  for (const PartialResult& part : parts) {
    const F32 factor = exp2(part.max_score - highest);
    total = fma(factor, part.weight_sum, total);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = fma(factor, part.sums[i], sums[i]);
  }
  for (F32& v : sums) v = v * reciprocal(total);
  return {highest + log2(total), 1.0F, sums};
}

}  // namespace bitmill::gpu
