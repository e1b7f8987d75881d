// `/tokenize` and `/detokenize`, with the fields of both vLLM and llama-server; and vLLM's `/tokenizer_info`.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server {

Reader tokenize, detokenize;
/// Of the first model, as lm-eval names none.
Lister describe_tokenizer;

}  // namespace bitmill::server
