// What JSON Schemas demand of one value. Several apply at once where `allOf`, `$ref` or a chosen branch joins them.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/numbers.h"
#include "io/json.h"

namespace bitmill::grammar {

/// Throws `invalid_argument`.
[[noreturn]] void refuse_keyword(std::string_view keyword, std::string_view reason = "");

enum Types : uint8_t {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};

class Schema {
 public:
  /// What the schemas of one document share.
  struct Document {
    const OrderedJson* root = nullptr;
    int64_t effort = 0;  // choices within `allOf` multiply, so the work has a limit
  };
  using Parts = std::vector<const OrderedJson*>;

  /// Follows `$ref` and `allOf`. Throws for a keyword that no grammar can enforce.
  Schema(Document& document, const Parts& parts);

  [[nodiscard]] const Parts& parts() const { return parts_; }
  [[nodiscard]] Schema with(const OrderedJson& part) const;
  /// The keyword's value in each part that has it.
  [[nodiscard]] Parts all(const char* keyword) const;
  [[nodiscard]] bool has(const char* keyword) const { return !all(keyword).empty(); }

  /// One schema for each branch of an `anyOf` or `oneOf` that has not been decided yet. Empty if all have.
  [[nodiscard]] std::vector<Schema> branches() const;

  /// The types that are written: those allowed or, if no `type` is stated, those that the keywords speak of.
  [[nodiscard]] unsigned types() const;
  /// Set if there is an `enum` or `const`: its values that meet the rest.
  [[nodiscard]] std::optional<Parts> constants() const;
  [[nodiscard]] std::vector<Bound> bounds() const;
  /// The tightest of a count such as `minItems` or `maxLength`. `most` is -1 for no limit.
  [[nodiscard]] int64_t least(const char* keyword) const;
  [[nodiscard]] int64_t most(const char* keyword) const;

  [[nodiscard]] size_t leading_items() const;
  [[nodiscard]] Schema item(size_t index) const;

  /// Whether an object gets keys of the model's choosing. Otherwise it gets only those of `property_names`.
  [[nodiscard]] bool is_map() const;
  /// Those that are declared or required, in the schema's order.
  [[nodiscard]] std::vector<std::string> property_names() const;
  [[nodiscard]] std::set<std::string> required() const;
  [[nodiscard]] Schema property(const std::string& name) const;
  [[nodiscard]] Schema map_key() const;
  [[nodiscard]] Schema map_value() const;

 private:
  void spend(size_t effort) const;
  [[nodiscard]] const OrderedJson* open_choice(const char* keyword) const;
  [[nodiscard]] unsigned allowed_types() const;
  [[nodiscard]] bool rejects(const OrderedJson& value, const OrderedJson* source) const;
  [[nodiscard]] bool never_meets(const Schema& other, int depth) const;

  Document* document_;
  Parts parts_;
};

}  // namespace bitmill::grammar
