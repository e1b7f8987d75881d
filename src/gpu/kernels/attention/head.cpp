#include "gpu/kernels/attention/head.h"

#include <numeric>

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

HeadLanes::HeadLanes(KernelBuilder& k, int head_dim)
    : run(std::max(4, static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim))) / kWarpSize)),
      active(run * kWarpSize == head_dim ? Bool(true) : k.lane() < head_dim / run),
      column(select(active, k.lane() * run, U32(head_dim - run))) {}

HeadTransform::HeadTransform(KernelBuilder& k, const AttentionInputs& in, U32 row, const std::string& norm_name,
                             TensorKind norm, F32 factor)
    : in_(in),
      lanes_(k, in.page.head_dim),
      normalizes_(norm),
      eps_(k.scalar<float>(norm_name + "_eps")),
      own_factors_(lanes_.run, 1.0F),
      partner_factors_(lanes_.run, 1.0F) {
  const int pairs = in.rotated_pairs;
  const F32 position = convert<float>((k.constant<int32_t>("rotary_positions") + row).load());
  if (norm) {
    const TensorRef weights(k, norm_name, norm, ir::Cache::constant);
    own_factors_ = (weights + lanes_.column).load(lanes_.run);
    partner_factors_ = partners(weights, own_factors_);
  }
  for (int i = 0; i < lanes_.run; ++i) {
    F32 cosine = 1.0F;
    if (pairs > 0) {
      const U32 column = lanes_.column + i;
      const Bool turns = 2 * pairs == in.page.head_dim ? Bool(true) : column < 2 * pairs;
      const Bool is_first = in.adjacent_pairs ? Bool(i % 2 == 0) : column < pairs;
      const U32 pair = in.adjacent_pairs ? lanes_.column / 2 + i / 2 : column % pairs;
      const F32 frequency = (k.constant<float>("frequencies") + select(turns, pair, U32(0))).load();
      const SinCos turn = sin_cos(position * frequency);
      const F32 magnitude = k.scalar<float>("magnitude");
      cosine = select(turns, turn.cos * magnitude, cosine);
      const F32 sine = select(turns, turn.sin * select(is_first, -magnitude, magnitude), F32(0.0F));
      partner_factors_[i] = partner_factors_[i] * sine * factor;
    }
    own_factors_[i] = own_factors_[i] * cosine * factor;
  }
}

Vals<float> HeadTransform::partners(const TensorRef& head, const Vals<float>& own) const {
  const int pairs = in_.rotated_pairs;
  Vals<float> others;
  if (pairs == 0 || in_.adjacent_pairs) {
    for (int i = 0; i < lanes_.run; ++i) others.push_back(own[i ^ 1]);
    return others;
  }
  // A second load, which the first has brought into L1, serves any number of pairs; a shuffle would not.
  const int width = std::gcd(lanes_.run, pairs);
  for (int i = 0; i < lanes_.run; i += width) {
    const U32 column = lanes_.column + i;
    for (const F32& v : (head + select(column < pairs, column + pairs, column - pairs)).load(width))
      others.push_back(v);
  }
  return others;
}

Vals<float> HeadTransform::read(const TensorRef& head) const {
  const Vals<float> own = (head + lanes_.column).load(lanes_.run);
  const Vals<float> others = partners(head, own);
  F32 norm = 1.0F;
  if (normalizes_) {
    const F32 squares = warp_sum(select(lanes_.active, sum_of_squares(own), F32(0.0F)));
    norm = rsqrt(fma(squares, 1.0F / static_cast<float>(in_.page.head_dim), eps_));
  }
  Vals<float> result;
  for (int i = 0; i < lanes_.run; ++i) {
    const F32 kept = own[i] * own_factors_[i];
    result.push_back((in_.rotated_pairs > 0 ? fma(others[i], partner_factors_[i], kept) : kept) * norm);
  }
  return result;
}

PackedHead::PackedHead(KernelBuilder& k, int head_dim, KvType type, const Vals<float>& values)
    : k_(k), lanes_(k, head_dim), quantized_(type == KvType::int8) {
  if (!quantized_) {
    constexpr float kLargestHalf = 65504;
    const auto held = [&](int i) {  // a NaN stays one
      return select(abs(values[i]) > kLargestHalf, select(values[i] < 0.0F, F32(-kLargestHalf), F32(kLargestHalf)),
                    values[i]);
    };
    for (int i = 0; i < lanes_.run; i += 2) {
      const F32 low = held(i);
      words_.push_back(bitcast<uint32_t>(pack_f16(low, held(i + 1))));
    }
    return;
  }
  // The bits of magnitudes order as they do, and a NaN comes out on top and spreads through the scale.
  U32 largest_bits = 0;
  for (const F32& v : values) largest_bits = max(largest_bits, bitcast<uint32_t>(abs(v)));
  const F32 largest = bitcast<float>(warp_max(largest_bits));
  scale_ = largest * (128.0F / 127);
  const F32 step = reciprocal(max(largest, F32(1e-30F))) * 127.0F;
  constexpr float kRoundsToLowByte = (1 << 23) + 128;
  const auto code = [&](int i) { return bitcast<uint32_t>(fma(values[i], step, kRoundsToLowByte)); };
  for (int i = 0; i < lanes_.run; i += 4) {
    words_.push_back(permute(permute(code(i), code(i + 1), 0x40), permute(code(i + 2), code(i + 3), 0x40), 0x5410));
  }
}

void PackedHead::store(Bytes row, Ptr<float> scale) const {
  k_.when(lanes_.active, [&] { (row + lanes_.column * (quantized_ ? 1 : 2)).as<uint32_t>().store(words_); });
  if (quantized_) k_.when(k_.lane() == 0, [&] { scale.store(scale_); });
}

}  // namespace bitmill::gpu
