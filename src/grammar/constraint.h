// What a request demands of the form of its reply.
#pragma once

#include <cstdint>
#include <string>

namespace bitmill {

/// Tools that are `strict` add to it. Reasoning is always free.
struct OutputConstraint {
  enum class Kind : uint8_t { none, json_object, json_schema, regex, gbnf };

  Kind kind = Kind::none;  // of the answer. A model that has tools may call those instead
  std::string source;      // the schema as JSON, the expression or the grammar
  bool call_required = false;
  std::string required_tool;  // if a call is required, of this tool; empty: of any

  [[nodiscard]] bool covers_reply() const { return kind != Kind::none || call_required; }
};

}  // namespace bitmill
