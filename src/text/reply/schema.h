// Reads arguments by their tool's schema. XML spells 12 and "12" alike, and in JSON small models mix the two up.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"
#include "text/reply/tool.h"

namespace bitmill::reply {

/// What a schema says of one place in the arguments, through `$ref`, `anyOf`, `oneOf` and `allOf`. It is no validator:
/// it knows only what tells one reading of a value from another.
class Schema {
 public:
  /// For the arguments as a whole. A null tool says nothing. The tool outlives the schema.
  explicit Schema(const Tool* tool);

  [[nodiscard]] Schema member(const std::string& key) const;
  [[nodiscard]] bool has_property(const std::string& key) const;
  [[nodiscard]] bool has_properties() const;

  /// The value that a text without quotes stands for: what it spells, if that is allowed here, and else the text.
  [[nodiscard]] OrderedJson read(std::string_view text) const;
  /// Gives every part that is not allowed as it stands the type in which it is, if there is one.
  void conform(OrderedJson& value, int depth = 0) const;

 private:
  Schema(const OrderedJson* root, std::vector<const OrderedJson*> options);

  [[nodiscard]] Schema item(size_t index) const;
  [[nodiscard]] bool allows(const OrderedJson& value) const;
  bool retype(OrderedJson& value) const;

  const OrderedJson* root_ = nullptr;
  std::vector<const OrderedJson*> options_;  // any one of them may hold
  std::vector<const OrderedJson*> parts_;    // those, and all that they refer to or combine
};

}  // namespace bitmill::reply
