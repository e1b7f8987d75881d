// Reads a request for a message. Its blocks become the messages, calls and results of a conversation.
#include <fmt/core.h>

#include "server/dialects/anthropic.h"
#include "session/conversation_json.h"

namespace bitmill::server::anthropic {
namespace {

void append_line(std::string& text, std::string_view line) { text.append(text.empty() ? "" : "\n").append(line); }

std::string read_system(const JsonField& system) {
  if (!system.is_list()) return system.text_or_empty();
  std::string text;
  for (const JsonField& block : system.items()) {
    // Claude Code's note to its billing changes with every request, and no prefix would ever be found in the cache.
    if (const std::string& part = block["text"].text(); !part.starts_with("x-anthropic-billing-header:")) {
      append_line(text, part);
    }
  }
  return text;
}

bool read_document(const JsonField& block, Message& message) {
  if (block["type"].text_or_empty() != "document") return false;
  const JsonField source = block["source"];
  source["type"].allow_only({R"("text")", R"("content")"}, "the model reads no PDF, and no address is opened");
  for (const JsonField& text : {block["title"], block["context"]}) {
    if (text) append_text(message, text.text());
  }
  source["type"].text() == "text" ? append_text(message, source["data"].text())
                                  : read_content(source["content"], message);
  return true;
}

Message read_result(const JsonField& block) {
  Message result{.role = "tool", .tool_call_id = block["tool_use_id"].text()};
  const JsonField content = block["content"];
  if (!content.is_list()) result.content = content.text_or_empty();
  for (const JsonField& part : content.is_list() ? content.items() : std::vector<JsonField>()) {
    if (!read_document(part, result)) read_part(part, result);
  }
  const std::string_view mark = block["is_error"].boolean(false) ? "Error: " : "";
  result.content.insert(0, mark);
  for (Image& image : result.images) image.offset += mark.size();
  return result;
}

/// Results come first in a user's turn, and each becomes a message of its own.
void read_turn(const JsonField& turn, std::vector<Message>& messages) {
  turn["role"].allow_only({R"("user")", R"("assistant")", R"("system")"}, "there is no other");
  Message message{turn["role"].text()};
  const JsonField content = turn["content"];
  if (!content.is_list()) message.content = content.text();
  bool has_results = false;
  for (const JsonField& block : content.is_list() ? content.items() : std::vector<JsonField>()) {
    const std::string& type = block["type"].text();
    if (type == "text") {
      append_text(message, block["text"].text());
    } else if (type == "thinking") {
      append_line(message.reasoning, block["thinking"].text());
    } else if (type == "tool_use") {
      message.tool_calls.push_back({block["name"].text(), block["input"].object_json(), block["id"].text()});
    } else if (type == "tool_result") {
      messages.push_back(read_result(block));
      has_results = true;
    } else if (type != "redacted_thinking" &&  // which only the model that wrote it can read
               !read_document(block, message) && !read_image_part(block, message)) {
      block["type"].refuse(
          "must be text, image, document, thinking, tool_use or tool_result: the model reads nothing else");
    }
  }
  if (!has_results || !message.content.empty() || !message.images.empty()) messages.push_back(std::move(message));
}

void read_tools(RequestBody& body, Conversation& conversation) {
  for (const JsonField& tool : body["tools"].items()) {
    if (is_web_search(tool)) continue;
    tool["type"].allow_only({R"("custom")"}, "no tools are built in");
    conversation.tools.push_back(function_tool(tool["name"].text(), tool, tool["input_schema"]));
  }
  const JsonField choice = body["tool_choice"];
  choice["type"].allow_only({R"("auto")", R"("any")", R"("tool")", R"("none")"}, "there is no other");
  const std::string type = choice["type"].text_or_empty();
  conversation.parallel_calls = !choice["disable_parallel_tool_use"].boolean(false);
  conversation.call_required = type == "any" || type == "tool";
  if (type == "tool") conversation.required_tool = choice["name"].text();
  if (type == "none") conversation.tools.clear();
}

/// A model thinks only when asked to, since clients that have not asked take the first block for the text.
std::string read_effort(RequestBody& body) {
  const JsonField thinking = body["thinking"];
  if (!thinking || thinking["type"].text() == "disabled") return "none";
  const std::string effort = body["output_config"]["effort"].text_or_empty();
  return effort.empty() ? "medium" : effort;
}

Query read_query(RequestBody& body, const Target& target) {
  require_chat(target);
  Conversation conversation{.reasoning_effort = read_effort(body),
                            .template_options = body["chat_template_kwargs"].object_json()};
  if (std::string system = read_system(body["system"]); !system.empty()) {
    conversation.messages.push_back({"system", std::move(system)});
  }
  const JsonField turns = body["messages"];
  if (turns.items().empty()) turns.refuse("must be a list of one message or more");
  for (const JsonField& turn : turns.items()) read_turn(turn, conversation.messages);
  read_tools(body, conversation);

  Query query = query_for(body, target);
  query.input = std::move(conversation);
  read_sampling(body, query);
  query.options.max_tokens = read_max_tokens(body["max_tokens"]);
  query.options.stop = read_stops(body["stop_sequences"]);
  for (const JsonField& format : {body["output_format"], body["output_config"]["format"]}) {
    if (format) query.options.json_schema = read_schema(format["schema"]);
  }
  // The edits of `context_management` only save tokens, and a prompt that is too long is refused as such.
  body.ignore({"model", "stream", "metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics",
               "context_management", "user_profile_id", "workspace_id"});
  body["mcp_servers"].allow_only({"[]"}, "the server connects to no other");
  body.refuse_unread();
  return query;
}

}  // namespace

Work read_message(RequestBody& body, const Target& target) {
  Generating work{.stream = body["stream"].boolean(false), .writer = make_writer(target)};
  add_choices(work, read_query(body, target), body["messages"], target);
  return work;
}

Work count_tokens(RequestBody& body, const Target& target) {
  const Query query = read_query(body, target);
  return fmt::format(R"({{"input_tokens":{}}})", target.session.prompt(query).tokens.size());
}

}  // namespace bitmill::server::anthropic
