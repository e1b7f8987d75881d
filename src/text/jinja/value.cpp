// A container records its weight and depth when it is made, which keeps every walk over a value short and shallow.
#include "text/jinja/value.h"

#include <algorithm>
#include <unordered_map>

#include "text/jinja/deadline.h"
#include "text/jinja/limits.h"
#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

constexpr size_t kFewEntries = 16;  // a larger dict gets an index

struct String : Value::Shared {
  explicit String(MarkedText value) : text(std::move(value)) { check_bytes(weight = text.size()); }
  MarkedText text;
};

struct List : Value::Shared {
  Items items;
};

struct Dict : Value::Shared {
  [[nodiscard]] size_t place(const Value& key) const {
    if (key.is(Type::list) || key.is(Type::dict)) reject("a {} cannot be a dict's key", key.type_name());
    if (indexed && key.is(Type::string)) {
      const auto found = index.find(key.str());
      return found == index.end() ? entries.size() : found->second;
    }
    return std::ranges::find_if(entries, [&](const auto& entry) { return entry.first == key; }) - entries.begin();
  }

  Entries entries;
  bool indexed = false;
  std::unordered_map<std::string_view, size_t> index;
};

class Function : public Object {
 public:
  explicit Function(std::function<Value(Arguments&)> body) : body_(std::move(body)) {}
  [[nodiscard]] bool callable() const override { return true; }
  Value call(Arguments& arguments) override { return body_(arguments); }

 private:
  std::function<Value(Arguments&)> body_;
};

}  // namespace

void check_bytes(size_t bytes) {
  if (bytes > kMaxBytes) reject("a value or the output is over the limit of {} MiB", kMaxBytes >> 20);
  Deadline::check();
}

Integer truncate(double value) {
  if (!(value > -0x1p126 && value < 0x1p126)) reject("{} is too large for an integer", value);
  return static_cast<Integer>(value);
}

void Value::Shared::hold(const Value& part) {
  check_bytes(weight += sizeof(Value) + part.weight());
  depth = std::max(depth, part.depth() + 1);
  if (depth > kMaxValueDepth) reject("a value is nested more than {} levels deep", kMaxValueDepth);
}

Value::Value() = default;
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(Type type, Integer integer, std::shared_ptr<Shared> shared)
    : integer_(integer), shared_(std::move(shared)), type_(type) {}
Value::Value(Integer value) : Value(Type::integer, value) {}
Value::Value(double value) : real_(value), type_(Type::real) {}
Value::Value(MarkedText text, bool markup) : Value(Type::string, markup, std::make_shared<String>(std::move(text))) {}
Value::Value(const char* text) : Value(MarkedText(text)) {}
Value::Value(std::shared_ptr<Object> object) : Value(Type::object, 0, std::move(object)) {}

Value Value::none() { return {Type::none, 0}; }

Value Value::undefined(std::string_view name) {
  return {Type::undefined, 0, std::make_shared<String>(MarkedText(std::string(name.substr(0, 100))))};
}

Value Value::long_integer(std::string_view digits) {
  constexpr size_t kDigitsThatFit = 37;
  const bool negative = digits.starts_with('-');
  const std::string_view magnitude = digits.substr(negative ? 1 : 0);
  const auto sum = [&]<class Number>(Number number) {
    for (const char digit : magnitude) number = number * 10 + (digit - '0');
    return negative ? -number : number;
  };
  if (magnitude.size() <= kDigitsThatFit) return sum(Integer{0});
  Value value(sum(0.0));
  value.shared_ = std::make_shared<String>(MarkedText(std::string(digits), /*marked=*/false));
  return value;
}

std::string_view Value::long_digits() const {
  return is(Type::real) && shared_ ? static_cast<const String&>(*shared_).text.str() : std::string_view();
}

Value Value::list(Items items, Type type) {
  auto list = std::make_shared<List>();
  for (const Value& item : items) list->hold(item);
  list->items = std::move(items);
  return {type, 0, std::move(list)};
}

Value Value::dict(Entries entries) {
  auto dict = std::make_shared<Dict>();
  dict->indexed = entries.size() > kFewEntries;
  for (auto& [key, value] : entries) {
    dict->hold(key);
    dict->hold(value);
    const size_t place = dict->place(key);
    if (place < dict->entries.size()) {
      dict->entries[place].second = std::move(value);
      continue;
    }
    if (dict->indexed && key.is(Type::string)) dict->index.emplace(key.str(), place);
    if (!key.is(Type::string) && place >= 1000) reject("a dict of over 1000 entries must have strings as keys");
    dict->entries.emplace_back(std::move(key), std::move(value));
  }
  return {Type::dict, 0, std::move(dict)};
}

Value Value::function(std::function<Value(Arguments&)> body, const Value& bound) {
  const std::shared_ptr<Object> function = std::make_shared<Function>(std::move(body));
  function->hold(bound);
  return function;
}

std::string_view Value::type_name() const {
  constexpr std::array kNames = {"undefined value", "none",      "boolean",   "integer", "float", "string", "list",
                                 "tuple",           "dict view", "generator", "dict",    "object"};
  return kNames[static_cast<size_t>(type_)];
}

void Value::reject_as(std::string_view expected) const {
  if (!defined() && shared_) reject("'{}' is undefined", static_cast<const String&>(*shared_).text.str());
  reject("expected {}, found {}", expected, type_name());
}

Integer Value::integer() const {
  if (!is_integer()) reject_as("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) reject_as("a number");
  return is(Type::real) ? real_ : static_cast<double>(integer_);
}

const MarkedText& Value::text() const {
  if (!is(Type::string)) reject_as("a string");
  return static_cast<const String&>(*shared_).text;
}

const Items& Value::items() const {
  if (type_ < Type::list || type_ > Type::generator) reject_as("a list");
  return static_cast<const List&>(*shared_).items;
}

const Entries& Value::entries() const {
  if (!is(Type::dict)) reject_as("a dict");
  return static_cast<const Dict&>(*shared_).entries;
}

Object& Value::object() const {
  if (!is(Type::object)) reject_as("a function or a namespace");
  return static_cast<Object&>(*shared_);
}

const Value* Value::find(const Value& key) const {
  const Entries& all = entries();
  const size_t place = static_cast<const Dict&>(*shared_).place(key);
  return place < all.size() ? &all[place].second : nullptr;
}

bool Value::truthy() const {
  if (!present()) return false;
  if (is_number()) return real() != 0;
  if (is(Type::string)) return !str().empty();
  return is(Type::generator) || is(Type::object) || length() > 0;
}

size_t Value::length() const {
  if (!defined()) return 0;
  if (is(Type::string)) return unicode::count_characters(str());
  if (is(Type::dict)) return entries().size();
  if (!is_sequence() && !is(Type::view)) reject_as("something with a length");
  return items().size();
}

Items Value::iterate() const {
  Items result;
  if (is(Type::string)) {
    check_bytes(length() * sizeof(Value));
    for (size_t end = 0; end < str().size();) {
      const size_t begin = end;
      unicode::next(str(), end);
      result.emplace_back(text().slice(begin, end));
    }
  } else if (is(Type::dict)) {
    for (const auto& entry : entries()) result.push_back(entry.first);
  } else if (is(Type::generator)) {
    result.swap(static_cast<List&>(*shared_).items);
  } else if (defined()) {
    result = items();
  }
  return result;
}

size_t Value::weight() const { return shared_ ? shared_->weight : 0; }

int Value::depth() const { return shared_ ? shared_->depth : 0; }

bool Value::same_as(const Value& other) const {
  return type_ == other.type_ && integer_ == other.integer_ && real_ == other.real_ && shared_ == other.shared_;
}

bool operator==(const Value& a, const Value& b) {
  Deadline::check();
  if (a.is_number() && b.is_number()) return compare(a, b) == 0;
  if (a.type() != b.type()) return false;
  if (!a.present()) return true;
  if (a.is(Type::string)) return a.str() == b.str();
  if (a.is_sequence() || a.is(Type::view)) return a.items() == b.items();
  if (!a.is(Type::dict)) return a.same_as(b);
  return a.length() == b.length() && std::ranges::all_of(a.entries(), [&](const auto& entry) {
           const Value* other = b.find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

std::partial_ordering compare(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return a.integer() <=> b.integer();
  if (a.is_number()) return a.real() <=> b.real();
  if (a.is(Type::string)) return a.str() <=> b.str();
  if (!a.is_sequence()) a.reject_as("something with an order");
  if (a.type() != b.type()) b.reject_as(fmt::format("a {}", a.type_name()));
  for (size_t i = 0; i < std::min(a.length(), b.length()); ++i) {
    if (a.items()[i] != b.items()[i]) return compare(a.items()[i], b.items()[i]);
  }
  return a.length() <=> b.length();
}

Value Object::call(Arguments& /*arguments*/) { reject("this object is not a function"); }

size_t Arguments::weight() const {
  size_t sum = 0;
  for (const Value& value : positional) sum += value.weight();
  for (const auto& argument : named) sum += argument.second.weight();
  return sum;
}

Value Arguments::take(std::string_view name) {
  Deadline::check();
  const auto found = std::ranges::find_if(named, [&](const auto& argument) { return argument.first == name; });
  if (found == named.end()) return {};
  Value value = std::move(found->second);
  named.erase(found);
  return value;
}

void Arguments::bind_to(std::span<const std::string_view> names, std::span<Value> values) {
  if (positional.size() > names.size())
    reject("expected at most {} arguments, found {}", names.size(), positional.size());
  for (size_t i = 0; i < names.size(); ++i) values[i] = i < positional.size() ? positional[i] : take(names[i]);
  if (!named.empty()) reject("unexpected argument '{}'", named[0].first);
}

}  // namespace bitmill::jinja
