// A tool that a request offers, and a model's call to one.
#pragma once

#include <memory>
#include <string>

#include "io/json.h"

namespace bitmill {

struct Tool {
  std::string name;
  std::shared_ptr<const OrderedJson> parameters;  // their JSON Schema
};

/// Takes any schema, or null: what cannot be understood of it says nothing about the arguments.
Tool make_tool(std::string name, const OrderedJson& parameters);

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object

  bool operator==(const ToolCall&) const = default;
};

}  // namespace bitmill
