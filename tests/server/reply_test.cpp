// Replies and stop strings, with the text split at every position.
#include <gtest/gtest.h>

#include <ostream>
#include <random>

#include "text/reply/parser.h"
#include "text/reply/stop_strings.h"

namespace bitmill {

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "]";
  for (const ToolCall& call : reply.calls) *out << " call " << call.name << call.arguments;
}

namespace {

ReplyFormat with_tools(CallForm form) {
  return {.calls = form, .tools = {{"weather", {{"city", false}, {"zip", false}, {"note", true}}}, {"now"}}};
}

Reply parse(const ReplyFormat& format, const std::vector<std::string_view>& pieces) {
  ReplyParser parser(format);
  Reply reply;
  for (const std::string_view piece : pieces) parser.push(piece, reply);
  parser.finish(reply);
  return reply;
}

std::vector<std::string_view> bytes_of(std::string_view text) {
  std::vector<std::string_view> bytes;
  for (size_t at = 0; at < text.size(); ++at) bytes.push_back(text.substr(at, 1));
  return bytes;
}

void expect_reply(const ReplyFormat& format, std::string_view text, const Reply& expected) {
  for (size_t at = 0; at <= text.size(); ++at) {
    ASSERT_EQ(parse(format, {text.substr(0, at), text.substr(at)}), expected) << text << "\nsplit at " << at;
  }
  EXPECT_EQ(parse(format, bytes_of(text)), expected) << text << "\nbyte by byte";
}

void expect_content(const ReplyFormat& format, const std::string& text) { expect_reply(format, text, {"", text}); }

TEST(Reply, PlainTextIsUntouched) {
  for (const CallForm form : {CallForm::none, CallForm::tagged, CallForm::llama3, CallForm::gemma4}) {
    for (const char* text : {"", " \n", " a < b <tool \n", "<thin", "say <think>x</think>", "{\"a\": 1} <|", "{"}) {
      expect_content(with_tools(form), text);
    }
  }
  expect_content({}, R"(<tool_call>{"name": "now"}</tool_call>)");
}

TEST(Reply, TextIsGivenAsSoonAsItIsCertain) {
  const ReplyFormat format = with_tools(CallForm::tagged);
  ReplyParser parser(format);
  Reply reply;
  parser.push("<think>\nso </th", reply);
  EXPECT_EQ(reply, Reply{"so"});
  parser.push("ink>\n\nLook <tool", reply);
  EXPECT_EQ(reply, (Reply{"so", "Look"}));
  parser.push(R"(_call>{"name": "now"}</tool_call>)", reply);
  EXPECT_EQ(reply, (Reply{"so", "Look", {{"now", "{}"}}}));
}

TEST(Reply, ReasoningIsSplitFromTheAnswer) {
  expect_reply({}, "\n<think>\nfirst\n\n</t then\n</think>\n\nSo: </think>\n", {"first\n\n</t then", "So: </think>\n"});
  expect_reply({}, "<think>\n\n</think>\n\nYes", {"", "Yes"});
  expect_reply({}, "<think>cut off </thi", {"cut off </thi"});
  expect_reply({}, "<|channel>thought\nhm\n<channel|>Yes", {"hm", "Yes"});
  expect_reply({.reasoning_end = "</think>"}, "hm\n</think>\n\nYes", {"hm", "Yes"});
}

TEST(Reply, OnlyTheTemplateOpensReasoningInThePrompt) {
  EXPECT_EQ(reasoning_end_after(MarkedText("assistant\n<think>\n")), "</think>");
  EXPECT_EQ(reasoning_end_after(MarkedText("model\n<|channel>thought\n")), "<channel|>");
  EXPECT_EQ(reasoning_end_after(MarkedText("<think>\n\n</think>\n\n")), "");
  EXPECT_EQ(reasoning_end_after(MarkedText("<think>", /*marked=*/true)), "");
}

TEST(Reply, QwenAndHermesCallInJson) {
  const ReplyFormat format = with_tools(CallForm::tagged);
  expect_reply(
      format,
      "<think>hm</think>\nLet me look.\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"z\": [1], \"city\": "
      "\"Zürich\"}}\n</tool_call>\n<tool_call>\n{\"arguments\": \"{}\", \"name\": \"now\"}\n</tool_call>\n",
      {"hm", "Let me look.", {{"weather", R"({"z":[1],"city":"Zürich"})"}, {"now", "{}"}}});
  expect_reply(format, R"(<tool_call>{"name": "f", "arguments": {"s": "\"</tool_call>"}}</tool_call> Done.)",
               {"", "Done.", {{"f", R"({"s":"\"</tool_call>"})"}}});
  expect_reply(format, "A\n<tool_call>{\"name\": \"now\"}</tool_call>\nB", {"", "A\nB", {{"now", "{}"}}});
  expect_reply(format, "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n", {"", "", {{"now", "{}"}}});
}

TEST(Reply, QwenCoderCallsInXmlWithTypesFromTheSchema) {
  const auto parameter = [](const std::string& name, const std::string& value) {
    return "<parameter=" + name + ">\n" + value + "\n</parameter>\n";
  };
  expect_reply(with_tools(CallForm::tagged),
               "<tool_call>\n<function=weather>\n" + parameter("city", "  two\n</tool_call>\n") +
                   parameter("zip", "8001") + parameter("note", "None") + parameter("days", "3") +
                   parameter("hot", "True") + parameter("at", R"({"h": [1, 2]})") + parameter("unit", "deg C") +
                   "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
               {.calls = {{"weather", R"({"city":"  two\n</tool_call>\n","zip":"8001","note":null,"days":3,"hot":true,)"
                                      R"("at":{"h":[1,2]},"unit":"deg C"})"},
                          {"now", "{}"}}});
}

TEST(Reply, Llama3CallsInBareJson) {
  const ReplyFormat format = with_tools(CallForm::llama3);
  const std::string text = R"({"name": "weather", "parameters": {"city": "a}\"b"}})";
  const ToolCall call{"weather", R"({"city":"a}\"b"})"};
  expect_reply(format, text, {.calls = {call}});
  expect_reply(format, "<|python_tag|>" + text + R"(; {"type": "function", "name": "now"};)",
               {.calls = {call, {"now", "{}"}}});
  expect_reply(format, "Wait. <|python_tag|>" + text + "\n", {"", "Wait.", {call}});
  expect_content(format, R"({"name": "Ada", "parameters": {}})");
  expect_content(format, "For example " + text);
  expect_content(format, text.substr(0, text.size() - 1));
}

TEST(Reply, Gemma4CallsInItsOwnNotation) {
  expect_reply(
      with_tools(CallForm::gemma4),
      "<|channel>thought\nhm<channel|><|tool_call>call:weather{at:{<|\"|>h<|\"|>:[1,-2.5,[]],none:{}},"
      "city:<|\"|>a\"},\n<tool_call|><|\"|>, hot: true}<tool_call|><|tool_call>call:now{}<tool_call|>",
      {"hm",
       "",
       {{"weather", R"({"at":{"h":[1,-2.5,[]],"none":{}},"city":"a\"},\n<tool_call|>","hot":true})"}, {"now", "{}"}}});
}

TEST(Reply, AMalformedCallStaysInTheContent) {
  for (const char* body : {"", "{", R"({"name": 3})", R"({"name": "f", "arguments": [1]})", R"({"name": "f", "x": 1})",
                           "<function=f>", "<function=></function>", "<function=f><parameter=x>1</function>"}) {
    expect_content(with_tools(CallForm::tagged), std::string("See \n<tool_call>") + body + "</tool_call> here\n");
  }
  for (const char* body : {"f{}", "call:f{x}", "call:f{x:1", "call:f{x:[1}}", "call:f{x:<|\"|>a}", "call:f{}{}"}) {
    expect_content(with_tools(CallForm::gemma4), std::string("<|tool_call>") + body + "<tool_call|>");
  }
  const std::string deep = "<|tool_call>call:f{x:" + std::string(100'000, '[') + "<tool_call|>";
  EXPECT_EQ(parse(with_tools(CallForm::gemma4), {deep}).content, deep);
  expect_reply(with_tools(CallForm::tagged), R"(<tool_call>?</tool_call><tool_call>{"name": "now"}</tool_call>)",
               {"", "<tool_call>?</tool_call>", {{"now", "{}"}}});
}

TEST(Reply, ASingleCallEndsTheReply) {
  ReplyFormat format = with_tools(CallForm::tagged);
  format.single_call = true;
  expect_reply(format, R"(<tool_call>{"name": "a"}</tool_call> and <tool_call>{"name": "b"}</tool_call>)",
               {.calls = {{"a", "{}"}}});
}

TEST(Reply, RandomMarkupParsesTheSameHoweverItIsSplit) {
  const std::vector<std::string> words = {"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<|tool_call>",
                                          "<tool_call|>",
                                          "<|python_tag|>",
                                          " ",
                                          "\n",
                                          "a",
                                          "<",
                                          "call:now{}",
                                          "\"",
                                          "{",
                                          R"({"name": "now"})",
                                          "<|\"|>",
                                          "}",
                                          ";"};
  std::mt19937 random(1);
  for (const CallForm form : {CallForm::tagged, CallForm::llama3, CallForm::gemma4}) {
    const ReplyFormat format = with_tools(form);
    size_t calls = 0;
    for (int trial = 0; trial < 4000; ++trial) {
      std::string text;
      for (size_t count = random() % 12; count > 0; --count) text += words[random() % words.size()];
      const Reply whole = parse(format, {text});
      ASSERT_EQ(parse(format, bytes_of(text)), whole) << text;
      calls += whole.calls.size();
    }
    EXPECT_GT(calls, 0);
  }
}

TEST(StopStrings, CutBeforeTheFirstToEndHoweverTheTextIsSplit) {
  std::mt19937 random(1);
  const auto word = [&](size_t length) {
    std::string text;
    while (text.size() < length) text += "abc"[random() % 3];
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<std::string> stops = {word(2 + random() % 4), word(2 + random() % 4)};
    const std::string text = word(16);
    size_t cut = text.size();
    for (size_t end = 1; end <= text.size() && cut == text.size(); ++end) {
      for (const std::string& stop : stops) {
        if (text.substr(0, end).ends_with(stop)) cut = std::min(cut, end - stop.size());
      }
    }
    for (size_t width = 1; width <= text.size(); ++width) {
      StopStrings filter(stops);
      std::string given;
      for (size_t at = 0; at < text.size(); at += width) given += filter.push(text.substr(at, width));
      ASSERT_EQ(given + filter.finish(), text.substr(0, cut)) << text << " " << stops[0] << " " << stops[1];
      ASSERT_EQ(filter.stopped(), cut < text.size());
    }
  }
}

TEST(StopStrings, HoldBackOnlyWhatMayBeginOne) {
  const std::vector<std::string> stops = {"END"};
  StopStrings filter(stops);
  EXPECT_EQ(filter.push("an EN"), "an ");
  EXPECT_EQ(filter.push("TRY"), "ENTRY");
}

}  // namespace
}  // namespace bitmill
