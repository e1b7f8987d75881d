#include "server/routes.h"

#include <array>

#include "server/dialects/anthropic.h"
#include "server/dialects/ollama.h"
#include "server/dialects/openai.h"
#include "server/dialects/rerank.h"
#include "server/dialects/responses.h"
#include "server/dialects/tokens.h"

namespace bitmill::server {
namespace {

constexpr std::array kRoutes{
    Route{"/v1/chat/completions", openai::error_json, openai::read_chat},
    Route{"/v1/completions", openai::error_json, openai::read_completion},
    Route{"/v1/embeddings", openai::error_json, openai::read_embeddings},
    Route{.path = "/v1/audio/transcriptions",
          .write_error = openai::error_json,
          .read = openai::read_transcription,
          .takes_form = true},
    Route{.path = "/v1/audio/translations",
          .write_error = openai::error_json,
          .read = openai::read_translation,
          .takes_form = true},
    Route{"/v1/rerank", openai::error_json, read_rerank},
    Route{"/v2/rerank", openai::error_json, read_rerank},
    Route{"/v1/models", openai::error_json, nullptr, openai::list_models},
    Route{"/v1/models/*", openai::error_json, nullptr, openai::show_model},
    Route{"/v1/responses", openai::error_json, responses::read_response},
    Route{"/v1/messages", anthropic::error_json, anthropic::read_message},
    Route{"/v1/messages/count_tokens", anthropic::error_json, anthropic::count_tokens},
    Route{"/api/chat", ollama::error_json, ollama::read_chat},
    Route{"/api/generate", ollama::error_json, ollama::read_generate},
    Route{"/api/embed", ollama::error_json, ollama::read_embed},
    Route{"/api/embeddings", ollama::error_json, ollama::read_one_embedding},
    Route{"/api/tags", ollama::error_json, nullptr, ollama::list_models},
    Route{"/api/ps", ollama::error_json, nullptr, ollama::list_loaded},
    Route{"/api/show", ollama::error_json, nullptr, ollama::show_model, /*lists_by_post=*/true},
    Route{"/api/version", ollama::error_json, nullptr, ollama::version},
    Route{"/tokenize", openai::error_json, tokenize},
    Route{"/detokenize", openai::error_json, detokenize},
    Route{"/tokenizer_info", openai::error_json, nullptr, describe_tokenizer},
    Route{"/health", openai::error_json},
    Route{"/metrics", openai::error_json},
};

constexpr Route kNoOllamaRoute{Route::kUnknown, ollama::error_json};
constexpr Route kNoAnthropicRoute{Route::kUnknown, anthropic::error_json};
constexpr Route kNoRoute{Route::kUnknown, openai::error_json};

}  // namespace

const Route& find_route(std::string_view path) {
  for (const Route& route : kRoutes) {
    const size_t name = route.path.find('*');
    if (path.substr(0, name) == route.path.substr(0, name)) return route;
  }
  if (path.starts_with("/api/")) return kNoOllamaRoute;
  return path.starts_with("/v1/messages/") ? kNoAnthropicRoute : kNoRoute;
}

}  // namespace bitmill::server
