// Conversations in OpenAI's JSON, which the server, `template`, C and Python all read.
#pragma once

#include <string>
#include <vector>

#include "bitmill/conversation.h"
#include "session/field.h"

namespace bitmill {

/// A string, or the text parts of a list joined by newlines. Other parts are refused.
std::string read_text(const JsonField& content);
/// The same, added to a message, with the images of any dialect. They come only as data: no address is ever opened.
void read_content(const JsonField& content, Message& message);
/// One part of a list.
void read_part(const JsonField& part, Message& message);
/// The same, but false if its type is not that of an image.
bool read_image_part(const JsonField& part, Message& message);
/// Ollama's list of files in base64, which come before the message's text.
void read_image_list(const JsonField& list, Message& message);
/// After a line break, unless it starts the message or follows an image.
void append_text(Message& message, std::string_view text);
std::vector<Message> read_messages(const JsonField& list);
std::vector<std::string> read_tools(const JsonField& list);
/// "auto", "none", "required" or one function. "none" hides the conversation's tools.
void read_tool_choice(const JsonField& choice, Conversation& conversation);
/// All the fields of a chat request that shape the prompt.
Conversation read_conversation(JsonFields& request);

std::string message_json(const Message& message);

}  // namespace bitmill
