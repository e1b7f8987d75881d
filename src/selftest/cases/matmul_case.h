// One matmul as a case. The list and the property tests both build on this.
#pragma once

#include "selftest/cases/cases.h"

namespace bitmill::selftest {

enum class Inputs {
  normal,
  large,      // a few of 1e5, beyond the range of f16
  large_sum,  // 32 neighbours of 3,000, whose sum is beyond it
  uneven,     // rows of about 1e5, 1e-5, 0 and 1 in turn
  e4m3,       // rows that lose nothing if they are scaled and rounded to E4M3
};

enum class Routing {
  none,
  scattered,     // distinct random experts for each token
  crowded,       // every pair on the last expert
  skewed,        // each expert has half as many pairs as the one before
  sparse,        // only the first, middle and last experts
  out_of_range,  // scattered, with some ids that do not exist
  view,          // no ids: the last expert as a matrix
};

struct ExpertSpec {
  Routing routing = Routing::none;
  int64_t count = 1;
  int64_t slots = 1;
  bool row_per_pair = false;  // x has a row for each pair, as in a down projection
  bool mix = false;
  int64_t cached = 0;  // if not 0, a card holds only this many, and the others lie in the host's memory
};

struct MatmulProblem {
  std::string format;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  DType x = DType::f32;
  DType y = DType::f32;
};

struct MatmulVariant {
  std::vector<PartSpec> more_parts;
  bool norm = false;
  bool gated = false;
  bool bias = false;
  Activation activation = Activation::none;
  bool accumulate = false;
  ExpertSpec experts;
  Inputs inputs = Inputs::normal;
  Sizes sizes = Sizes::usual;  // of the weights. By column, x makes up for them
  Residence residence = Residence::prepared;
  Placement placement = Placement::plain;
  bool clamp = false;
};

struct MatmulSpec : MatmulProblem, MatmulVariant {};

Case matmul_case(const MatmulSpec& spec);

/// In a cache of `slots` experts, whose misses the CPU takes half of, if the device has such a cache. Its cases must be
/// exclusive, since all of a device's stacks share their lists and their room.
std::unique_ptr<Weights> cached_weights(Rig& rig, const WeightSpec& spec, int64_t slots);

}  // namespace bitmill::selftest
