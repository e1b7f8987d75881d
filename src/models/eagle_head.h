// An EAGLE-3 draft: a Llama layer whose attention reads the embedding and the features side by side. Its features are
// a projection of three of the model's layers, and it has an output matrix of its own, for some of the tokens.
#pragma once

#include <memory>

#include "models/draft_head.h"

namespace bitmill {

bool is_eagle_head(const Checkpoint& checkpoint);

/// As `read_draft_head`.
std::shared_ptr<DraftHead> read_eagle_head(const Checkpoint& checkpoint, const Network& model, const Checkpoint& models,
                                           const NetworkOptions& options);

}  // namespace bitmill
