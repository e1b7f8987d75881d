// Conversations in OpenAI's JSON, which the server, `template`, C and Python all read.
#pragma once

#include <string>
#include <vector>

#include "bitmill/conversation.h"
#include "session/field.h"

namespace bitmill {

/// A string, or the text parts of a list joined by newlines. Other parts are refused.
std::string read_text(const JsonField& content);
std::vector<Message> read_messages(const JsonField& list);
std::vector<std::string> read_tools(const JsonField& list);
/// "auto", "none", "required" or one function. "none" hides the conversation's tools.
void read_tool_choice(const JsonField& choice, Conversation& conversation);
/// All the fields of a chat request that shape the prompt.
Conversation read_conversation(JsonFields& request);

std::string message_json(const Message& message);

}  // namespace bitmill
