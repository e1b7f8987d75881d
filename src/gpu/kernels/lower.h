// From ops to launches: one function an op, each of which picks its kernels by shape and target.
#pragma once

#include <span>

#include "gpu/kernels/plan.h"

namespace bitmill {
struct Op;
struct Matmul;
struct Embed;
struct LowRank;
struct GatherRows;
struct GatherColumns;
struct SumSquares;
struct Elementwise;
struct Norm;
struct Softmax;
struct Route;
struct Rope;
struct Attention;
struct HeadMatmul;
struct ChooseBlocks;
struct NormStreams;
struct MixStreams;
struct WriteStreams;
struct MatchStreams;
struct DeltaNet;
struct ShortConv;
struct Mamba2;
struct Sample;
struct Accept;
struct Patch;
struct ChangeLogits;
struct Logprobs;
}  // namespace bitmill

namespace bitmill::gpu {

/// The ops have been validated, and their weights are `GpuWeights`.
void lower(std::span<const Op> ops, Plan& plan);

void lower(const Matmul& op, Plan& plan);
void lower(const Embed& op, Plan& plan);
void lower(const LowRank& op, Plan& plan);
void lower(const GatherRows& op, Plan& plan);
void lower(const GatherColumns& op, Plan& plan);
void lower(const SumSquares& op, Plan& plan);
void lower(const Elementwise& op, Plan& plan);
void lower(const Norm& op, Plan& plan);
void lower(const Softmax& op, Plan& plan);
void lower(const Route& op, Plan& plan);
void lower(const Rope& op, Plan& plan);
void lower(const Attention& op, Plan& plan);
void lower(const HeadMatmul& op, Plan& plan);
void lower(const ChooseBlocks& op, Plan& plan);
void lower(const NormStreams& op, Plan& plan);
void lower(const MixStreams& op, Plan& plan);
void lower(const WriteStreams& op, Plan& plan);
void lower(const MatchStreams& op, Plan& plan);
void lower(const DeltaNet& op, Plan& plan);
void lower(const ShortConv& op, Plan& plan);
void lower(const Mamba2& op, Plan& plan);
void lower(const Sample& op, Plan& plan);
void lower(const Accept& op, Plan& plan);
void lower(const Patch& op, Plan& plan);
void lower(const ChangeLogits& op, Plan& plan);
void lower(const Logprobs& op, Plan& plan);

}  // namespace bitmill::gpu
