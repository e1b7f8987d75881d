// The calls of DeepSeek and Kimi.
#include "text/replies.h"

namespace bitmill {
namespace {

std::string deepseek_call(const std::string& head, const std::string& rest) {
  return "<｜tool▁call▁begin｜>" + head + "<｜tool▁sep｜>" + rest + "<｜tool▁call▁end｜>";
}

std::string kimi_call(const std::string& id, const std::string& arguments) {
  return "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|>" + arguments + "<|tool_call_end|>";
}

TEST(ListedCall, TheTemplateDecidesTheForm) {
  EXPECT_EQ(call_form_of("<｜tool▁calls▁begin｜>"), CallForm::deepseek);
  EXPECT_EQ(call_form_of("<｜tool▁calls▁begin｜> ```json"), CallForm::deepseek_fenced);
  EXPECT_EQ(call_form_of("<|tool_calls_section_begin|>"), CallForm::kimi);
  EXPECT_TRUE(with_tools(CallForm::kimi).has_marker("<|tool_call_argument_begin|>"));
  EXPECT_TRUE(is_reply_marker("<｜tool▁call▁end｜>"));
}

TEST(ListedCall, DeepSeekWritesItInTwoWays) {
  const std::string arguments = R"({"city": "<｜tool▁call▁end｜>", "days": "2"})";
  const Reply expected{"hm", "Wait.", {{"weather", R"({"city":"<｜tool▁call▁end｜>","days":2})"}, {"now", "{}"}}};
  const std::string start = "<think>hm</think>Wait.<｜tool▁calls▁begin｜>";
  const std::string plain = start + deepseek_call("weather", arguments) + deepseek_call("now", "{}");
  const std::string fenced = start + deepseek_call("function", "weather\n```json\n" + arguments + "\n```") + "\n" +
                             deepseek_call("function", "now\n```json\n{}\n```");
  for (const CallForm form : {CallForm::deepseek, CallForm::deepseek_fenced}) {
    for (const char* end : {"<｜tool▁calls▁end｜>", ""}) {
      expect_reply(with_tools(form), plain + end, expected);
      expect_reply(with_tools(form), fenced + end, expected);
    }
  }
}

TEST(ListedCall, KimiWritesAnId) {
  const std::string calls =
      kimi_call("functions.weather:0", R"({"city": "Bern"})") + kimi_call("functions.now:12", "{}");
  const Reply expected{"", "", {{"weather", R"({"city":"Bern"})"}, {"now", "{}"}}};
  expect_reply(with_tools(CallForm::kimi), "<|tool_calls_section_begin|>" + calls + "<|tool_calls_section_end|>",
               expected);
  expect_reply(with_tools(CallForm::kimi), calls, expected);
}

TEST(ListedCall, OneThatIsCutOffStaysText) {
  expect_content(
      with_tools(CallForm::kimi),
      R"(<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "B)",
      TextEnd::cut_off);
}

}  // namespace
}  // namespace bitmill
