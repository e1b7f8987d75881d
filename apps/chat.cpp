#include "apps/chat.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "apps/output.h"
#include "apps/terminal.h"

namespace bitmill::cli {
namespace {

std::string speed(int64_t tokens, double seconds) {
  if (tokens < 1 || seconds <= 0) return "";
  return fmt::format(" at {:.1f}/s", static_cast<double>(tokens) / seconds);
}

bool is_question(const Message& message) { return message.role == "user"; }

}  // namespace

Chat::Chat(Model& model, Conversation start, GenerateOptions options, bool raw)
    : model_(&model), conversation_(std::move(start)), options_(std::move(options)), raw_(raw) {}

void Chat::say(const std::string& text) {
  if (raw_) {
    const auto on_text = [&](std::string_view part) { return show({.content = std::string(part)}); };
    return finish(model_->generate(model_->tokenize(text), options_, on_text));
  }
  // A copy, so that an error costs no turn.
  Conversation asked = conversation_;
  asked.messages.emplace_back(next_message(text)).images = std::exchange(attached_, {});
  if (unanswered_.size() > 1) {
    unanswered_.erase(unanswered_.begin());
  } else {
    const int64_t dropped = drop_old_turns(asked);
    const Generation result = model_->chat(asked, options_, [&](const Reply& part) { return show(part); });
    finish(result);
    asked.messages.push_back(result.message());
    unanswered_ = result.tool_calls;
    if (dropped > 0) {
      note(fmt::format("note: to fit the context, the model no longer sees the oldest {}",
                       dropped == 1 ? "turn" : fmt::format("{} turns", dropped)));
    }
  }
  conversation_ = std::move(asked);
}

void Chat::attach(std::string file) {
  if (raw_) throw Error(ErrorKind::invalid_argument, "images need a chat template");
  attached_.push_back({std::move(file)});
}

void Chat::clear() {
  attached_.clear();
  std::erase_if(conversation_.messages, [](const Message& message) { return message.role != "system"; });
  unanswered_.clear();
}

void Chat::set_system(const std::string& text) {
  if (raw_) throw Error(ErrorKind::invalid_argument, "without a chat template there is no system message");
  std::vector<Message>& messages = conversation_.messages;
  std::erase_if(messages, [](const Message& message) { return message.role == "system"; });
  if (!text.empty()) messages.insert(messages.begin(), {"system", text});
}

Message Chat::next_message(const std::string& text) const {
  if (unanswered_.empty()) return {"user", text};
  return {.role = "tool", .content = text, .tool_call_id = unanswered_[0].id, .name = unanswered_[0].name};
}

/// While the prompt would take over three quarters of the context. Returns how many.
int64_t Chat::drop_old_turns(Conversation& conversation) const {
  std::vector<Message>& messages = conversation.messages;
  for (int64_t dropped = 0;; ++dropped) {
    const auto first = std::ranges::find_if(messages, is_question);
    const auto second = std::find_if(first + 1, messages.end(), is_question);
    if (second == messages.end() || std::ssize(model_->chat_prompt(conversation)) <= model_->context() / 4 * 3) {
      return dropped;
    }
    messages.erase(first, second);
  }
}

bool Chat::show(const Reply& part) {
  if (!part.reasoning.empty()) aside(part.reasoning);
  reasoning_ |= !part.reasoning.empty();
  if ((!part.content.empty() || !part.calls.empty()) && std::exchange(reasoning_, false)) note("\n");
  print(part.content);
  if (!part.content.empty()) line_open_ = !part.content.ends_with('\n');
  for (const ToolCall& call : part.calls) {
    print((std::exchange(line_open_, false) ? "\n" : "") + to_json({.role = "assistant", .tool_calls = {call}}) + "\n");
  }
  return !CtrlC::pressed();
}

void Chat::finish(const Generation& result) {
  if (std::exchange(line_open_, false)) end_answer_line();
  if (std::exchange(reasoning_, false)) note("");
  if (result.stop == StopReason::context_full) {
    note(fmt::format("note: the answer ends here because the context of {} tokens is full", model_->context()));
  }
  const int64_t fed = result.tokens.empty() ? 0 : result.prompt_tokens - result.cached_tokens;
  const int64_t drawn = std::ssize(result.tokens);
  const std::string guesses = result.drafted_tokens > 0 ? fmt::format("; {} of {} guesses were right",
                                                                      result.accepted_tokens, result.drafted_tokens)
                                                        : "";
  note(fmt::format("[{}: {} prompt tokens{}, {} new{}{}]", model_->device(), fed, speed(fed, result.prompt_seconds),
                   drawn, speed(drawn - 1, result.decode_seconds), guesses));
}

}  // namespace bitmill::cli
