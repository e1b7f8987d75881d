// The three ways in which requests give what the model reads.
#pragma once

#include <cstdint>
#include <vector>

#include "server/field.h"
#include "server/served_model.h"
#include "text/reply/parser.h"

namespace bitmill::server {

constexpr int64_t kMaxInputs = 2048;  // of one request

/// `prompt` or `input` is a text, a list of token ids, or a list of either. Gives a field for each.
std::vector<Field> split_inputs(const Field& field);
std::vector<int32_t> read_tokens(const Field& input, const ServedModel& model, EncodeOptions options);

struct Conversation {
  std::string request;  // for `ChatTemplate::render_request`
  ReplyFormat format;   // but for what depends on the rendered prompt
};

/// Reads the messages, the tools and the template's options, and puts them as templates expect them.
Conversation read_conversation(RequestBody& body, const ChatTemplate& chat);

}  // namespace bitmill::server
