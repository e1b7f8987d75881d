// Qwen4's blocks: several residual streams, the indexer of sparse attention, and embeddings of n-grams.
#pragma once

#include <string>

#include "models/blocks.h"

namespace bitmill {

/// Sets `Network::streams`. The block copies the embedding from the first stream to the others.
Block begin_streams(Builder& model);
/// The branch reads a gated mean of the normalised streams, and so has no norm of its own. Its result is added to each
/// stream through a further gate. `name` begins the names of the tensors of both.
Block across_streams(Builder& model, const std::string& name, const Branch& branch);
/// Leaves such a mean in the first stream, for the head.
Block end_streams(Builder& model, const std::string& name);

/// For `AttentionConfig::choose_blocks`, with a new entry in `Network::caches`.
BlockChooser block_indexer(Builder& model, const Rotary& rotary);

/// Adds to each stream the embedding of the n-grams that end at its token, gated by how well the two match, and a
/// convolution of that. The table stays where the file is mapped, and becomes `Network::host_inputs`.
Block ngram_embedding(Builder& model);

}  // namespace bitmill
