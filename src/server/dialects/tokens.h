// `/tokenize` and `/detokenize`, with the fields of both vLLM and llama-server.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server {

Reader tokenize, detokenize;

}  // namespace bitmill::server
