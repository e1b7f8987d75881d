// The filters. Parameters have Jinja's names, since templates may pass them by name.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <list>
#include <set>

#include "text/jinja/builtins.h"
#include "text/jinja/methods.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace bitmill::jinja {
namespace {

using In = const Value&;
using Args = Arguments&;

Value or_else(const Value& value, const Value& fallback) { return value.defined() ? value : fallback; }

/// Follows a path such as "function.name" or "calls.0", if there is one.
Value follow(Value item, const Value& path) {
  if (!path.is(Type::string)) return path.present() ? get_item(item, path) : item;
  for (const Value& part : split(path.text(), ".")) {
    size_t index = 0;
    const char* end = part.str().data() + part.str().size();
    const bool numeric = part.truthy() && std::from_chars(part.str().data(), end, index).ptr == end;
    item = get_item(item, numeric ? Value::count(index) : part);
  }
  return item;
}

Value sort_key(const Value& item, const Value& case_sensitive, const Value& path) {
  const Value key = follow(item, path);
  return key.is(Type::string) && !case_sensitive.truthy() ? change_case(key.text(), Case::lower) : key;
}

Value sorted(const Items& items, const Value& reverse, const Value& case_sensitive, const Value& path) {
  std::list<std::pair<Value, Value>> keyed;  // its sort is stable, and safe with keys such as NaN
  for (const Value& item : items) keyed.emplace_back(sort_key(item, case_sensitive, path), item);
  keyed.sort([&](const auto& a, const auto& b) { return relation(reverse.truthy() ? ">" : "<", a.first, b.first); });
  Items result;
  for (const auto& entry : keyed) result.push_back(entry.second);
  return Value::list(std::move(result));
}

Value sort(In in, Args args) {
  const auto [reverse, case_sensitive, path] = args.bind("reverse", "case_sensitive", "attribute");
  return sorted(in.iterate(), reverse, case_sensitive, path);
}

Value dictsort(In in, Args args) {
  const auto [case_sensitive, by, reverse] = args.bind("case_sensitive", "by", "reverse");
  return sorted(pairs_of(in), reverse, case_sensitive, Value::count(by == "value" ? 1 : 0));
}

template <bool kLargest>
Value extreme(In in, Args args) {
  const auto [case_sensitive, path] = args.bind("case_sensitive", "attribute");
  return get_item(sorted(in.iterate(), kLargest, case_sensitive, path), Value::count(0));
}

Value unique(In in, Args args) {
  const auto [case_sensitive, path] = args.bind("case_sensitive", "attribute");
  std::set<std::string> seen;
  Items result;
  for (const Value& item : in.iterate()) {
    const Value key = sort_key(item, case_sensitive, path);
    if (key.is(Type::list) || key.is(Type::dict)) key.reject_as("something that can be a key");
    if (seen.insert(to_repr(key.is_number() ? key.real() : key).str()).second) result.push_back(item);
  }
  return Value::list(std::move(result), Type::generator);
}

Value pop_argument(Args args) {
  if (args.positional.empty()) reject("the filter needs more arguments");
  Value first = std::move(args.positional[0]);
  args.positional.erase(args.positional.begin());
  return first;
}

Value map(In in, Args args) {
  const Value path = args.positional.empty() ? args.take("attribute") : Value();
  const Value fallback = path.defined() ? args.bind("default")[0] : Value();
  const Filter filter = path.defined() || !in.truthy() ? nullptr : find_filter(pop_argument(args).str());
  if (filter == map) reject("`map` cannot apply `map`");
  Items result = in.truthy() ? in.iterate() : Items();
  size_t weight = 0;
  for (Value& item : result) {
    Arguments own = args;
    item = filter != nullptr ? filter(item, own) : follow(item, path);
    if (!item.defined() && fallback.present()) item = fallback;
    check_bytes(weight += item.weight() + args.weight());
  }
  return Value::list(std::move(result), Type::generator);
}

template <bool kKeep, bool kByAttribute>
Value select(In in, Args args) {
  Items result;
  if (!in.truthy()) return Value::list(result, Type::generator);
  const Value path = kByAttribute ? pop_argument(args) : Value();
  const Test test = args.positional.empty() ? nullptr : find_test(pop_argument(args).str());
  size_t work = 0;
  for (const Value& item : in.iterate()) {
    Arguments own = args;
    const Value subject = follow(item, path);
    if ((test != nullptr ? test(subject, own) : subject.truthy()) == kKeep) result.push_back(item);
    check_bytes((work += args.weight() + path.weight()) / 16);
  }
  return Value::list(std::move(result), Type::generator);
}

Value join_filter(In in, Args args) {
  const auto [separator, path] = args.bind("d", "attribute");
  Items items = in.iterate();
  for (Value& item : items) item = to_text(follow(item, path));
  return join(to_text(separator), items);
}

Value sum(In in, Args args) {
  const auto [path, start] = args.bind("attribute", "start");
  Value total = or_else(start, Value::count(0));
  size_t work = 0;  // a sum of lists copies them again and again
  for (const Value& item : in.iterate()) {
    total = arithmetic("+", total, follow(item, path));
    check_bytes(work += total.weight());
  }
  return total;
}

Value reverse(In in, Args args) {
  args.bind();
  Items items = in.iterate();
  std::ranges::reverse(items);
  if (in.is(Type::string)) return join({}, items);
  return Value::list(std::move(items), in.is(Type::generator) ? Type::list : Type::generator);
}

template <int kIndex>
Value pick(In in, Args args) {
  args.bind();
  if (kIndex < 0 && in.is(Type::generator)) in.reject_as("a list");
  return get_item(in.is(Type::string) ? in : Value::list(in.iterate()), Integer{kIndex});
}

Value default_filter(In in, Args args) {
  const auto [fallback, boolean] = args.bind("default_value", "boolean");
  if (boolean.truthy() ? in.truthy() : in.defined()) return in;
  return args.positional.empty() ? or_else(fallback, "") : fallback;
}

/// A number of spaces, or the text itself.
MarkedText indentation(const Value& width) {
  return (width.is(Type::string) ? width : arithmetic("*", " ", width)).text();
}

Value indent(In in, Args args) {
  const auto [width, first, blank] = args.bind("width", "first", "blank");
  const MarkedText prefix = indentation(or_else(width, Value::count(4)));
  MarkedText text = in.text();
  text.append("\n");
  const Items lines = split_lines(text);
  MarkedText result;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) result.append("\n");
    if (i == 0 ? first.truthy() : blank.truthy() || lines[i].truthy()) result.append(prefix);
    result.append(lines[i].text());
    check_bytes(result.size());
  }
  return result;
}

Value truncate_filter(In in, Args args) {
  const auto [length, kill_words, end, leeway] = args.bind("length", "killwords", "end", "leeway");
  const Value limit = or_else(length, Value::count(255));
  const Value tail = or_else(end, "...");
  if (relation("<=", Value::count(in.length()), arithmetic("+", limit, leeway.present() ? leeway : Value::count(5))))
    return in;
  Value head = get_slice(in, Value::none(), arithmetic("-", limit, Value::count(tail.length())), Value::none());
  if (!kill_words.truthy()) head = rsplit(head.text(), " ", Value::count(1))[0];
  return arithmetic("+", head, tail);
}

Value tojson(In in, Args args) {
  const auto [ascii, width, separators, sort_keys] = args.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ascii = ascii.truthy(), .sort_keys = sort_keys.truthy()};
  if (width.present()) {
    style.indent = indentation(width).str();
    style.item_separator = ",";
  }
  if (separators.present()) {
    style.item_separator = get_item(separators, Value::count(0)).str();
    style.key_separator = get_item(separators, Value::count(1)).str();
  }
  return to_json(in, style);
}

/// Undefined if `in` is not a number, nor the text of one.
Value to_number(In in) {
  if (in.is_number()) return in;
  if (!in.defined()) in.reject_as("a number");
  if (!in.is(Type::string)) return {};
  const std::string text = strip(in.text(), {}).str();
  int64_t whole = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), whole);
  if (error == std::errc() && end == text.data() + text.size()) return Integer{whole};
  const std::optional<double> real = parse_real(text);
  return real ? *real : Value();
}

Value int_filter(In in, Args args) {
  Value fallback = or_else(args.bind("default")[0], Value::count(0));
  const Value number = to_number(in);
  if (!number.defined()) return fallback;
  return number.is_integer() ? number.integer() : truncate(number.real());
}

Value float_filter(In in, Args args) {
  const Value fallback = or_else(args.bind("default")[0], 0.0);
  const Value number = to_number(in);
  return number.defined() ? number.real() : fallback;
}

Value round_filter(In in, Args args) {
  const auto [precision, method] = args.bind("precision", "method");
  const Integer digits = or_else(precision, Value::count(0)).integer();
  if (digits < 0 || digits > 100) reject("`round` supports 0 to 100 digits");
  const double scale = std::pow(10.0, static_cast<double>(digits));
  if (method == "ceil") return std::ceil(in.real() * scale) / scale;
  if (method == "floor") return std::floor(in.real() * scale) / scale;
  if (in.is_integer()) return in.integer();
  return parse_real(fmt::format("{:.{}f}", in.real(), static_cast<int>(digits))).value_or(in.real());
}

template <Case kTo>
Value case_filter(In in, Args args) {
  args.bind();
  return change_case(to_text(in), kTo);
}

Value length(In in, Args /*args*/) { return Value::count(in.length()); }

Value escape_filter(In in, Args /*args*/) { return {escape(in), /*markup=*/true}; }

constexpr std::pair<std::string_view, Filter> kFilters[] = {
    {"abs", [](In in, Args) { return arithmetic("*", in, Integer{in.real() < 0 ? -1 : 1}); }},
    {"capitalize", case_filter<Case::capitalize>},
    {"count", length},
    {"d", default_filter},
    {"default", default_filter},
    {"dictsort", dictsort},
    {"e", escape_filter},
    {"escape", escape_filter},
    {"first", pick<0>},
    {"float", float_filter},
    {"format",
     [](In in, Args args) { return arithmetic("%", to_text(in), Value::list(args.positional, Type::tuple)); }},
    {"indent", indent},
    {"int", int_filter},
    {"items", [](In in, Args) { return Value::list(in.defined() ? pairs_of(in) : Items(), Type::generator); }},
    {"join", join_filter},
    {"last", pick<-1>},
    {"length", length},
    {"list", [](In in, Args) { return Value::list(in.iterate()); }},
    {"lower", case_filter<Case::lower>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace",
     [](In in, Args args) -> Value {
       const auto [from, to, limit] = args.bind("old", "new", "count");
       return replace(to_text(in), to_text(from), to_text(to), limit);
     }},
    {"reverse", reverse},
    {"round", round_filter},
    {"safe", [](In in, Args) { return Value(to_text(in), /*markup=*/true); }},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"string", [](In in, Args) { return in.is(Type::string) ? in : to_text(in); }},
    {"sum", sum},
    {"title", case_filter<Case::title_filter>},
    {"tojson", tojson},
    {"trim", [](In in, Args args) { return Value(strip(to_text(in), args.bind("chars")[0]), in.is_markup()); }},
    {"truncate", truncate_filter},
    {"unique", unique},
    {"upper", case_filter<Case::upper>},
};

}  // namespace

Filter find_filter(std::string_view name) {
  for (const auto& [known, filter] : kFilters) {
    if (known == name) return filter;
  }
  fail(ErrorKind::unsupported, "the filter '{}' is not supported", name);
}

}  // namespace bitmill::jinja
