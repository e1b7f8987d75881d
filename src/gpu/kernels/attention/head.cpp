#include "gpu/kernels/attention/head.h"

#include <numeric>

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

F32 position_on_axis(KernelBuilder& k, U32 row, U32 pair) {
  const U32 axis = (k.constant<uint32_t>("rotary_axes") + pair).load();
  const U32 offset = select(axis < k.scalar<uint32_t>("axes"), axis * k.scalar<uint32_t>("axis_stride"), U32(0));
  return convert<float>((k.constant<int32_t>("rotary_positions") + (offset + row)).load());
}

}  // namespace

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
      const SinCos turn =
          sin_cos((in.has_axes ? position_on_axis(k, row, select(turns, pair, U32(0))) : position) * frequency);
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

}  // namespace bitmill::gpu
