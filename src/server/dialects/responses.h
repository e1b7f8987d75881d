// OpenAI's Responses API. Its errors have the shape of the other OpenAI routes.
#pragma once

#include <map>
#include <optional>

#include "server/dialects/dialect.h"

namespace bitmill::server::responses {

Reader read_response;

struct ResponseShape {
  std::string settings;                         // the fields of the request that a response repeats, as JSON
  std::optional<std::vector<Message>> history;  // if the response is to be stored: all but the instructions
  std::string previous_id;
  bool continues = false;  // the reply is the rest of the history's last message
  /// The model knows a tool of a namespace under one name. This gives the two parts back.
  std::map<std::string, std::pair<std::string, std::string>> namespaced;
};

std::unique_ptr<Writer> make_writer(ResponseShape shape, const Target& target);

}  // namespace bitmill::server::responses
