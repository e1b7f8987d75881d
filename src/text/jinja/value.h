// The values of a template. They behave as Python's do, and all but objects are immutable.
#pragma once

#include <array>
#include <compare>
#include <concepts>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/marked_text.h"

namespace bitmill::jinja {

template <class... Args>
[[noreturn]] void reject(fmt::format_string<const Args&...> format, const Args&... args) {
  throw_error(ErrorKind::invalid_argument, format, fmt::make_format_args(args...));
}

/// Throws if a value or the output would be larger than the limit, or the time is up. Every long loop calls it.
void check_bytes(size_t bytes);

class Value;
class Arguments;
class Object;
using Integer = __int128;  // JSON has both int64 and uint64

/// Towards zero. Throws if the result does not fit.
Integer truncate(double value);

using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

enum class Type : uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  view,       // of a dict's keys, values or items: it has a length, but no indices
  generator,  // from `map` or `select`: always true, with no length, and used up by reading
  dict,
  object,
};

class Value {
 public:
  Value();
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  template <std::same_as<bool> T>
  Value(T value) : Value(Type::boolean, value) {}
  Value(Integer value);
  Value(double value);
  /// `markup` is what the `safe` filter sets: adding another string to such a one escapes that other string.
  Value(MarkedText text, bool markup = false);
  Value(const char* text);
  Value(std::shared_ptr<Object> object);
  static Value none();
  /// `name` is what was looked for, for the error that using the value raises.
  static Value undefined(std::string_view name);
  static Value count(size_t value) { return {static_cast<Integer>(value)}; }
  /// An integer of any length. Past 37 digits it prints exactly, but counts as a float in arithmetic.
  static Value long_integer(std::string_view digits);
  static Value list(Items items, Type type = Type::list);
  /// Of two equal keys, the first gives the place and the last the value.
  static Value dict(Entries entries);
  static Value function(std::function<Value(Arguments&)> body, const Value& bound = {});

  [[nodiscard]] Type type() const { return type_; }
  [[nodiscard]] bool is(Type type) const { return type_ == type; }
  [[nodiscard]] bool defined() const { return !is(Type::undefined); }
  /// Neither undefined nor none.
  [[nodiscard]] bool present() const { return type_ > Type::none; }
  [[nodiscard]] bool is_integer() const { return is(Type::boolean) || is(Type::integer); }
  [[nodiscard]] bool is_number() const { return is_integer() || is(Type::real); }
  [[nodiscard]] bool is_sequence() const { return is(Type::list) || is(Type::tuple); }
  [[nodiscard]] bool is_markup() const { return is(Type::string) && integer_ != 0; }
  [[nodiscard]] std::string_view type_name() const;
  /// Empty unless it is such a long integer.
  [[nodiscard]] std::string_view long_digits() const;

  // Each throws for a value of another type.
  [[nodiscard]] Integer integer() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] const MarkedText& text() const;
  [[nodiscard]] const std::string& str() const { return text().str(); }
  [[nodiscard]] const Items& items() const;
  [[nodiscard]] const Entries& entries() const;
  [[nodiscard]] Object& object() const;
  /// A dict's value, or null.
  [[nodiscard]] const Value* find(const Value& key) const;
  [[noreturn]] void reject_as(std::string_view expected) const;

  [[nodiscard]] bool truthy() const;
  [[nodiscard]] size_t length() const;
  /// What a `for` loop sees.
  [[nodiscard]] Items iterate() const;
  /// About how many bytes a full copy would take. It bounds the work of any operation on the value.
  [[nodiscard]] size_t weight() const;
  [[nodiscard]] int depth() const;
  /// Python's `is`.
  [[nodiscard]] bool same_as(const Value& other) const;

  /// What every value on the heap starts with.
  struct Shared {
    size_t weight = 0;
    int depth = 0;
    void hold(const Value& part);
  };

 private:
  Value(Type type, Integer integer, std::shared_ptr<Shared> shared = nullptr);

  Integer integer_ = 0;
  double real_ = 0;
  std::shared_ptr<Shared> shared_;
  Type type_ = Type::undefined;
};

bool operator==(const Value& a, const Value& b);
/// Throws for types that have no order.
std::partial_ordering compare(const Value& a, const Value& b);

/// A function, a namespace or a loop.
class Object : public Value::Shared {
 public:
  virtual ~Object() = default;
  [[nodiscard]] virtual Value attribute(std::string_view name) const { return Value::undefined(name); }
  [[nodiscard]] virtual bool callable() const { return false; }
  virtual Value call(Arguments& arguments);
};

class Arguments {
 public:
  Items positional;
  std::vector<std::pair<std::string, Value>> named;

  [[nodiscard]] size_t weight() const;
  /// Removes a named argument. Undefined if there is none.
  Value take(std::string_view name);
  /// The arguments for these parameters, undefined where none is given. Throws if any is left over.
  template <class... Names>
  std::array<Value, sizeof...(Names)> bind(Names... names) {
    std::array<Value, sizeof...(Names)> values;
    bind_to(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }

 private:
  void bind_to(std::span<const std::string_view> names, std::span<Value> values);
};

}  // namespace bitmill::jinja
