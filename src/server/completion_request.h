// From the body of a request to /v1/completions or /v1/chat/completions to work for the engine. For any thread.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/served_model.h"
#include "text/reply/parser.h"

namespace bitmill::server {

/// How drawn tokens become the response.
struct OutputOptions {
  bool chat = false;
  bool stream = false;
  bool final_usage = false;       // a stream ends with the counts
  bool continuous_usage = false;  // every event has them
  bool logprobs = false;
  int64_t choices_per_prompt = 1;
  int64_t prompt_tokens = 0;
  std::vector<std::string> stops;
  std::vector<std::string> echoes;  // for each prompt, or empty
  ReplyFormat format;               // of a chat
};

struct CompletionRequest {
  std::vector<Request> sequences;  // one for each choice, checked by the engine
  OutputOptions output;
};

/// A request may ask for `most_sequences`. Throws an ApiError.
CompletionRequest read_completion_request(std::string_view text, bool chat, const ServedModel& model,
                                          int64_t most_sequences);

}  // namespace bitmill::server
