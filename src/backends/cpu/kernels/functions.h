// Elementary functions and activations, good to a few units in the last place.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// Coefficients from the highest power down.
template <class... Rest>
BITMILL_INLINE F polynomial(F x, float highest, Rest... rest) {
  F value = splat(highest);
  ((value = fma(value, x, splat(rest))), ...);
  return value;
}

/// e^x = 2^n e^r, with r within ln(2) / 2 of zero. Gives 0 below e^lowest, and stays finite.
BITMILL_INLINE F exp(F x, float lowest = -87) {
  constexpr float kLn2High = 0.693359375F;  // few enough bits that n times it is exact
  constexpr float kLn2Low = -2.12194440e-4F;
  const F bounded = x > 88.0F ? splat(88.0F) : x;
  const F shifted = fma(bounded, splat(1.44269504F), splat(kRounder));
  const F n = shifted - kRounder;
  const F r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), bounded));
  const F series = polynomial(r, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  return x < lowest ? F{} : series * F((U(shifted) + 127U) << 23);
}

/// x / (1 + e^-gate), which is 0 where the gate is so far shut that the quotient could be subnormal, and so slow.
BITMILL_INLINE F gated(F x, F gate) { return gate < -80.0F ? F{} : x / (1.0F + exp(-gate)); }

/// Near zero the exponential form cancels, and the Taylor series takes over.
BITMILL_INLINE F tanh(F x) {
  const F series = x * polynomial(x * x, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F);
  return magnitude(x) < 0.25F ? series : 1.0F - 2.0F / (exp(x + x) + 1.0F);
}

/// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun for erf.
BITMILL_INLINE F normal_cdf(F x) {
  const F z = magnitude(x) * 0.70710678F;
  const F t = 1.0F / fma(z, splat(0.3275911F), splat(1.0F));
  const F series = t * polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F);
  const F tail = 0.5F * series * exp(-z * z, -70);
  return x < 0.0F ? tail : 1.0F - tail;
}

/// max(x, 0) + log(1 + e), where e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)), whose series converges fast.
BITMILL_INLINE F softplus(F x) {
  const F e = exp(-magnitude(x), -40);
  const F s = e / (2.0F + e);
  const F series = polynomial(s * s, 2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
  return fma(s, series, larger(F{}, x));
}

BITMILL_INLINE F gelu_erf(F x) { return x * normal_cdf(x); }
BITMILL_INLINE F gelu_tanh(F x) { return gated(x, 1.59576912F * x * fma(x * x, splat(0.044715F), splat(1.0F))); }

inline F activate_rarer(Activation activation, F x) {
  switch (activation) {
    case Activation::gelu_erf: return gelu_erf(x);
    case Activation::gelu_tanh: return gelu_tanh(x);
    case Activation::sigmoid: return gated(splat(1.0F), x);
    case Activation::gelu_sigmoid: return gated(x, 1.702F * x);
    case Activation::relu: return larger(F{}, x);
    case Activation::relu_squared: return x < 0.0F ? F{} : x * x;
    case Activation::softplus: return softplus(x);
    default: return tanh(x);
  }
}

BITMILL_INLINE F activate(Activation activation, F x) {
  if (activation == Activation::none) return x;
  return activation == Activation::silu ? gated(x, x) : activate_rarer(activation, x);
}

struct CosSin {
  F cos;
  F sin;
};

/// Angles grow with the position, so whole quarter turns are taken off in double precision.
inline CosSin cos_sin(F angle) {
  constexpr double kQuarterTurn = 1.57079632679489661923;
  constexpr double kDoubleRounder = 0x1.8p52;
  using D = double __attribute__((vector_size(2 * kVectorBytes)));
  const D wide = __builtin_convertvector(angle, D);
  const D turns = (wide * (1 / kQuarterTurn) + kDoubleRounder) - kDoubleRounder;
  const F r = __builtin_convertvector(wide - turns * kQuarterTurn, F);
  const U quarter = U(__builtin_convertvector(turns, I));
  const F sine = r * polynomial(r * r, 1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6, 1.0F);
  const F cosine = polynomial(r * r, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1.0F);
  const I odd = (quarter & 1U) != 0U;
  return {F(U(odd ? sine : cosine) ^ ((quarter + 1U) & 2U) << 30), F(U(odd ? cosine : sine) ^ (quarter & 2U) << 30)};
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
