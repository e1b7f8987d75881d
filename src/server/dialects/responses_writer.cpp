// Writes a response and its events, and stores its conversation.
#include <fmt/core.h>

#include <ctime>

#include "server/dialects/block_writer.h"
#include "server/dialects/json_text.h"
#include "server/dialects/responses.h"
#include "session/conversation_json.h"

namespace bitmill::server::responses {
namespace {

std::string usage_json(const Usage& usage) {
  return fmt::format(R"({{"input_tokens":{},"input_tokens_details":{{"cached_tokens":{},"cache_write_tokens":0}},)"
                     R"("output_tokens":{},"output_tokens_details":{{"reasoning_tokens":{}}},"total_tokens":{}}})",
                     usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens, usage.reasoning_tokens,
                     usage.prompt_tokens + usage.generated_tokens);
}

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(ResponseShape shape, const Target& target)
      : shape_(std::move(shape)),
        store_(&target.responses),
        client_(target.client),
        head_(fmt::format(R"("id":"{}","object":"response","created_at":{},"model":{},{})", id_, std::time(nullptr),
                          json_string(target.model), shape_.settings)) {
    if (!shape_.history || !shape_.continues) return;
    said_ = std::move(shape_.history->back());
    shape_.history->pop_back();
  }

  std::string failure(const ApiError& error) override {
    const std::string cause = fmt::format(R"({{"code":"server_error","message":{}}})", json_string(error.message));
    send_response("failed", response_json("failed", "null", "null", cause));
    return take_events();
  }

 private:
  [[nodiscard]] std::string response_json(std::string_view status, std::string_view usage = "null",
                                          std::string_view details = "null", std::string_view error = "null") const {
    return fmt::format(R"({{{},"status":"{}","output":[{}],"usage":{},"incomplete_details":{},"error":{}}})", head_,
                       status, items_, usage, details, error);
  }

  static std::string part_json(Block block, std::string_view text) {
    return block == Block::text
               ? fmt::format(R"({{"type":"output_text","text":{},"annotations":[],"logprobs":[]}})", json_string(text))
               : fmt::format(R"({{"type":"reasoning_text","text":{}}})", json_string(text));
  }

  [[nodiscard]] std::string item_json(Block block, std::string_view status, std::string_view part) const {
    const char* kind =
        block == Block::text ? R"("type":"message","role":"assistant")" : R"("type":"reasoning","summary":[])";
    return fmt::format(R"({{"id":"{}",{},"status":"{}","content":[{}]}})", item_id_, kind, status, part);
  }

  [[nodiscard]] std::string call_json(const ToolCall& call, std::string_view status, std::string_view arguments) const {
    const auto found = shape_.namespaced.find(call.name);
    const std::string name = found == shape_.namespaced.end() ? json_string(call.name)
                                                              : json_string(found->second.second) + R"(,"namespace":)" +
                                                                    json_string(found->second.first);
    return fmt::format(R"({{"id":"{}","type":"function_call","status":"{}","call_id":"{}","name":{},"arguments":{}}})",
                       item_id_, status, call.id, name, json_string(arguments));
  }

  void send_numbered(std::string_view type, std::string_view fields) {
    send(fmt::format("response.{}", type), fmt::format(R"("sequence_number":{},{})", events_++, fields));
  }

  void send_response(std::string_view type, const std::string& response) {
    send_numbered(type, R"("response":)" + response);
  }

  void send_in_item(std::string_view type, std::string_view fields) {
    send_numbered(type, fmt::format(R"("item_id":"{}","output_index":{},{})", item_id_, index_, fields));
  }

  void send_text(Block block, std::string_view stage, std::string_view key, std::string_view text) {
    const bool is_text = block == Block::text;
    send_in_item(
        fmt::format("{}_text.{}", is_text ? "output" : "reasoning", stage),
        fmt::format(R"("content_index":0,"{}":{}{})", key, json_string(text), is_text ? R"(,"logprobs":[])" : ""));
  }

  void open_item(std::string_view item) {
    send_numbered("output_item.added", fmt::format(R"("output_index":{},"item":{})", index_, item));
  }

  void close_item(std::string_view item) {
    send_numbered("output_item.done", fmt::format(R"("output_index":{},"item":{})", index_++, item));
    append_item(items_, item);
    // A client may go on from a call before the response has ended.
    if (shape_.history) store_->add_item(client_, item_id_, std::string(item));
  }

  void begin(const Usage& /*usage*/) override { keep_alive(); }

  void open(Block block) override {
    item_id_ = (block == Block::text ? "msg_" : "rs_") + random_id();
    open_item(item_json(block, "in_progress", ""));
    send_in_item("content_part.added", R"("content_index":0,"part":)" + part_json(block, ""));
  }

  void extend(Block block, std::string_view more) override { send_text(block, "delta", "delta", more); }

  void close(Block block, std::string_view text, bool cut_off) override {
    send_text(block, "done", "text", text);
    send_in_item("content_part.done", R"("content_index":0,"part":)" + part_json(block, text));
    close_item(item_json(block, cut_off ? "incomplete" : "completed", part_json(block, text)));
    if (block == Block::text && std::exchange(has_text_, true)) return append_text(said_, text);  // as it is read back
    (block == Block::text ? said_.content : said_.reasoning) += text;
  }

  void add_call(const ToolCall& call) override {
    item_id_ = "fc_" + random_id();
    open_item(call_json(call, "in_progress", ""));
    send_in_item("function_call_arguments.delta", R"("delta":)" + json_string(call.arguments));
    send_in_item("function_call_arguments.done", R"("arguments":)" + json_string(call.arguments));
    close_item(call_json(call, "completed", call.arguments));
    said_.tool_calls.push_back(call);
  }

  void keep_alive() override {
    if (events_ == 0) send_response("created", response_json("in_progress"));
    send_response("in_progress", response_json("in_progress"));
  }

  std::string finish(const Answer& answer) override {
    if (shape_.history) {
      shape_.history->push_back(std::move(said_));
      store_->add_history(client_, id_, shape_.previous_id, *std::move(shape_.history));
    }
    const bool cut = is_cut_off(answer);
    const char* status = cut ? "incomplete" : "completed";
    std::string response =
        response_json(status, usage_json(answer.usage()), cut ? R"({"reason":"max_output_tokens"})" : "null");
    send_response(status, response);
    return response;
  }

  ResponseShape shape_;
  ResponseStore* store_;
  std::string client_;
  std::string id_ = "resp_" + random_id();
  std::string head_;
  Message said_{"assistant"};
  bool has_text_ = false;
  std::string items_;  // that are closed
  std::string item_id_;
  int64_t index_ = 0;
  int64_t events_ = 0;
};

}  // namespace

std::unique_ptr<Writer> make_writer(ResponseShape shape, const Target& target) {
  return std::make_unique<ResponseWriter>(std::move(shape), target);
}

}  // namespace bitmill::server::responses
