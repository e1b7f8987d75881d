// Gets every part of a conversation into the prompt, whatever shapes of conversation its template was written for.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bitmill/conversation.h"
#include "text/marked_text.h"

namespace bitmill::text {

/// Runs a template, and throws `invalid_argument` for messages that it rejects.
using Renderer = std::function<MarkedText(std::span<const Message>)>;

/// The prompt of the messages as they are, if the template takes them and leaves nothing out. Otherwise they are
/// rearranged, no further than it takes. If that does not help, throws `invalid_argument`.
MarkedText render_whole(std::vector<Message> messages, const Renderer& render);

/// Kimi names the tool in a call's id and nowhere else, and its template writes each id as it is.
std::vector<Message> with_names_as_ids(const std::vector<Message>& messages);

/// For a template that knows no tools: a system message describes them, and calls and results become text.
std::vector<Message> with_tools_explained(const std::vector<Message>& messages, std::span<const std::string> tools);

/// Throws if the template would leave out even a single question.
void require_question_in_prompt(const Renderer& render);

}  // namespace bitmill::text
