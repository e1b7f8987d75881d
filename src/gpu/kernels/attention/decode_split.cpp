#include "gpu/kernels/attention/decode_split.h"

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostRoundsUncut = 2;

ContextPiece locate(KernelBuilder& k, const PagedCache& cache, const Variant& variant, U32 sequence) {
  const U32 given = cache.position_of(sequence);
  const U32 position = cache.checked(given);
  return {sequence, given, position, variant.keys(k, position, position).first};
}

/// The sum over this lane and those before it.
U32 running_sum(KernelBuilder& k, U32 value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    value = value + select(k.lane() >= step, shuffle(value, (k.lane() - step) % kWarpSize), U32(0));
  }
  return value;
}

}  // namespace

void for_each_piece(KernelBuilder& k, const PagedCache& cache, const Variant& variant, U32 team, int teams, int round,
                    const std::function<void(const ContextPiece&)>& body) {
  const U32 sequences = k.scalar<uint32_t>("single_rows");
  // Less than a round takes as long as a round, and is given that much room.
  const auto length_at = [&](U32 position) {
    return max(position / kChunkTokens - variant.keys(k, position, position).first / kChunkTokens + 1, U32(round));
  };
  const auto length_of = [&](U32 sequence) {
    const U32 position = cache.checked(cache.position_of(min(sequence, sequences - 1)));
    return select(sequence < sequences, length_at(position), U32(0));
  };

  const Var<uint32_t> total = k.variable<uint32_t>();
  k.loop(0, sequences, kWarpSize, [&](U32 base) { total.add(warp_sum(length_of(base + k.lane()))); });
  const U32 stretch = max(ceil_div(*total, teams), U32(round));
  const U32 begin = team * stretch;
  const U32 end = begin + stretch;

  k.when(begin < *total, [&] {
    // Skip the sequences that end before the stretch begins.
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
      ContextPiece piece = locate(k, cache, variant, *next_sequence);
      const U32 start = *next_start;
      const U32 stop = start + length_at(piece.position);
      const Bool uncut = stop - start <= kMostRoundsUncut * round;
      const U32 shift = piece.window_start / kChunkTokens - start;
      piece.first_chunk = max(start, begin) + shift;
      piece.end_chunk = select(uncut, piece.position / kChunkTokens + 1, min(stop, end) + shift);
      piece.first_team = start / stretch;
      piece.count = select(uncut, U32(1), (stop - 1) / stretch - piece.first_team + 1);
      next_start.set(select(piece.sequence + 1 < sequences, stop, end));
      k.when((start >= begin) | !uncut, [&] { body(piece); });
      next_sequence.add(1);
      return *next_start < end;
    });
  });
}

void for_piece_of_only_sequence(KernelBuilder& k, const PagedCache& cache, const Variant& variant, U32 team, int teams,
                                int round, const std::function<void(const ContextPiece&)>& body) {
  ContextPiece piece = locate(k, cache, variant, 0);
  const U32 begin = piece.window_start / kChunkTokens;
  const U32 end = piece.position / kChunkTokens + 1;
  const U32 length = end - begin;
  const U32 stretch = select(length <= kMostRoundsUncut * round, length, max(ceil_div(length, teams), U32(round)));
  piece.first_chunk = begin + team * stretch;
  piece.end_chunk = min(piece.first_chunk + stretch, end);
  piece.count = ceil_div(length, stretch);
  k.when(piece.first_chunk < end, [&] { body(piece); });
}

PartialResult join(const std::vector<PartialResult>& parts) {
  Vals<float> peaks;
  for (const PartialResult& part : parts) peaks.push_back(part.peak);
  const F32 peak = maximum(peaks);
  F32 total = 0.0F;
  Vals<float> sums(parts[0].sums.size());
  for (const PartialResult& part : parts) {
    const F32 factor = exp2(part.peak - peak);
    total = fma(factor, part.total, total);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = fma(factor, part.sums[i], sums[i]);
  }
  for (F32& v : sums) v = v * reciprocal(total);
  return {peak + log2(total), 1.0F, sums};
}

}  // namespace bitmill::gpu
