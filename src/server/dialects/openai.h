// OpenAI's chat completions, completions, embeddings and models, with the extensions of vLLM and llama-server.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server::openai {

Reader read_chat, read_completion, read_embeddings;
Lister list_models, show_model;
ErrorWriter error_json;

struct CompletionShape {
  bool chat = false;
  bool final_usage = false;       // a stream ends with the counts
  bool continuous_usage = false;  // every event has them
  bool logprobs = false;
  int64_t choices_per_prompt = 1;
};

std::unique_ptr<Writer> make_completion_writer(CompletionShape shape, bool stream, const Target& target);

}  // namespace bitmill::server::openai
