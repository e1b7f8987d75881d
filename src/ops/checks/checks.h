// Each op's rules, and those that several share. The files of this folder follow the ops' headers.
#pragma once

#include <cmath>

#include "ops/operands.h"
#include "ops/ops.h"

namespace bitmill::checks {

using enum Operands::Type;
constexpr int64_t kAny = Operands::kAny;

void check(const Matmul& op, Operands& in);
void check(const LowRank& op, Operands& in);
void check(const Embed& op, Operands& in);
void check(const HeadMatmul& op, Operands& in);
void check(const GatherColumns& op, Operands& in);
void check(const SumSquares& op, Operands& in);

void check(const GatherRows& op, Operands& in);
void check(const Elementwise& op, Operands& in);
void check(const Norm& op, Operands& in);
void check(const Softmax& op, Operands& in);
void check(const Route& op, Operands& in);
void check(const Rope& op, Operands& in);
void check(const NormStreams& op, Operands& in);
void check(const MixStreams& op, Operands& in);
void check(const WriteStreams& op, Operands& in);
void check(const MatchStreams& op, Operands& in);

void check(const Attention& op, Operands& in);
void check(const ChooseBlocks& op, Operands& in);

void check(const DeltaNet& op, Operands& in);
void check(const ShortConv& op, Operands& in);
void check(const Mamba2& op, Operands& in);

void check(const Sample& op, Operands& in);
void check(const Accept& op, Operands& in);
void check(const Patch& op, Operands& in);
void check(const ChangeLogits& op, Operands& in);
void check(const Logprobs& op, Operands& in);

inline void check_activation(const Operands& in, Activation activation) {
  in.require(activation >= Activation::none && activation <= Activation::softplus, "activation {} is unknown",
             static_cast<int>(activation));
}

inline void check_eps(const Operands& in, std::string_view name, float eps) {
  in.require(std::isfinite(eps) && eps >= 0, "the eps of {} is {}, and must not be negative", name, eps);
}

inline void check_rms(Operands& in, std::string_view name, const RmsScale& norm, int64_t width) {
  if (!norm) return;
  in.input(name, norm.weight, {f32, 1, width});
  check_eps(in, name, norm.eps);
}

inline void check_rotation(Operands& in, const Rotation& rotation, int64_t head_dim) {
  in.input("frequencies", rotation.frequencies, {f32, 1, kAny});
  in.require(2 * rotation.frequencies.cols <= head_dim, "frequencies has {} pairs, too many for heads of {}",
             rotation.frequencies.cols, head_dim);
}

inline void check_batch(Operands& in, const Batch& batch, int64_t rows, int64_t sequences) {
  in.input("positions", batch.positions, {i32, 1, rows});
  in.optional_input("rotary_positions", batch.rotary_positions, {i32, kAny, rows});
  in.input("starts", batch.starts, {i32, 1, sequences + 1});
  in.require(sequences <= rows, "the batch has {} sequences, more than the {} rows", sequences, rows);
  in.require(
      batch.single_rows >= 0 && batch.single_rows <= sequences && (batch.single_rows < sequences || sequences == rows),
      "single_rows is {}, with {} rows in {} sequences", batch.single_rows, rows, sequences);
}

}  // namespace bitmill::checks
