// The Jinja interpreter. The input is a template, and its variables are always the same.
#include "fuzz/harness/target.h"
#include "text/jinja/render.h"
#include "text/unicode.h"

namespace bitmill::fuzz {
namespace {

using jinja::Value;

Value marked(const char* text) { return MarkedText(text, /*marked=*/true); }

Value make_variables() {
  const auto number = Value::count;
  const auto person = [&](const char* name, size_t age) {
    return Value::dict({{"name", marked(name)}, {"age", number(age)}});
  };
  const auto say = [](const char* role, const char* text) {
    return Value::dict({{"role", role}, {"content", marked(text)}});
  };
  const Value nested = Value::dict({{marked("k"), marked("it's \"q\"\n\u2028🌾")}});
  return Value::dict({
      {"s", marked(" Héllo, wörld of <mills> ")},
      {"n", Value::list({number(3), number(1), number(2), number(1)})},
      {"d", Value::dict({{"z", number(1)}, {"a", Value::list({1.0, Value::none(), true})}, {"É", nested}})},
      {"people", Value::list({person("bo", 7), person("Al", 9), person("cy", 7)})},
      {"messages", Value::list({say("system", "Be brief.\n"), say("user", "Grind 小麦\r\n\r\nplease ")})},
  });
}

}  // namespace

void test_input(std::string_view input) {
  static const Value variables = make_variables();
  expect(unicode::is_valid(jinja::render(jinja::parse(input), variables).str()), "a prompt is UTF-8");
}

}  // namespace bitmill::fuzz
