// Writes a message, its events, and errors.
#include <fmt/core.h>

#include "server/dialects/anthropic.h"
#include "server/dialects/block_writer.h"
#include "server/dialects/json_text.h"

namespace bitmill::server::anthropic {
namespace {

std::string_view error_type(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 503: return "overloaded_error";
    default: return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

std::string_view stop_reason(StopReason stop) {
  switch (stop) {
    case StopReason::max_tokens: return "max_tokens";
    case StopReason::context_full: return "model_context_window_exceeded";
    case StopReason::stop_string: return "stop_sequence";
    case StopReason::tool_calls: return "tool_use";
    default: return "end_turn";
  }
}

/// The input leaves out what was in the cache.
std::string usage_json(const Usage& usage) {
  return fmt::format(
      R"({{"input_tokens":{},"cache_read_input_tokens":{},"cache_creation_input_tokens":0,"output_tokens":{}}})",
      usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.generated_tokens);
}

class MessageWriter final : public BlockWriter {
 public:
  explicit MessageWriter(const Target& target)
      : head_(fmt::format(R"("id":"msg_{}","type":"message","role":"assistant","model":{})", random_id(),
                          json_string(target.model))) {}

  std::string failure(const ApiError& error) override { return "event: error\n" + event(error_json(error)); }

 private:
  static std::string block_json(Block block, std::string_view text) {
    return block == Block::text
               ? fmt::format(R"({{"type":"text","text":{}}})", json_string(text))
               : fmt::format(R"({{"type":"thinking","thinking":{},"signature":""}})", json_string(text));
  }

  static std::string call_json(const ToolCall& call, std::string_view input) {
    return fmt::format(R"({{"type":"tool_use","id":"{}","name":{},"input":{}}})", call.id, json_string(call.name),
                       input);
  }

  void start_block(std::string_view empty) {
    send("content_block_start", fmt::format(R"("index":{},"content_block":{})", index_, empty));
  }

  void send_delta(std::string_view type, std::string_view key, std::string_view text) {
    send("content_block_delta",
         fmt::format(R"("index":{},"delta":{{"type":"{}_delta","{}":{}}})", index_, type, key, json_string(text)));
  }

  void stop_block(std::string_view whole) {
    send("content_block_stop", fmt::format(R"("index":{})", index_++));
    append_item(blocks_, whole);
  }

  void begin(const Usage& usage) override {
    send("message_start",
         fmt::format(R"("message":{{{},"content":[],"stop_reason":null,"stop_sequence":null,"usage":{}}})", head_,
                     usage_json(usage)));
  }

  void open(Block block) override { start_block(block_json(block, "")); }

  void extend(Block block, std::string_view more) override {
    const char* name = block == Block::text ? "text" : "thinking";
    send_delta(name, name, more);
  }

  void close(Block block, std::string_view text, bool /*cut_off*/) override { stop_block(block_json(block, text)); }

  void add_call(const ToolCall& call) override {
    start_block(call_json(call, "{}"));
    send_delta("input_json", "partial_json", call.arguments);
    stop_block(call_json(call, call.arguments));
  }

  void keep_alive() override { send("ping"); }

  std::string finish(const Answer& answer) override {
    const bool at_string = answer.stop() == StopReason::stop_string;
    const std::string stop = fmt::format(R"("stop_reason":"{}","stop_sequence":{})", stop_reason(*answer.stop()),
                                         at_string ? json_string(*answer.stop_string()) : "null");
    send("message_delta", fmt::format(R"("delta":{{{}}},"usage":{})", stop, usage_json(answer.usage())));
    send("message_stop");
    return fmt::format(R"({{{},"content":[{}],{},"usage":{}}})", head_, blocks_, stop, usage_json(answer.usage()));
  }

  std::string head_;
  std::string blocks_;  // that are closed
  int64_t index_ = 0;
};

}  // namespace

std::unique_ptr<Writer> make_writer(const Target& target) { return std::make_unique<MessageWriter>(target); }

std::string error_json(const ApiError& error) {
  return fmt::format(R"({{"type":"error","error":{{"type":"{}","message":{}}}}})", error_type(error.status),
                     json_string(error.message));
}

}  // namespace bitmill::server::anthropic
