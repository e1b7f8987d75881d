#include "gpu/kernels/common/math.h"

#include <array>

#include "base/error.h"

namespace bitmill::gpu {
namespace {

F32 sigmoid(F32 x) { return reciprocal(exp2(x * -kLog2E) + 1.0F); }

/// The normal distribution function, from Abramowitz and Stegun's 7.1.26 for erfc: within 1e-7.
F32 normal_cdf(F32 x) {
  constexpr std::array kCoefficients{1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  const F32 t = reciprocal(fma(abs(x), 0.3275911F / std::numbers::sqrt2_v<float>, 1.0F));
  F32 polynomial = 0.0F;
  for (const float c : kCoefficients) polynomial = (polynomial + c / 2) * t;
  const F32 tail = polynomial * exp2(x * x * (-kLog2E / 2));
  return select(x < 0.0F, tail, 1.0F - tail);
}

F32 softplus(F32 x) {
  const F32 e = exp(-abs(x));
  // 1 + e would round a small e away.
  const F32 series = e * fma(fma(e, 1.0F / 3, -0.5F), e, 1.0F);
  return max(x, 0.0F) + select(e < 0.015F, series, log2(e + 1.0F) * std::numbers::ln2_v<float>);
}

/// Pairwise, which keeps the chain of dependent instructions short.
template <class Combine>
F32 fold(Vals<float> values, Combine combine) {
  for (size_t step = 1; step < values.size(); step *= 2) {
    for (size_t i = 0; i + step < values.size(); i += 2 * step) values[i] = combine(values[i], values[i + step]);
  }
  return values.at(0);
}

Vals<float> gather_warps(KernelBuilder& k, F32 value) {
  if (k.warps() == 1) return {value};
  const Ptr<float> slots = k.shared<float>(k.warps());
  k.when(k.lane() == 0, [&] { (slots + k.warp()).store(value); });
  k.sync_block();
  return slots.load(k.warps());
}

}  // namespace

F32 tanh(F32 x) {
  // Near zero the exponential form cancels, so the series takes over.
  const F32 square = x * x;
  const F32 series = x * fma(fma(square, 2.0F / 15, -1.0F / 3), square, 1.0F);
  return select(square < 0.02F, series, fma(sigmoid(x * 2.0F), 2.0F, -1.0F));
}

F32 activate(Activation activation, F32 x) {
  constexpr float kTwiceRootTwoOverPi = 1.5957691216F;
  switch (activation) {
    case Activation::none: return x;
    case Activation::silu: return x * sigmoid(x);
    case Activation::gelu_erf: return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x * sigmoid(x * fma(x * x, 0.044715F * kTwiceRootTwoOverPi, kTwiceRootTwoOverPi));
    case Activation::sigmoid: return sigmoid(x);
    case Activation::tanh: return tanh(x);
    case Activation::gelu_sigmoid: return x * sigmoid(x * 1.702F);
    case Activation::relu: return select(x < 0.0F, F32(0.0F), x);
    case Activation::relu_squared: return select(x < 0.0F, F32(0.0F), x * x);
    case Activation::softplus: return softplus(x);
  }
  broken_invariant("unknown activation");
}

SinCos sin_cos(F32 angle) {
  // Two pi in two parts, so that taking whole turns away loses nothing.
  constexpr double kTurn = 2 * std::numbers::pi;
  constexpr auto kTurnHigh = static_cast<float>(kTurn);
  constexpr auto kTurnLow = static_cast<float>(kTurn - kTurnHigh);
  const F32 turns = round(angle * static_cast<float>(1 / kTurn));
  const F32 rest = fma(turns, -kTurnLow, fma(turns, -kTurnHigh, angle));
  return {sin(rest), cos(rest)};
}

F32 sum(const Vals<float>& values) {
  return fold(values, [](F32 a, F32 b) { return a + b; });
}

F32 sum_of_squares(const Vals<float>& values) {
  F32 total = 0.0F;
  for (const F32& v : values) total = fma(v, v, total);
  return total;
}

F32 maximum(const Vals<float>& values) {
  return fold(values, [](F32 a, F32 b) { return max(a, b); });
}

F32 max_magnitude(const Vals<float>& values) {
  Vals<float> magnitudes;
  for (const F32& v : values) magnitudes.push_back(abs(v));
  return maximum(magnitudes);
}

F32 block_sum(KernelBuilder& k, F32 value) { return sum(gather_warps(k, warp_sum(value))); }
F32 block_max(KernelBuilder& k, F32 value) { return maximum(gather_warps(k, warp_max(value))); }

Bool is_last_to_arrive(KernelBuilder& k, Ptr<uint32_t> counter, U32 parties, int threads) {
  constexpr int kBarrier = 15;
  const Ptr<uint32_t> arrived = k.shared<uint32_t>(1);
  k.sync_threads(kBarrier, threads);
  // One thread does for all: its release and acquire also cover the accesses that a barrier has ordered around it.
  k.when(k.thread_index() == 0, [&] {
    const U32 count = counter.with(ir::Cache::coherent).atomic_add(1) + 1;
    k.when(count == parties, [&] { counter.store(0); });
    arrived.store(count);
  });
  k.sync_threads(kBarrier, threads);
  return arrived.load() == parties;
}

}  // namespace bitmill::gpu
