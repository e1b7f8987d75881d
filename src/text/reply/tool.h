// A tool that a request offers.
#pragma once

#include <memory>
#include <string>

#include "bitmill/conversation.h"
#include "io/json.h"

namespace bitmill {

struct Tool {
  std::string name;
  std::shared_ptr<const OrderedJson> parameters;  // their JSON Schema
  bool strict = false;                            // a grammar holds every call to it
};

/// Takes any schema, or null: what cannot be understood of it says nothing about the arguments.
Tool make_tool(std::string name, const OrderedJson& parameters);

}  // namespace bitmill
