// Writes answers, errors, and what is known of the models.
#include <fmt/core.h>

#include <array>
#include <ctime>

#include "base/digest.h"
#include "server/dialects/json_text.h"
#include "server/dialects/ollama.h"

namespace bitmill::server::ollama {
namespace {

/// Clients choose features by it. This release of Ollama has all those that are served here.
constexpr std::string_view kVersion = "0.12.0";

std::string time_json(std::time_t time) {
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), R"("%Y-%m-%dT%H:%M:%SZ")", gmtime_r(&time, &parts))};
}

std::string answer_json(bool chat, std::string_view model, const Reply& reply, std::string_view ending) {
  std::string fields = (chat ? R"("content":)" : R"("response":)") + json_string(reply.content);
  if (!reply.reasoning.empty()) fields += R"(,"thinking":)" + json_string(reply.reasoning);
  std::string calls;
  for (const ToolCall& call : reply.calls) {
    append_item(calls, fmt::format(R"({{"id":"{}","function":{{"name":{},"arguments":{}}}}})", call.id,
                                   json_string(call.name), call.arguments));
  }
  if (!calls.empty()) fields += R"(,"tool_calls":[)" + calls + "]";
  if (chat) fields = R"("message":{"role":"assistant",)" + fields + "}";
  return fmt::format("{{\"model\":{},\"created_at\":{},{},{}}}\n", json_string(model), time_json(std::time(nullptr)),
                     fields, ending);
}

std::string ending_of(const Answer& answer) {
  const Usage& usage = answer.usage();
  const auto nanoseconds = [](double seconds) { return static_cast<int64_t>(seconds * 1e9); };
  return fmt::format(R"("done":true,"done_reason":"{}","total_duration":{},"load_duration":0,"prompt_eval_count":{},)"
                     R"("prompt_eval_duration":{},"eval_count":{},"eval_duration":{})",
                     is_cut_off(answer) ? "length" : "stop", nanoseconds(usage.prompt_seconds + usage.decode_seconds),
                     usage.prompt_tokens, nanoseconds(usage.prompt_seconds), usage.generated_tokens,
                     nanoseconds(usage.decode_seconds));
}

class LineWriter final : public Writer {
 public:
  LineWriter(bool chat, std::string model) : chat_(chat), model_(std::move(model)) {}

  [[nodiscard]] std::string_view stream_type() const override { return "application/x-ndjson"; }
  std::string update(std::span<Answer> answers, size_t choice) override {
    return answer_json(chat_, model_, answers[choice].take(), R"("done":false)");
  }
  std::string end(std::span<Answer> answers) override {
    return answer_json(chat_, model_, answers[0].take(), ending_of(answers[0]));
  }
  std::string heartbeat() override { return answer_json(chat_, model_, {}, R"("done":false)"); }
  std::string failure(const ApiError& error) override { return error_json(error) + "\n"; }
  Pieces whole(std::span<Answer> answers) override { return end(answers); }

 private:
  bool chat_;
  std::string model_;
};

std::string details_json(const ModelCard& model) {
  return fmt::format(R"("modified_at":{0},"details":{{"format":"{1}","family":{2},"families":[{2}]}})",
                     time_json(model.modified), model.is_gguf ? "gguf" : "safetensors", json_string(model.family));
}

std::string models_json(const std::vector<ModelCard>& models, bool only_loaded) {
  std::string all;
  for (const ModelCard& model : models) {
    if (only_loaded && !model.loaded) continue;
    Digest digest(Digest::Kind::sha256);  // clients only tell versions apart by it, so the weights need not be read
    digest.update(fmt::format("{} {} {}", model.name, model.bytes, model.modified));
    append_item(all,
                fmt::format(R"({{"name":{0},"model":{0},"size":{1},"digest":"{2}","context_length":{3},{4}}})",
                            json_string(model.name), model.bytes, digest.hex(), model.context, details_json(model)));
  }
  return R"({"models":[)" + all + "]}";
}

}  // namespace

std::unique_ptr<Writer> make_writer(bool chat, const Target& target) {
  return std::make_unique<LineWriter>(chat, target.model);
}

std::string loaded_json(bool chat, const Target& target) {
  return answer_json(chat, target.model, {}, R"("done":true,"done_reason":"load")");
}

std::string error_json(const ApiError& error) { return R"({"error":)" + json_string(error.message) + "}"; }

std::string list_models(const std::vector<ModelCard>& models, std::string_view /*name*/) {
  return models_json(models, /*only_loaded=*/false);
}

std::string list_loaded(const std::vector<ModelCard>& models, std::string_view /*name*/) {
  return models_json(models, /*only_loaded=*/true);
}

std::string show_model(const std::vector<ModelCard>& models, std::string_view name) {
  const ModelCard& model = models[find_model(models, name)];
  return fmt::format(R"({{{},"capabilities":[{}{}{}{}],"model_info":{{"general.architecture":{},{}:{}}}}})",
                     details_json(model), model.embeds ? R"("embedding")" : R"("completion")",
                     model.chats ? R"(,"tools")" : "", model.reasons ? R"(,"thinking")" : "",
                     model.sees ? R"(,"vision")" : "", json_string(model.family),
                     json_string(model.family + ".context_length"), model.context);
}

std::string version(const std::vector<ModelCard>& /*models*/, std::string_view /*name*/) {
  return fmt::format(R"({{"version":"{}"}})", kVersion);
}

}  // namespace bitmill::server::ollama
