// The list of ops. The header of each says what it means.
//
// Tensors are in the device's memory; "float" is any of f32, f16 and bf16, and the arithmetic is
// f32 whatever the operands. Any row stride and any element-aligned address is allowed. An output may be the very same
// view as an input only where that is said.
//
// A row's bits do not depend on the other rows of its batch, nor on how its sequence was cut into steps. The ops that
// have a `batch_invariant` flag promise that only with it, since it costs speed.
#pragma once

#include <variant>

#include "ops/attention.h"
#include "ops/choose_blocks.h"
#include "ops/columns.h"
#include "ops/head_matmul.h"
#include "ops/low_rank.h"
#include "ops/mamba.h"
#include "ops/matmul.h"
#include "ops/recurrent.h"
#include "ops/route.h"
#include "ops/rows.h"
#include "ops/sampling.h"
#include "ops/speculation.h"
#include "ops/streams.h"

namespace bitmill {

/// A class, so that a header can name it without including every op.
struct Op : std::variant<Matmul,         //
                         Embed,          //
                         LowRank,        //
                         GatherRows,     //
                         GatherColumns,  //
                         SumSquares,     //
                         Elementwise,    //
                         Norm,           //
                         Softmax,        //
                         Route,          //
                         Rope,           //
                         Attention,      //
                         HeadMatmul,     //
                         ChooseBlocks,   //
                         NormStreams,    //
                         MixStreams,     //
                         WriteStreams,   //
                         MatchStreams,   //
                         DeltaNet,       //
                         ShortConv,      //
                         Mamba2,         //
                         Sample,         //
                         Accept,         //
                         Patch,          //
                         ChangeLogits,   //
                         Logprobs> {
  using variant::variant;
};

}  // namespace bitmill
