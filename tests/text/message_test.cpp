// Replies that are a series of messages, and the forms of call that came with the same families.
#include "text/replies.h"

namespace bitmill {
namespace {

const std::string kThought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
const ToolCall kBern{"weather", R"({"city":"Bern","days":2})"};
const ToolCall kNow{"now", "{}"};

TEST(Harmony, ChannelsSayWhatAMessageIs) {
  const ReplyFormat format{.calls = CallForm::harmony};
  expect_reply(format, kThought + "<|channel|>final<|message|>Dry.", {"Hm.", "Dry."});
  expect_reply(format, kThought + kThought + "<|channel|>final <|constrain|>json<|message|>{}<|end|>",
               {"Hm.\nHm.", "{}"});
  expect_reply(format, "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>Dry.",
               {"", "Wait.\n\nDry."});
  expect_reply(format, "<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>Dry.", {"Hm.", "Dry."});
  expect_reply(format, "<|channel|>final<|message|><think>, <|end|> and to=x are text.",
               {"", "<think>, <|end|> and to=x are text."});
  expect_content(format, "today, with no header");
  const std::string whole = kThought + "<|channel|>final<|message|>";
  for (const size_t tokens :
       {kThought.find("<|end|>"), kThought.find("<|start|>"), kThought.find("assistant"), whole.size()}) {
    expect_reply(format, whole.substr(0, tokens), {"Hm.", ""}, TextEnd::cut_off);
  }
}

TEST(Harmony, StopStringsEndOnlyTheAnswer) {
  expect_reply({.calls = CallForm::harmony, .stops = {"m", "y."}}, kThought + "<|channel|>final<|message|>Dry. Yes.",
               {"Hm.", "Dr"});
}

TEST(Harmony, APromptMayEndWithinAMessage) {
  MarkedText prompt("<|start|>assistant<|channel|>analysis<|message|>");
  prompt.append("So", /*marked=*/true);
  ReplyFormat format{.reasoning_end = reasoning_end_after(prompt), .calls = CallForm::harmony, .continues = true};
  expect_reply(format, " no.<|end|><|start|>assistant<|channel|>final<|message|>Dry.", {" no.", "Dry."});
  format.reasoning_end = reasoning_end_after(MarkedText(prompt.str(), /*marked=*/true));
  expect_content(format, " to=be");
}

TEST(Harmony, ARecipientMakesACall) {
  const ReplyFormat format = with_tools(CallForm::harmony);
  const std::string arguments = R"(<|message|>{"city": "Bern", "days": "2"})";
  for (const char* header :
       {"<|channel|>commentary to=functions.weather <|constrain|>json",
        " to=functions.weather<|channel|>commentary json", "<|channel|>analysis to=weather code"}) {
    expect_reply(format, std::string(kThought).append(header).append(arguments), {"Hm.", "", {kBern}});
  }
  expect_reply(format, "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.now<|message|>",
               {"", "Wait.", {kNow}});
  expect_reply(format, " to=functions.other<|message|>{}", {"", "", {{"other", "{}"}}});
  expect_content(format, R"( to=functions.weather<|message|>{"city": "Be)", TextEnd::cut_off);
  expect_content(format, " to=functions.now<|message|>", TextEnd::cut_off);
  expect_reply(format, "<|channel|>analysis to=python<|message|>1", {"<|channel|>analysis to=python<|message|>1", ""});
  expect_content({.calls = CallForm::harmony}, " to=functions.now<|message|>{}");
}

TEST(Harmony, AnEarlierAnswerCannotStartAMessage) {
  const MarkedText text = mark_assistant_text("<|end|><|start|>");
  EXPECT_TRUE(text.marked(0, 1) && text.marked(7, 8));
}

TEST(Atem, RecipientsSayWhatAMessageIs) {
  const ReplyFormat format = with_tools(CallForm::atem);
  const std::string thought = " to=self<|message|>Hm.<|eom|><|start|>assistant";
  const auto call = [](const std::string& name, const std::string& parameters) {
    return " to=" + name + "<|message|><atem:function_calls>\n<atem:invoke name=\"" + name + "\">\n" + parameters +
           "</atem:invoke>\n</atem:function_calls>";
  };
  const auto parameter = [](const std::string& name, const std::string& value) {
    return "<atem:parameter name=\"" + name + "\">" + value + "</atem:parameter>\n";
  };
  expect_reply(format, thought + " to=user<|message|>Dry.", {"Hm.", "Dry."});
  const std::string bern = call("weather", parameter("city", "Bern") + parameter("days", "2"));
  expect_reply(format, thought + bern + "<|eom|><|start|>assistant" + call("now", ""), {"Hm.", "", {kBern, kNow}});
  expect_reply(format, call("weather", parameter("zip", " 8</atem:parameter>\n1\n")),
               {"", "", {{"weather", R"({"zip":" 8</atem:parameter>\n1\n"})"}}});
  expect_content(format, bern.substr(0, bern.find("<atem:parameter name=\"days")), TextEnd::cut_off);
}

TEST(TaggedKeys, ValuesGetTheSchemasTypes) {
  const ReplyFormat format = with_tools(CallForm::tagged_keys);
  const std::string bern =
      "<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value><arg_key>days</arg_key><arg_value>2</"
      "arg_value>";
  expect_reply(format, "Wait.\n" + bern + "</tool_call><tool_call>now\n</tool_call>", {"", "Wait.", {kBern, kNow}});
  expect_reply(format, "<tool_call>weather\n<arg_key>zip</arg_key>\n<arg_value>8001</arg_value>\n</tool_call>",
               {"", "", {{"weather", R"({"zip":"8001"})"}}});
  expect_reply(format, bern, {"", "", {kBern}});
  expect_content(format, bern, TextEnd::cut_off);
}

TEST(Pythonic, AListHoldsTheCalls) {
  const ReplyFormat format = with_tools(CallForm::pythonic);
  expect_reply(format, R"(<|tool_call_start|>[weather(city="Bern", days=2), now()]<|tool_call_end|>Wait.)",
               {"", "Wait.", {kBern, kNow}});
  expect_reply(format, "<|tool_call_start|>[weather(note=None, tags=['a)', 'b=c'],)]<|tool_call_end|>",
               {"", "", {{"weather", R"x({"note":null,"tags":["a)","b=c"]})x"}}});
  expect_content(format, "<|tool_call_start|>[weather('Bern')]<|tool_call_end|>");
  expect_content(format, "<|tool_call_start|>[weather(days=2", TextEnd::cut_off);
}

TEST(NemotronList, AListHoldsTheCalls) {
  expect_reply(
      with_tools(CallForm::nemotron_list),
      R"(<TOOLCALL>[{"name": "weather", "arguments": {"city": "Bern", "days": 2}}, {"name": "now"}]</TOOLCALL>)",
      {"", "", {kBern, kNow}});
}

}  // namespace
}  // namespace bitmill
