// Python's rules, except that integers have 128 bits and overflow is an error.
#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/limits.h"
#include "text/jinja/methods.h"
#include "text/jinja/needle.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

constexpr Integer kMaxInteger = Integer{1} << 125;  // so that a sum of two fits

Integer checked(Integer value) {
  if (value > kMaxInteger || value < -kMaxInteger) reject("an integer is too large");
  return value;
}

Integer multiply(Integer a, Integer b) {
  truncate(static_cast<double>(a) * static_cast<double>(b));
  return checked(a * b);
}

Integer power(Integer base, Integer exponent) {
  if (exponent == 0) return 1;
  const Integer half = power(base, exponent / 2);
  return multiply(multiply(half, half), exponent % 2 == 0 ? 1 : base);
}

Value integer_arithmetic(std::string_view op, Integer a, Integer b) {
  if (op == "+") return checked(a + b);
  if (op == "-") return checked(a - b);
  if (op == "*") return multiply(a, b);
  if (op == "**") return power(a, b);
  const Integer quotient = a / b - static_cast<int>(a % b != 0 && (a < 0) != (b < 0));
  return op == "//" ? quotient : a - quotient * b;
}

Value real_arithmetic(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "**") return std::pow(a, b);
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == "%" ? rest : std::round((a - rest) / b);
}

Value concatenate(const Value& a, const Value& b) {
  if (a.is(Type::string)) {
    const MarkedText& second = b.text();
    const bool markup = a.is_markup() || b.is_markup();
    MarkedText text = markup ? escape(a) : a.text();
    text.append(markup ? escape(b) : second);
    return {std::move(text), markup};
  }
  if (a.type() != b.type()) b.reject_as(fmt::format("a {}", a.type_name()));
  Items items = a.items();
  items.insert(items.end(), b.items().begin(), b.items().end());
  return Value::list(std::move(items), a.type());
}

Value repeat(const Value& value, Integer times) {
  const auto count = static_cast<size_t>(std::clamp<Integer>(times, 0, value.truthy() ? kMaxBytes + 1 : 0));
  check_bytes(value.weight() * count);
  if (value.is(Type::string)) {
    MarkedText text;
    for (size_t i = 0; i < count; ++i) text.append(value.text());
    return text;
  }
  Items items;
  for (size_t i = 0; i < count; ++i) items.insert(items.end(), value.items().begin(), value.items().end());
  return Value::list(std::move(items), value.type());
}

bool indexable(const Value& value) { return value.is(Type::string) || value.is_sequence(); }

/// A message that spells a marker does not equal the template's own.
bool equal(const Value& a, const Value& b) {
  if (a != b) return false;
  return !a.is(Type::string) || (Needle(a.text()).is_at(b.text(), 0) && Needle(b.text()).is_at(a.text(), 0));
}

bool contains(const Value& container, const Value& part) {
  if (container.is(Type::string)) return Needle(part.text()).find_in(container.text()) != std::string_view::npos;
  if (container.is(Type::dict)) return container.find(part) != nullptr;
  const Items items = container.iterate();
  return std::ranges::any_of(items, [&](const Value& item) { return equal(item, part); });
}

/// The characters [begin, end).
MarkedText characters(const MarkedText& text, Integer begin, Integer end) {
  size_t from = 0;
  for (Integer i = 0; i < begin; ++i) unicode::next(text.str(), from);
  size_t to = from;
  for (Integer i = begin; i < end; ++i) unicode::next(text.str(), to);
  return text.slice(from, to);
}

}  // namespace

Value arithmetic(std::string_view op, const Value& a, const Value& b) {
  if (op == "~") return concatenate(to_text(a), to_text(b));
  if (op == "+" && indexable(a)) return concatenate(a, b);
  if (op == "*" && indexable(a)) return repeat(a, b.integer());
  if (op == "*" && indexable(b)) return repeat(b, a.integer());
  if (op == "%" && a.is(Type::string)) return format_percent(a.text(), b);
  const double left = a.real();
  const double right = b.real();
  if (right == 0 && (op[0] == '/' || op == "%")) reject("division by zero");
  const bool exact = a.is_integer() && b.is_integer() && op != "/" && (op != "**" || right >= 0);
  return exact ? integer_arithmetic(op, checked(a.integer()), checked(b.integer())) : real_arithmetic(op, left, right);
}

bool relation(std::string_view op, const Value& a, const Value& b) {
  if (op == "==" || op == "!=") return equal(a, b) == (op == "==");
  if (op.ends_with("in")) return contains(b, a) == (op == "in");
  const std::partial_ordering order = compare(a, b);
  if (order == 0) return op.ends_with('=');
  return op[0] == '<' ? order < 0 : order > 0;
}

Value get_attribute(const Value& object, const Value& name) {
  if (std::optional<Value> method = find_method(object, name.str())) return *std::move(method);
  return get_item(object, name);
}

Value get_item(const Value& object, const Value& key) {
  if (!object.defined()) object.reject_as("something with attributes");
  if (object.is(Type::dict) && !key.is(Type::list) && !key.is(Type::dict)) {
    if (const Value* value = object.find(key)) return *value;
  }
  if (key.is(Type::string)) {
    if (object.is(Type::object)) return object.object().attribute(key.str());
    if (std::optional<Value> method = find_method(object, key.str())) return *std::move(method);
    return Value::undefined(key.str());
  }
  if (!key.is_integer()) return {};
  const Integer length = indexable(object) ? object.length() : 0;
  const Integer index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return Value::undefined(fmt::format("[{}]", key.integer()));
  return object.is_sequence() ? object.items()[static_cast<size_t>(index)]
                              : characters(object.text(), index, index + 1);
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!indexable(object)) object.reject_as("a string or a list");
  const Integer length = object.length();
  const Integer stride = step.is(Type::none) ? 1 : checked(step.integer());
  if (stride == 0) reject("a slice's step cannot be zero");
  const Integer low = stride < 0 ? -1 : 0;
  const Integer high = length + low;
  const auto resolve = [&](const Value& bound, Integer fallback) {
    if (bound.is(Type::none)) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), low, high);
  };
  const Integer begin = resolve(start, stride < 0 ? high : low);
  const Integer end = resolve(stop, stride < 0 ? low : high);
  if (object.is(Type::string) && stride == 1) return characters(object.text(), begin, end);
  const Items all = object.iterate();
  Items picked;
  for (Integer i = begin; stride < 0 ? i > end : i < end; i += stride) picked.push_back(all[static_cast<size_t>(i)]);
  return object.is_sequence() ? Value::list(std::move(picked), object.type()) : join({}, picked);
}

}  // namespace bitmill::jinja
