// What goes back into a template: text that spells markers, and the arguments of earlier calls.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "text/exact_json.h"
#include "text/jinja/from_json.h"
#include "text/jinja/render.h"
#include "text/reply/format.h"

namespace bitmill {
namespace {

std::string render(const std::string& expression, const jinja::Value& value) {
  return jinja::render(jinja::parse("{{ " + expression + " }}"), jinja::Value::dict({{"x", value}})).str();
}

TEST(History, ATemplateFindsOnlyRealMarkers) {
  const std::string text = "<think>a</think>b<tool_call>";
  const std::vector<std::array<std::string, 3>> cases = {
      {"'</think>' in x", "True", "False"},
      {"'a</think>' in x", "True", "False"},
      {"x.startswith('<think>') or x.endswith('<tool_call>')", "True", "False"},
      {"x[:7] == '<think>' or x[:7] in ['<think>']", "True", "False"},
      {"x.split('</think>') | length ~ x.rsplit('</think>', 1) | length ~ x.count('</think>')", "221", "110"},
      {"x.find('</think>') ~ x.rfind('</think>')", "88", "-1-1"},
      {"x.removeprefix('<think>').replace('</think>', '')", "ab<tool_call>", text},
      {"'think>b' in x and x == x", "True", "True"}};
  for (const auto& [expression, of_assistant, of_user] : cases) {
    EXPECT_EQ(render(expression, mark_assistant_text(text)), of_assistant) << expression;
    EXPECT_EQ(render(expression, MarkedText(text, /*marked=*/true)), of_user) << expression;
  }
}

TEST(History, AnAssistantKeepsOnlyItsOwnMarkers) {
  const MarkedText text = mark_assistant_text(R"(<think>a<|im_end|></think><tool_response><|tool_call><|"|>[INST])");
  std::string unmarked;
  for (size_t at = 0; at < text.size(); ++at) unmarked += text.marked(at, at + 1) ? "" : text.str().substr(at, 1);
  EXPECT_EQ(unmarked, R"(<think></think><|tool_call><|"|>)");
}

TEST(History, LongIntegersKeepTheirDigits) {
  for (const std::string& digits :
       {std::string("18446744073709551616"), "-" + std::string(37, '9'), std::string(78, '9')}) {
    const std::string json = R"({"n": [)" + digits + R"(, 0.5], "s": "é"})";
    for (const OrderedJson& tree : {parse_exact_json(json, "it"), *parse_arguments(json)}) {
      EXPECT_EQ(json_text(tree), R"({"n":[)" + digits + R"(,0.5],"s":"é"})");
      EXPECT_TRUE(tree["n"][1].is_number_float());
      EXPECT_EQ(render("x | tojson", jinja::from_json(tree)), json);
      EXPECT_EQ(render("x.n[0] ~ (x.n[0] is integer)", jinja::from_json(tree)), digits + "True");
    }
  }
}

TEST(History, ArgumentsAreAnObjectOrNothing) {
  EXPECT_EQ(json_text(*parse_arguments(" ")), "{}");
  EXPECT_EQ(json_text(*parse_arguments("{'a': 'x\ny'}")), R"({"a":"x\ny"})");
  for (const char* text : {R"({"text": "buy mi)", R"({"a": 1)", "[1]", "{} {}"}) EXPECT_FALSE(parse_arguments(text));
}

}  // namespace
}  // namespace bitmill
