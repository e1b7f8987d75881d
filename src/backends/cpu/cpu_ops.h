// Each op says how much scratch memory it needs, and then runs to its end without allocating.
#pragma once

#include "backends/cpu/context.h"
#include "ops/ops.h"

namespace bitmill::cpu {

ScratchSize scratch_size(const Matmul& op);
ScratchSize scratch_size(const Embed& op);
ScratchSize scratch_size(const Norm& op);
ScratchSize scratch_size(const Softmax& op);
ScratchSize scratch_size(const Rope& op);
ScratchSize scratch_size(const Attention& op);
ScratchSize scratch_size(const HeadMatmul& op);
ScratchSize scratch_size(const ChooseBlocks& op);
inline ScratchSize scratch_size(const NormStreams& /*op*/) { return {}; }
inline ScratchSize scratch_size(const MixStreams& /*op*/) { return {}; }
inline ScratchSize scratch_size(const WriteStreams& /*op*/) { return {}; }
inline ScratchSize scratch_size(const MatchStreams& /*op*/) { return {}; }
ScratchSize scratch_size(const DeltaNet& op);
ScratchSize scratch_size(const Sample& op);
ScratchSize scratch_size(const Logprobs& op);
inline ScratchSize scratch_size(const Accept& /*op*/) { return {}; }
inline ScratchSize scratch_size(const Patch& /*op*/) { return {}; }
inline ScratchSize scratch_size(const ChangeLogits& /*op*/) { return {}; }
inline ScratchSize scratch_size(const LowRank& /*op*/) { return {}; }
inline ScratchSize scratch_size(const GatherRows& /*op*/) { return {}; }
inline ScratchSize scratch_size(const GatherColumns& /*op*/) { return {}; }
inline ScratchSize scratch_size(const SumSquares& /*op*/) { return {}; }
inline ScratchSize scratch_size(const Elementwise& /*op*/) { return {}; }
inline ScratchSize scratch_size(const Route& /*op*/) { return {}; }
inline ScratchSize scratch_size(const ShortConv& /*op*/) { return {}; }
inline ScratchSize scratch_size(const Mamba2& /*op*/) { return {}; }

void execute(const Matmul& op, Context& context);
void execute(const Embed& op, Context& context);
void execute(const LowRank& op, Context& context);
void execute(const GatherRows& op, Context& context);
void execute(const GatherColumns& op, Context& context);
void execute(const SumSquares& op, Context& context);
void execute(const Elementwise& op, Context& context);
void execute(const Norm& op, Context& context);
void execute(const Softmax& op, Context& context);
void execute(const Route& op, Context& context);
void execute(const Rope& op, Context& context);
void execute(const Attention& op, Context& context);
void execute(const HeadMatmul& op, Context& context);
void execute(const ChooseBlocks& op, Context& context);
void execute(const NormStreams& op, Context& context);
void execute(const MixStreams& op, Context& context);
void execute(const WriteStreams& op, Context& context);
void execute(const MatchStreams& op, Context& context);
void execute(const DeltaNet& op, Context& context);
void execute(const ShortConv& op, Context& context);
void execute(const Mamba2& op, Context& context);
void execute(const Sample& op, Context& context);
void execute(const Accept& op, Context& context);
void execute(const Patch& op, Context& context);
void execute(const ChangeLogits& op, Context& context);
void execute(const Logprobs& op, Context& context);

}  // namespace bitmill::cpu
