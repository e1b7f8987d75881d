// The tests and the global functions. The filters are in filters.cpp.
#include "text/jinja/builtins.h"

#include <ctime>

#include "base/fuzzing.h"
#include "text/jinja/methods.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace bitmill::jinja {
namespace {

using In = const Value&;
using Args = Arguments&;

constexpr size_t kMaxRange = kFuzzing ? 2000 : 100'000;  // as in Jinja's sandbox

Value operand(Args args) { return args.bind("other")[0]; }

bool leaves(In in, const Value& divisor, size_t remainder) {
  return arithmetic("%", in, divisor) == Value::count(remainder);
}

bool string_test(In in, const char* method, Args args) {
  return find_method(to_text(in), method)->object().call(args).truthy();
}

template <char... kOperator>
bool related(In in, Args args) {
  return relation(std::string{kOperator...}, in, operand(args));
}

constexpr std::pair<std::string_view, Test> kTests[] = {
    {"defined", [](In in, Args) { return in.defined(); }},
    {"undefined", [](In in, Args) { return !in.defined(); }},
    {"none", [](In in, Args) { return in.is(Type::none); }},
    {"boolean", [](In in, Args) { return in.is(Type::boolean); }},
    {"true", [](In in, Args) { return in.same_as(true); }},
    {"false", [](In in, Args) { return in.same_as(false); }},
    {"integer", [](In in, Args) { return in.is(Type::integer) || !in.long_digits().empty(); }},
    {"float", [](In in, Args) { return in.is(Type::real) && in.long_digits().empty(); }},
    {"number", [](In in, Args) { return in.is_number(); }},
    {"string", [](In in, Args) { return in.is(Type::string); }},
    {"mapping", [](In in, Args) { return in.is(Type::dict); }},
    // An undefined value passes these three in Jinja too.
    {"sequence",
     [](In in, Args) { return !in.defined() || in.is(Type::string) || in.is(Type::dict) || in.is_sequence(); }},
    {"iterable", [](In in, Args) { return !in.defined() || (in.type() >= Type::string && in.type() <= Type::dict); }},
    {"callable", [](In in, Args) { return !in.defined() || (in.is(Type::object) && in.object().callable()); }},
    {"escaped", [](In in, Args) { return in.is_markup(); }},
    {"lower", [](In in, Args args) { return string_test(in, "islower", args); }},
    {"upper", [](In in, Args args) { return string_test(in, "isupper", args); }},
    {"even", [](In in, Args) { return leaves(in, Value::count(2), 0); }},
    {"odd", [](In in, Args) { return leaves(in, Value::count(2), 1); }},
    {"divisibleby", [](In in, Args args) { return leaves(in, operand(args), 0); }},
    {"sameas", [](In in, Args args) { return in.same_as(operand(args)); }},
    {"in", related<'i', 'n'>},
    {"==", related<'=', '='>},
    {"!=", related<'!', '='>},
    {"<", related<'<'>},
    {"<=", related<'<', '='>},
    {">", related<'>'>},
    {">=", related<'>', '='>},
};

constexpr std::pair<std::string_view, std::string_view> kTestAliases[] = {
    {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"}, {"lessthan", "<"},
    {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}};

Value range(Args args) {
  const auto [first, second, third] = args.bind("start", "stop", "step");
  const bool from_zero = args.positional.size() < 2;
  const Integer stop = (from_zero ? first : second).integer();
  const Integer step = third.defined() ? third.integer() : 1;
  if (step == 0) reject("a range's step cannot be zero");
  Items items;
  for (Integer i = from_zero ? 0 : first.integer(); step > 0 ? i < stop : i > stop; i += step) {
    if (items.size() == kMaxRange) reject("a range is over the limit of {} items", kMaxRange);
    items.emplace_back(i);
  }
  return Value::list(std::move(items));
}

Value strftime_now(Args args) {
  const MarkedText format = args.bind("format")[0].text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> buffer{};
  const size_t length = std::strftime(buffer.data(), buffer.size(), format.str().c_str(), &local);
  if (length == 0 && format.size() > 0) reject("the time format is too long");
  return MarkedText(std::string(buffer.data(), length), format.has_marks());
}

Value raise_exception(Args args) { reject("{}", to_text(args.bind("message")[0]).str()); }

}  // namespace

Test find_test(std::string_view name) {
  for (const auto& [alias, meaning] : kTestAliases) {
    if (alias == name) name = meaning;
  }
  for (const auto& [known, test] : kTests) {
    if (known == name) return test;
  }
  fail(ErrorKind::unsupported, "the test '{}' is not supported", name);
}

Value find_global(std::string_view name) {
  if (name == "range") return Value::function(range);
  if (name == "dict") return Value::function([](Args args) { return Value::dict(entries_from(args)); });
  if (name == "strftime_now") return Value::function(strftime_now);
  if (name == "raise_exception") return Value::function(raise_exception);
  return Value::undefined(name);
}

Entries entries_from(Arguments& arguments) {
  if (arguments.positional.size() > 1) reject("expected at most one dict before the named arguments");
  Entries entries;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : source.is(Type::dict) ? pairs_of(source) : source.iterate()) {
      if (pair.items().size() != 2) reject("expected pairs of a key and a value");
      entries.emplace_back(pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) entries.emplace_back(MarkedText(name), value);
  return entries;
}

}  // namespace bitmill::jinja
