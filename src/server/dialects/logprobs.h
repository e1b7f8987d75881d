// Log probabilities as OpenAI's two routes spell them.
#pragma once

#include <vector>

#include "server/pieces.h"
#include "session/answer.h"

namespace bitmill::server {

/// As JSON they are ten times the size, so each piece is written only when its turn comes.
void add_logprobs(Pieces& pieces, std::vector<ScoredToken> tokens, const Tokenizer& tokenizer, bool chat);

}  // namespace bitmill::server
