// The families of the case list. Each distinct case may compile a GPU kernel, so a family covers its space with chosen
// points, not with a cross product.
#pragma once

#include <fmt/core.h>

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "ops/operands.h"
#include "selftest/rig.h"
#include "selftest/selftest.h"

namespace bitmill::selftest {

void add_embed_cases(std::vector<Case>& cases);
void add_matmul_cases(std::vector<Case>& cases);
void add_row_cases(std::vector<Case>& cases);
void add_attention_cases(std::vector<Case>& cases);
void add_sample_cases(std::vector<Case>& cases);
void add_chain_cases(std::vector<Case>& cases);

/// `work` counts multiplications, or their like in time.
constexpr Cost cost_of(int64_t work) {
  if (work <= 24'000'000) return Cost::tiny;
  return work <= 1'000'000'000 ? Cost::ordinary : Cost::huge;
}

/// Making, moving and comparing a value, or decoding a weight, in multiplications.
constexpr int64_t kWorkPerValue = 40;

// Fields of a case's name. Each is empty for the default.
inline std::string tag(bool present, std::string_view word) { return present ? std::string(word) + "/" : ""; }

inline std::string tag(std::string_view word, int64_t number) {
  return number == 0 ? "" : fmt::format("{}{}/", word, number);
}

inline std::string tag(Placement placement) {
  return tag(placement == Placement::strided, "strided") + tag(placement == Placement::misaligned, "misaligned");
}

inline std::string tag(Residence residence) { return tag(residence == Residence::borrowed, "borrowed"); }

inline std::string tag(Activation activation) {
  constexpr std::array kNames{"", "silu/", "gelu_erf/", "gelu_tanh/", "sigmoid/", "tanh/"};
  return kNames.at(static_cast<size_t>(activation));
}

inline std::string tag(DType in, DType out) { return fmt::format("{}-{}/", name_of(in), name_of(out)); }

}  // namespace bitmill::selftest
