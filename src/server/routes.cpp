#include "server/routes.h"

#include <array>

#include "server/dialects/openai.h"

namespace bitmill::server {
namespace {

constexpr std::array kRoutes{
    Route{"/v1/chat/completions", openai::error_json, openai::read_chat},
    Route{"/v1/completions", openai::error_json, openai::read_completion},
    Route{"/v1/embeddings", openai::error_json, openai::read_embeddings},
    Route{"/v1/models", openai::error_json, nullptr, openai::list_models},
    Route{"/v1/models/*", openai::error_json, nullptr, openai::show_model},
    Route{"/health", openai::error_json},
    Route{"/metrics", openai::error_json},
};

}  // namespace

const Route kNoRoute{"other", openai::error_json};

const Route& find_route(std::string_view path) {
  for (const Route& route : kRoutes) {
    const size_t name = route.path.find('*');
    if (path.substr(0, name) == route.path.substr(0, name)) return route;
  }
  return kNoRoute;
}

}  // namespace bitmill::server
