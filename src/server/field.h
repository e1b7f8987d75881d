// Reads a request's JSON. Whatever is wrong with it throws an ApiError that names the field.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/json.h"

namespace bitmill::server {

/// A value within a RequestBody, which outlives it. Null counts as absent, and reading what is absent throws.
class Field {
 public:
  Field(const OrderedJson* value, std::string name);

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool starts_with_number() const;  // of a list

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] bool boolean(bool fallback) const;
  [[nodiscard]] std::optional<int64_t> integer(int64_t low, int64_t high) const;
  /// Any 64 bits, signed or not.
  [[nodiscard]] std::optional<uint64_t> bits() const;
  [[nodiscard]] std::optional<float> number(double low, double high) const;
  [[nodiscard]] std::vector<int32_t> token_ids(int32_t vocab) const;
  /// The next three take an absent list or object for an empty one.
  [[nodiscard]] std::vector<Field> items(size_t most) const;
  [[nodiscard]] std::vector<std::pair<std::string, Field>> members() const;
  Field operator[](std::string_view key) const;
  [[nodiscard]] std::string json() const;

  /// The message is the field's name, and then `why`.
  [[noreturn]] void refuse(std::string_view why, std::string code = {}) const;
  /// For what we cannot honour: it may be absent, or have one of these values, spelled as compact JSON.
  void allow_only(std::initializer_list<std::string_view> values, std::string_view reason) const;
  void allow_keys(const std::vector<std::string_view>& keys) const;

 private:
  void require(bool holds, std::string_view what) const;

  const OrderedJson* value_;
  std::string name_;
};

/// Remembers which fields were asked for, so that none is ignored in silence.
class RequestBody {
 public:
  explicit RequestBody(std::string_view text);

  /// `key` is a literal.
  Field operator[](std::string_view key);
  void refuse_unread() const;

 private:
  std::shared_ptr<const OrderedJson> root_;
  std::vector<std::string_view> read_;
};

}  // namespace bitmill::server
