// Reranking, as Cohere and vLLM offer it.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server {

Reader read_rerank;

}  // namespace bitmill::server
