#include "server/dialects/dialect.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "server/dialects/json_text.h"
#include "session/retrieval.h"

namespace bitmill::server {

size_t find_model(const std::vector<ModelCard>& models, std::string_view name) {
  std::string names;
  for (size_t i = 0; i < models.size(); ++i) {
    if (models[i].answers_to(name)) return i;
    names += (i > 0 ? ", " : "") + models[i].name;
  }
  throw ApiError(404, fmt::format("there is no such model; this server has {}", names), "model", "model_not_found");
}

Query query_for(RequestBody& body, const Target& target) {
  Digest scope(Digest::Kind::sha256);  // of one size, whatever the client sends
  scope.update(target.client);
  for (const char* name : {"cache_salt", "prompt_cache_key"}) scope.update(json_string(body[name].text_or_empty()));
  Query query{.fallback = {.temperature = 1}, .cache_scope = scope.hex()};
  const bool is_adapter = std::ranges::count(target.session.model().adapters(), target.model, &NamedAdapter::name) > 0;
  query.options.lora = is_adapter ? target.model : "";
  return query;
}

std::vector<std::string> read_stops(const JsonField& field) {
  std::vector<std::string> stops;
  for (const JsonField& stop : field.is_text() ? std::vector{field} : field.items(kMaxStops)) {
    if (stop.text().size() > kMaxStopBytes) stop.refuse(fmt::format("may have at most {} bytes", kMaxStopBytes));
    stops.push_back(stop.text());
  }
  return stops;
}

void read_sampling(JsonFields& fields, Query& query) {
  GenerateOptions& options = query.options;
  options.temperature = fields["temperature"].number(0, 100);
  if (const auto top_k = fields["top_k"].integer(-1, INT32_MAX)) options.top_k = std::max<int>(*top_k, 0);
  options.top_p = fields["top_p"].number(0, 1);
  options.min_p = fields["min_p"].number(0, 1);
  options.seed = fields["seed"].bits();
  if (options.seed == UINT64_MAX) options.seed.reset();  // -1 is random, as for llama-server and vLLM
  for (const char* name : {"repeat_penalty", "repetition_penalty"}) {
    if (const auto penalty = fields[name].number(0.01, 100)) options.repetition_penalty = penalty;
  }
  options.frequency_penalty = fields["frequency_penalty"].number(-2, 2);
  options.presence_penalty = fields["presence_penalty"].number(-2, 2);
  if (const auto window = fields["repeat_last_n"].integer(-1, INT32_MAX)) {
    query.penalty_window = *window < 0 ? INT64_MAX : *window;
  }

  for (const char* name : {"typical_p", "tfs_z", "length_penalty"}) {
    fields[name].allow_only({"1", "1.0"}, "it is not implemented");
  }
  for (const char* name : {"mirostat", "top_a", "dynatemp_range", "xtc_probability", "dry_multiplier"}) {
    fields[name].allow_only({"0", "0.0"}, "it is not implemented");
  }
  fields["top_n_sigma"].allow_only({"-1", "-1.0", "0", "0.0"}, "it is not implemented");
  fields.ignore({"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base", "dry_allowed_length",
                 "dry_penalty_last_n", "dry_sequence_breakers"});
}

std::optional<int64_t> read_max_tokens(const JsonField& field) {
  const std::optional<int64_t> most = field.integer(-1, int64_t{1} << 53);
  if (most == 0) field.refuse("must be at least 1, or -1 for no limit");
  return most == -1 ? INT64_MAX : most;
}

void add_choices(Generating& work, const Query& query, const JsonField& source, const Target& target) {
  Choices more;
  try {
    more = target.session.prepare(query);
  } catch (const FieldError&) {
    throw;
  } catch (const ContextOverflow& error) {
    source.refuse(fmt::format("is refused: {}", error.what()), "context_length_exceeded");
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument) throw;
    source.refuse(fmt::format("is refused: {}", error.what()));
  }
  if (const auto* conversation = std::get_if<Conversation>(&query.input)) {
    for (const Message& message : conversation->messages) {
      for (const Image& image : message.images) work.held_bytes += std::ssize(image.file);
    }
  }
  work.prompt_tokens += more.answers[0].usage().prompt_tokens;
  work.choices.grammar = std::move(more.grammar);
  std::ranges::move(more.requests, std::back_inserter(work.choices.requests));
  std::ranges::move(more.answers, std::back_inserter(work.choices.answers));
}

void Embedding::add(EncoderInput input, const JsonField& source, const Session& session) {
  const int64_t count = std::ssize(input.tokens);
  if (count == 0) source.refuse("has no tokens");
  if (count > session.context()) {
    source.refuse(fmt::format("takes {} tokens, but the maximum context length is {} tokens", count, session.context()),
                  "context_length_exceeded");
  }
  tokens += count;
  inputs.push_back(std::move(input));
}

Embedding read_embedding_inputs(const JsonField& field, int64_t keep, const Target& target) {
  target.session.model().network().require(Output::embedding);
  if (!field.is_text() && field.is_empty()) field.refuse("must be a string, or a list of them that is not empty");
  Embedding work;
  for (const JsonField& input :
       field.is_list() && !field.starts_with_number() ? field.items(kMaxInputs) : std::vector{field}) {
    if (input.is_list()) {
      input.refuse(
          "must be text: token ids would be those of another model's tokenizer. For LangChain's "
          "OpenAIEmbeddings, set check_embedding_ctx_length=False");
    }
    work.add(embedding_input(target.session, input.text(), keep), input, target.session);
  }
  return work;
}

int64_t read_dimensions(const JsonField& field, const Target& target) {
  return field.integer(1, embedding_width(target.session)).value_or(0);
}

int64_t read_truncation(const JsonField& field, const Target& target) {
  const int64_t keep = field.integer(-1, INT32_MAX).value_or(kKeepAll);
  return keep > 0 ? keep : target.session.context();
}

void require_chat(const Target& target) {
  target.session.model().network().require(Output::logits);
  if (target.session.text().has_chat()) return;
  throw ApiError(400, "the model has no chat template; use /v1/completions, or serve it with --template", "model");
}

std::string read_schema(const JsonField& schema) {
  if (!schema) schema.refuse("is missing, and must be a JSON schema");
  return schema.object_json();
}

void read_response_format(const JsonField& format, GenerateOptions& options) {
  if (!format) return;
  format["type"].allow_only({R"("text")", R"("json_object")", R"("json_schema")"}, "there is no other");
  const JsonField schema = (format["json_schema"] ? format["json_schema"] : format)["schema"];
  if (format["type"].text() == "text") return;
  options.json_schema = schema || format["type"].text() == "json_schema" ? read_schema(schema) : kAnyJsonObject;
}

void start_anew_if_constrained(Query& query) {
  auto& conversation = std::get<Conversation>(query.input);
  const GenerateOptions& options = query.options;
  const bool has_form = !options.json_schema.empty() || !options.regex.empty() || !options.grammar.empty();
  if (has_form || conversation.call_required) conversation.continue_last = false;
}

std::string function_tool(const std::string& name, const JsonField& tool, const JsonField& parameters) {
  return fmt::format(R"({{"type":"function","function":{{"name":{},"description":{},"parameters":{}{}}}}})",
                     json_string(name), json_string(tool["description"].text_or_empty()),
                     parameters ? parameters.object_json() : R"({"type":"object","properties":{}})",
                     tool["strict"].boolean(false) ? R"(,"strict":true)" : "");
}

bool is_web_search(const JsonField& tool) { return tool["type"].text_or_empty().starts_with("web_search"); }

void refuse_held_logprobs() {
  throw ApiError(
      400,
      fmt::format("a response holds the logprobs of at most {} tokens; stream it, or ask for fewer", kMaxHeldLogprobs),
      "logprobs");
}

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

}  // namespace bitmill::server
