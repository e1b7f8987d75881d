// A DFlash draft: a few Qwen3 layers that turn a block of mask tokens into guesses in one pass. The keys and values of
// all earlier places are made of a projection of some of the model's layers, and the block attends to those and to
// itself. It shares the model's embedding and output matrix.
#pragma once

#include <memory>

#include "models/draft_head.h"

namespace bitmill {

bool is_dflash_head(const Checkpoint& checkpoint);

/// As `read_draft_head`.
std::shared_ptr<DraftHead> read_dflash_head(const Checkpoint& checkpoint, const Network& model,
                                            const Checkpoint& models, const NetworkOptions& options);

}  // namespace bitmill
