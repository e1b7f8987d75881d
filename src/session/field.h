// Reads a request's JSON. Whatever is wrong with it throws a FieldError that names the field.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bitmill/error.h"
#include "io/json.h"

namespace bitmill {

class FieldError : public Error {
 public:
  FieldError(const std::string& message, std::string field_name, std::string error_code)
      : Error(ErrorKind::invalid_argument, message), field(std::move(field_name)), code(std::move(error_code)) {}

  std::string field;
  std::string code;  // one of OpenAI's, or empty
};

/// A value within a RequestBody, which outlives it. Null counts as absent, and reading what is absent throws.
class JsonField {
 public:
  static constexpr size_t kMaxItems = 1 << 16;

  JsonField(const OrderedJson* value, std::string name);

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool starts_with_number() const;  // of a list
  /// Absent, or a text, list or object with nothing in it.
  [[nodiscard]] bool is_empty() const;

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::string text_or_empty() const { return *this ? text() : ""; }
  [[nodiscard]] bool boolean(bool fallback) const;
  [[nodiscard]] std::optional<int64_t> integer(int64_t low, int64_t high) const;
  /// Any 64 bits, signed or not.
  [[nodiscard]] std::optional<uint64_t> bits() const;
  [[nodiscard]] std::optional<float> number(double low, double high) const;
  [[nodiscard]] std::vector<int32_t> token_ids(int32_t vocab) const;
  /// The next three take an absent list or object for an empty one.
  [[nodiscard]] std::vector<JsonField> items(size_t most = kMaxItems) const;
  [[nodiscard]] std::vector<std::pair<std::string, JsonField>> members() const;
  JsonField operator[](std::string_view key) const;
  [[nodiscard]] std::string json() const;
  /// The same for an object, but empty if it is absent.
  [[nodiscard]] std::string object_json() const;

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

/// An object that remembers which of its fields were asked for, so that none is ignored in silence. Keys are literals.
class JsonFields {
 public:
  explicit JsonFields(JsonField object) : object_(std::move(object)) {}

  JsonField operator[](std::string_view key);
  /// For those that change no result.
  void ignore(std::initializer_list<std::string_view> keys) { read_.insert(read_.end(), keys); }
  void refuse_unread() const { object_.allow_keys(read_); }

 private:
  JsonField object_;
  std::vector<std::string_view> read_;
};

class RequestBody : public JsonFields {
 public:
  explicit RequestBody(std::string_view text);

 private:
  explicit RequestBody(std::shared_ptr<const OrderedJson> root);

  std::shared_ptr<const OrderedJson> root_;
};

}  // namespace bitmill
