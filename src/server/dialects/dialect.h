// A dialect only translates: from its requests to the session's queries, and from answers to its responses.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/api_error.h"
#include "server/dialects/response_store.h"
#include "server/pieces.h"
#include "session/field.h"
#include "session/registry.h"

namespace bitmill {
struct SpeechJob;
}

namespace bitmill::server {

constexpr int64_t kMaxInputs = 2048;  // sequences of one request

/// Writes one request's answers, either as a stream or whole.
class Writer {
 public:
  virtual ~Writer() = default;
  [[nodiscard]] virtual std::string_view stream_type() const { return "text/event-stream"; }
  /// A stream's events after a token of this choice; once all have stopped; or in place of that.
  virtual std::string update(std::span<Answer> answers, size_t choice) = 0;
  virtual std::string end(std::span<Answer> answers) = 0;
  virtual std::string failure(const ApiError& error) = 0;
  /// Says nothing, at any point of a stream: in the queue, during a long prompt, or while a call is held back.
  virtual std::string heartbeat() { return ": keep-alive\n\n"; }
  /// For a whole response: after each token, and once all have stopped.
  virtual void collect(std::span<Answer> /*answers*/, size_t /*choice*/) {}
  virtual Pieces whole(std::span<Answer> answers) = 0;
};

/// By `max_tokens` or a full context.
inline bool is_cut_off(const Answer& answer) {
  return answer.stop() == StopReason::max_tokens || answer.stop() == StopReason::context_full;
}

struct Generating {
  Choices choices;
  bool stream = false;
  std::unique_ptr<Writer> writer;
  int64_t prompt_tokens = 0;
  int64_t held_bytes = 0;              // of the request, that its writer or its prompt keeps
  std::optional<int64_t> tokens_left;  // that it may hold for its whole response
};

using Vectors = std::vector<std::vector<float>>;

struct Embedding {
  std::vector<EncoderInput> inputs;
  std::function<std::string(const Vectors&)> respond;
  int64_t tokens = 0;
  int64_t dimensions = 0;  // as in `Encoder::embed`
  int64_t held_bytes = 0;  // of the request, that `respond` keeps

  /// Refuses `source` if the model cannot take that many tokens.
  void add(EncoderInput input, const JsonField& source, const Session& session);
};

struct Transcribing {
  std::shared_ptr<SpeechJob> job;
  std::string_view content_type;
  std::function<std::string(const Transcription&)> respond;
  int64_t held_bytes = 0;
};

/// A string is the response itself, in JSON.
using Work = std::variant<std::string, Generating, Embedding, Transcribing>;

/// The part `file` of a form.
struct Upload {
  std::optional<std::string_view> contents;
  std::function<void(int64_t bytes)> hold_more;  // for what it is decoded to; throws if all requests hold too much
};

/// What a request meets.
struct Target {
  const Session& session;
  std::string model;   // its name
  std::string client;  // tells the API keys apart
  int64_t most_sequences;
  ResponseStore& responses;
  Upload upload;
};

/// Runs on a worker. It reads every field before it tokenizes any text, so that a mistake costs little.
using Reader = Work(RequestBody& body, const Target& target);
/// Needs no model loaded. `name` is what follows the route in its path, or the `model` of a body.
using Lister = std::string(const std::vector<ModelCard>& models, std::string_view name);
using ErrorWriter = std::string(const ApiError& error);

/// Its index, or a 404.
size_t find_model(const std::vector<ModelCard>& models, std::string_view name);
/// With the defaults that a server's clients expect, in the part of the cache that belongs to this one.
Query query_for(RequestBody& body, const Target& target);
/// A string, or a list of them.
std::vector<std::string> read_stops(const JsonField& field);
/// `temperature`, `top_k`, `top_p`, `min_p`, `seed` and the penalties. Other engines' samplers must be off.
void read_sampling(JsonFields& fields, Query& query);
/// -1 is no limit.
std::optional<int64_t> read_max_tokens(const JsonField& field);
/// Adds the query's choices, under the same constraint as any before. An error in its input names `source`.
void add_choices(Generating& work, const Query& query, const JsonField& source, const Target& target);
/// One text, or a list of them. Each is cut to `keep` tokens.
Embedding read_embedding_inputs(const JsonField& field, int64_t keep, const Target& target);
/// 0 if it is absent.
int64_t read_dimensions(const JsonField& field, const Target& target);
/// vLLM's `truncate_prompt_tokens` for an encoder, as a `keep`.
int64_t read_truncation(const JsonField& field, const Target& target);
/// Throws unless the model generates text and has a chat template.
void require_chat(const Target& target);

constexpr const char* kAnyJsonObject = R"({"type":"object"})";
std::string read_schema(const JsonField& schema);
/// OpenAI's `text`, `json_object` or `json_schema`, in the form of either of its routes.
void read_response_format(const JsonField& format, GenerateOptions& options);

/// A whole answer of a given form cannot also be the rest of the assistant's last message.
void start_anew_if_constrained(Query& query);

/// For `Conversation::tools`, with the `description` and `strict` of `tool`.
std::string function_tool(const std::string& name, const JsonField& tool, const JsonField& parameters);
/// Agents offer their provider's search whatever the server is. It is one tool fewer for the model to choose from.
bool is_web_search(const JsonField& tool);

/// Logprobs wait in memory until a whole response is written, so their number has a limit.
constexpr int64_t kMaxHeldLogprobs = 1 << 20;
[[noreturn]] void refuse_held_logprobs();

/// One server-sent event.
std::string event(std::string_view data);

}  // namespace bitmill::server
