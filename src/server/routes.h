// Every route, and the dialect that it belongs to.
#pragma once

#include <string_view>

#include "server/dialects/dialect.h"

namespace bitmill::server {

struct Route {
  static constexpr std::string_view kUnknown = "other";

  std::string_view path;  // one that ends in `*` takes a name there
  ErrorWriter* write_error;
  Reader* read = nullptr;
  Lister* list = nullptr;  // with neither, the service answers by itself
  bool lists_by_post = false;
  bool takes_form = false;  // in place of JSON

  [[nodiscard]] bool takes_post() const { return read != nullptr || lists_by_post; }
};

/// For an unknown path, that of the route is `kUnknown`, and its errors are those of the dialect that the path is in.
const Route& find_route(std::string_view path);

constexpr std::string_view kJsonType = "application/json";

}  // namespace bitmill::server
