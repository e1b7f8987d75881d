// One table for each type.
#include "text/jinja/methods.h"

#include <algorithm>

#include "text/jinja/needle.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

using Self = const Value&;
using Args = Arguments&;

struct Method {
  std::string_view name;
  Value (*body)(Self self, Args args);
};

template <bool kLeft, bool kRight>
Value strip_method(Self self, Args args) {
  return strip(self.text(), args.bind("chars")[0], kLeft, kRight);
}

template <Case kTo>
Value case_method(Self self, Args args) {
  args.bind();
  return change_case(self.text(), kTo);
}

template <bool kFromRight>
Value split_method(Self self, Args args) {
  const auto [separator, limit] = args.bind("sep", "maxsplit");
  return Value::list((kFromRight ? rsplit : split)(self.text(), separator, limit));
}

template <bool kFromRight>
Value partition(Self self, Args args) {
  const Value separator = args.bind("sep")[0].text();
  const Items parts = (kFromRight ? rsplit : split)(self.text(), separator, Value::count(1));
  if (parts.size() == 2) return Value::list({parts[0], separator, parts[1]}, Type::tuple);
  return Value::list(kFromRight ? Items{"", "", self} : Items{self, "", ""}, Type::tuple);
}

Value slice_of(Self self, const Value& start, const Value& end) {
  if (!start.present() && !end.present()) return self;
  return get_slice(self, start.present() ? start : Value::none(), end.present() ? end : Value::none(), Value::none());
}

bool is_affix(Self self, const Value& affix, bool at_end) {
  return Needle(affix.text()).is_at(self.text(), at_end ? self.str().size() - affix.str().size() : 0);
}

template <bool kAtEnd>
Value has_affix(Self self, Args args) {
  const auto [affixes, start, end] = args.bind("affix", "start", "end");
  const Value part = slice_of(self, start, end);
  return std::ranges::any_of(affixes.is(Type::tuple) ? affixes.items() : Items{affixes},
                             [&](const Value& affix) { return is_affix(part, affix, kAtEnd); });
}

template <bool kAtEnd>
Value remove_affix(Self self, Args args) {
  const Value affix = args.bind("affix")[0];
  if (!is_affix(self, affix, kAtEnd)) return self;
  return kAtEnd ? self.text().slice(0, self.str().size() - affix.str().size()) : self.text().slice(affix.str().size());
}

template <bool kFromRight, bool kRequired>
Value search(Self self, Args args) {
  const auto [part, start, end] = args.bind("sub", "start", "end");
  const Value within = slice_of(self, start, end);
  const size_t skipped = self.length() - slice_of(self, start, {}).length();
  if (part.str().empty()) return Value::count(skipped + (kFromRight ? within.length() : 0));
  const Items sides = (kFromRight ? rsplit : split)(within.text(), part, Value::count(1));
  if (sides.size() == 2) return Value::count(skipped + sides[0].length());
  if (kRequired) reject("substring not found");
  return Integer{-1};
}

bool in_category(char32_t code, std::string_view prefix) { return unicode::category(code).starts_with(prefix); }

Value all_characters(Self self, bool (*accepts)(char32_t)) {
  return self.truthy() && unicode::skip(self.str(), 0, accepts) == self.str().size();
}

Value is_case(Self self, Case is, Case other) {
  return change_case(self.text(), is).str() == self.str() && change_case(self.text(), other).str() != self.str();
}

constexpr Method kStringMethods[] = {
    {"strip", strip_method<true, true>},
    {"lstrip", strip_method<true, false>},
    {"rstrip", strip_method<false, true>},
    {"split", split_method<false>},
    {"rsplit", split_method<true>},
    {"partition", partition<false>},
    {"rpartition", partition<true>},
    {"startswith", has_affix<false>},
    {"endswith", has_affix<true>},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"find", search<false, false>},
    {"rfind", search<true, false>},
    {"index", search<false, true>},
    {"rindex", search<true, true>},
    {"lower", case_method<Case::lower>},
    {"upper", case_method<Case::upper>},
    {"capitalize", case_method<Case::capitalize>},
    {"title", case_method<Case::title_method>},
    {"islower", [](Self self, Args) { return is_case(self, Case::lower, Case::upper); }},
    {"isupper", [](Self self, Args) { return is_case(self, Case::upper, Case::lower); }},
    {"isspace", [](Self self, Args) { return all_characters(self, is_space); }},
    {"isdigit", [](Self self, Args) { return all_characters(self, [](char32_t c) { return in_category(c, "Nd"); }); }},
    {"isalpha", [](Self self, Args) { return all_characters(self, [](char32_t c) { return in_category(c, "L"); }); }},
    {"isalnum",
     [](Self self, Args) {
       return all_characters(self, [](char32_t c) { return in_category(c, "L") || in_category(c, "N"); });
     }},
    {"splitlines",
     [](Self self, Args args) { return Value::list(split_lines(self.text(), args.bind("keepends")[0].truthy())); }},
    {"count",
     [](Self self, Args args) {
       const Value part = args.bind("sub")[0].text();
       return Value::count(part.truthy() ? split(self.text(), part).size() - 1 : self.length() + 1);
     }},
    {"join", [](Self self, Args args) -> Value { return join(self.text(), args.bind("iterable")[0].iterate()); }},
    {"format", [](Self self, Args args) -> Value { return format_braces(self.text(), args); }},
    {"replace",
     [](Self self, Args args) -> Value {
       const auto [from, to, limit] = args.bind("old", "new", "count");
       return replace(self.text(), from.text(), to.text(), limit);
     }},
};

constexpr Method kListMethods[] = {
    {"copy", [](Self self, Args) { return self; }},
    {"count",
     [](Self self, Args args) {
       return Value::count(std::count(self.items().begin(), self.items().end(), args.bind("value")[0]));
     }},
    {"index",
     [](Self self, Args args) {
       const auto found = std::find(self.items().begin(), self.items().end(), args.bind("value")[0]);
       if (found == self.items().end()) reject("the value is not in the list");
       return Value::count(found - self.items().begin());
     }},
};

constexpr Method kDictMethods[] = {
    {"copy", [](Self self, Args) { return self; }},
    {"items", [](Self self, Args) { return Value::list(pairs_of(self), Type::view); }},
    {"keys", [](Self self, Args) { return Value::list(self.iterate(), Type::view); }},
    {"values",
     [](Self self, Args) {
       Items values;
       for (const auto& entry : self.entries()) values.push_back(entry.second);
       return Value::list(std::move(values), Type::view);
     }},
    {"get",
     [](Self self, Args args) {
       const Value* found = self.find(args.bind("key", "default")[0]);
       if (found != nullptr) return *found;
       return args.positional.size() > 1 ? args.positional[1] : Value::none();
     }},
};

constexpr std::array<std::string_view, 5> kDictMutators = {"clear", "pop", "popitem", "setdefault", "update"};

std::span<const Method> methods_of(const Value& self) {
  if (self.is(Type::string)) return kStringMethods;
  if (self.is(Type::dict)) return kDictMethods;
  return self.is_sequence() ? kListMethods : std::span<const Method>();
}

}  // namespace

std::optional<Value> find_method(const Value& self, std::string_view name) {
  if (self.is(Type::dict) && std::ranges::count(kDictMutators, name) > 0) return Value::undefined(name);
  for (const Method& method : methods_of(self)) {
    if (method.name == name)
      return Value::function([self, &method](Args args) { return method.body(self, args); }, self);
  }
  return std::nullopt;
}

Items pairs_of(const Value& dict) {
  Items pairs;
  for (const auto& [key, value] : dict.entries()) pairs.push_back(Value::list({key, value}, Type::tuple));
  return pairs;
}

}  // namespace bitmill::jinja
