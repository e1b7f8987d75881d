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
void add_column_cases(std::vector<Case>& cases);
void add_low_rank_cases(std::vector<Case>& cases);
void add_row_cases(std::vector<Case>& cases);
void add_attention_cases(std::vector<Case>& cases);
void add_latent_cases(std::vector<Case>& cases);
void add_sparse_cases(std::vector<Case>& cases);
void add_stream_cases(std::vector<Case>& cases);
void add_delta_cases(std::vector<Case>& cases);
void add_mamba_cases(std::vector<Case>& cases);
void add_invariance_cases(std::vector<Case>& cases);
void add_sample_cases(std::vector<Case>& cases);
void add_speculation_cases(std::vector<Case>& cases);
void add_logit_cases(std::vector<Case>& cases);
void add_chain_cases(std::vector<Case>& cases);

Case draw_embed_case(Chooser& choose);
Case draw_matmul_case(Chooser& choose);
Case draw_experts_case(Chooser& choose);
Case draw_row_case(Chooser& choose);
Case draw_attention_case(Chooser& choose);
Case draw_delta_case(Chooser& choose);
Case draw_mamba_case(Chooser& choose);

inline DType draw_type(Chooser& choose) { return choose.among({DType::f32, DType::f16, DType::bf16}); }
inline Placement draw_placement(Chooser& choose) { return static_cast<Placement>(choose.between(0, 2)); }
inline Activation draw_activation(Chooser& choose) { return static_cast<Activation>(choose.between(0, 9)); }

/// MLX's affine formats and the integer ones are most of the table, and get one draw in three.
inline const Format& draw_format(Chooser& choose) {
  const bool affine = choose.one_in(3);
  std::vector<const Format*> formats;
  for (const Format& format : all_formats()) {
    const bool is_affine = format.scale.stream == 1 && format.code.encoding == Encoding::integer;
    if (is_affine == affine && format.runs_as.empty()) formats.push_back(&format);
  }
  return *formats[choose.between(0, std::ssize(formats) - 1)];
}

/// A K for each width of tile that a GPU can give the format, widest first. The narrowest ends in a short tile, where
/// the blocks allow one.
inline std::vector<int64_t> tile_widths(const Format& format) {
  std::vector<int64_t> widths{512};
  if (format.block <= 128 && (format.code.bits() < 8 || format.code.codebook != nullptr)) widths.push_back(384);
  if (format.block <= 64) widths.push_back(format.block == 64 ? 320 : 288);
  return widths;
}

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
  constexpr std::array kNames{"",      "silu/",         "gelu_erf/", "gelu_tanh/",    "sigmoid/",
                              "tanh/", "gelu_sigmoid/", "relu/",     "relu_squared/", "softplus/"};
  return kNames.at(static_cast<size_t>(activation));
}

inline std::string tag(DType in, DType out) { return fmt::format("{}-{}/", name_of(in), name_of(out)); }

}  // namespace bitmill::selftest
