// OpenAI's chat completions, completions, embeddings, audio and models, with the extensions of vLLM and llama-server.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server::openai {

Reader read_chat, read_completion, read_embeddings, read_transcription, read_translation;
Lister list_models, show_model;
ErrorWriter error_json;

/// The fields of a form as a JSON object of strings. Its file goes to `upload`.
std::string form_as_json(std::string_view content_type, std::string_view body, Upload& upload);

struct CompletionShape {
  bool chat = false;
  bool final_usage = false;       // a stream ends with the counts
  bool continuous_usage = false;  // every event has them
  bool logprobs = false;
  int64_t choices_per_prompt = 1;
};

std::unique_ptr<Writer> make_completion_writer(CompletionShape shape, bool stream, const Target& target);

}  // namespace bitmill::server::openai
