// What requests need to know of the model. It never changes, so any thread may read it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/encoder.h"
#include "engine/engine.h"
#include "text/chat.h"
#include "text/tokenizer.h"

namespace bitmill::server {

struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat;
  Sampling sampling;  // for what a request leaves out
  int32_t vocab = 0;  // ids that both the tokenizer and the weights have
  int64_t hidden = 0;
  int64_t context = 0;
  int64_t created = 0;  // Unix time
  // One of these is set. Both belong to the model's thread, but for `Engine::check`.
  Engine* engine = nullptr;
  Encoder* encoder = nullptr;
};

}  // namespace bitmill::server
