// The parts of a reply: reasoning, the answer and its stop strings, and where a call may stand.
#include <algorithm>
#include <ctime>
#include <random>

#include "text/replies.h"

namespace bitmill {
namespace {

constexpr std::array kForms{CallForm::tagged_json, CallForm::llama3, CallForm::gemma4, CallForm::mistral_named};
constexpr const char* kNow = R"(<tool_call>{"name": "now"}</tool_call>)";

ToolCall now() { return {"now", "{}"}; }

ReplyFormat thinking() {
  ReplyFormat format = with_tools(CallForm::tagged_xml);
  format.reasoning_end = "</think>";
  return format;
}

TEST(Reply, PlainTextIsUntouched) {
  for (const CallForm form : kForms) {
    for (const char* text : {"", " \n", " a < b <tool \n", "<thin", "say <think>x</think>", "{\"a\": 1} <|", "{",
                             "I recall: <function=now> takes {\"name\": 1}", "```\n[1]\n```\n"}) {
      expect_content(with_tools(form), text);
    }
  }
  expect_content({.calls = CallForm::tagged_json}, kNow);
  expect_content({}, "Gemma ends a thought with <channel|>.");
  expect_content({.raw = true}, " <think>a</think> b");
}

TEST(Reply, TextIsGivenAsSoonAsItIsCertain) {
  const ReplyFormat format = with_tools(CallForm::tagged_json);
  ReplyParser parser(format);
  Reply reply;
  parser.push("<think>\nso <tool_call> is </th", reply);
  EXPECT_EQ(reply, Reply{"so <tool_call> is"});
  EXPECT_TRUE(parser.in_reasoning());
  reply = {};
  parser.push("ink>\n\nLook <tool", reply);
  EXPECT_EQ(reply, (Reply{"", "Look"}));
  for (const char c : std::string_view(kNow).substr(5)) parser.push({&c, 1}, reply);
  EXPECT_EQ(reply, (Reply{"", "Look", {now()}}));
}

TEST(Reply, ReasoningIsSplitFromTheAnswer) {
  expect_reply({}, "\n<think>\nfirst\n\n</t then\n</think>\n\nSo: </think>\n", {"first\n\n</t then", "So: </think>\n"});
  expect_reply({}, "<think>\n\n</think>\n\nYes", {"", "Yes"});
  expect_reply({}, "<think>cut off </thi", {"cut off </thi"});
  expect_reply({}, "<|channel>thought\nhm\n<channel|>Yes", {"hm", "Yes"});
  expect_reply({}, "[THINK]hm[/THINK]Yes", {"hm", "Yes"});
  expect_reply(thinking(), "hm\n</think>\n\nYes", {"hm", "Yes"});
  expect_reply(thinking(), "<think>\nhm\n</think>\n</think>\nYes", {"hm", "Yes"});
}

TEST(Reply, GemmasStrayChannelMarkersGo) {
  const ReplyFormat format{.calls = CallForm::gemma4};
  expect_reply(format, "<channel|>Yes", {"", "Yes"});
  expect_reply(format, "thought\n<channel|>Yes", {"", "Yes"});
  expect_reply(format, "<|channel><channel|>Yes<channel|>.", {"", "Yes."});
  expect_reply(format, "<|channel>thought\na<|channel>thought b<channel|><|channel>thought\nc<channel|>Yes",
               {"a b\nc", "Yes"});
  expect_reply(format, "One. <|channel>thought\nhm<channel|>Two.", {"hm", "One. Two."});
}

TEST(Reply, OnlyAMarkerOpensReasoningInThePrompt) {
  EXPECT_EQ(reasoning_end_after(MarkedText("assistant\n<think>\n")), "</think>");
  EXPECT_EQ(reasoning_end_after(MarkedText("model\n<|channel>thought\n")), "<channel|>");
  EXPECT_EQ(reasoning_end_after(MarkedText("<think>\n\n</think>\n\n")), "");
  EXPECT_EQ(reasoning_end_after(MarkedText("<think>", /*marked=*/true)), "");
  EXPECT_EQ(reasoning_end_after(mark_assistant_text("<think>First I")), "</think>");
  EXPECT_EQ(reasoning_end_after(mark_assistant_text("<|channel>thought\nFirst I")), "<channel|>");
  EXPECT_EQ(reasoning_end_after(mark_assistant_text("<think>hm</think>It is")), "");
}

TEST(Reply, AContinuedMessageIsNotTrimmed) {
  expect_content({.continues = true}, " <think>x</think>\n");
  expect_reply({.reasoning_end = "</think>", .continues = true}, " add.\n</think>\n\nFour", {" add.", "Four"});
}

TEST(Reply, ACallEndsReasoningThatIsLeftOpen) {
  const std::string call = xml_call("now");
  expect_reply(thinking(), "Hm.\n\n" + call + "\n" + call + "\n", {"Hm.", "", {now(), now()}});
  expect_reply(thinking(), "Hm.\n<function=now>\n</function>", {"Hm.", "", {now()}});
  expect_reply(thinking(), xml_call("a") + " No. " + call, {xml_call("a") + " No.", "", {now()}});
  expect_reply(thinking(), call + " I wait.", {call + " I wait.", "", {now()}});
  expect_reply(with_tools(CallForm::gemma4), "<|channel>thought\nHm.<|tool_call>call:now{}<tool_call|>",
               {"Hm.", "", {now()}});
}

TEST(Reply, ACallThatIsOnlyDraftedIsIgnored) {
  const std::string draft = "Say " + xml_call("now");
  expect_reply(thinking(), draft + "\n</think>\n\nNoon.", {draft, "Noon."});
  expect_reply(thinking(), draft + "</think>", {draft});
  expect_reply(thinking(), draft, {draft}, TextEnd::cut_off);
  const std::string half = "<tool_call><function=weather><parameter=city>";
  expect_reply(thinking(), half + "</think>" + kNow, {half, "", {now()}});
}

TEST(Reply, ASingleCallEndsTheReply) {
  ReplyFormat format = with_tools(CallForm::tagged_json);
  format.single_call = true;
  expect_reply(format, kNow + std::string(R"( and <tool_call>{"name": "b"}</tool_call>)"), {.calls = {now()}});
  expect_reply(format, R"(<tool_call>[{"name": "now"}, {"name": "b"}]</tool_call>)", {.calls = {now()}});
}

TEST(Reply, StopStringsApplyToTheAnswerAlone) {
  ReplyFormat format = thinking();
  format.stops = {"Result:", "\n\n", "</tool_call>"};
  expect_reply(format, "Await Result:\n\n</think>\n\nAct \nResult: made up" + xml_call("now"),
               {"Await Result:", "Act \n"});
  expect_reply(format, "</think>Res" + xml_call("weather", xml_parameter("city", "Result:\n\n")) + "\n\n" + kNow,
               {"", "Res", {{"weather", R"({"city":"Result:\n\n"})"}, now()}});
  expect_reply(format, "</think>No Result", {"", "No Result"});
}

TEST(Reply, TellsWhichStopStringEndedItAndWhere) {
  const ReplyFormat format{.stops = {"STOP", "END"}};
  ReplyParser parser(format);
  Reply reply;
  parser.push("<think>END</think>an EN", reply);
  EXPECT_FALSE(parser.ended());
  EXPECT_EQ(parser.settled(), 21);
  parser.push("D more", reply);
  EXPECT_TRUE(parser.ended());
  EXPECT_EQ(parser.stopped(), &format.stops[1]);
  EXPECT_EQ(parser.settled(), 21);
  EXPECT_EQ(reply, (Reply{"END", "an "}));
}

TEST(Reply, RandomMarkupParsesTheSameHoweverItIsSplit) {
  std::vector<std::string> words;
  const std::string list =
      R"(<think>~</think>~<|channel>~thought~<channel|>~<tool_call>~</tool_call>~<|tool_call>~<tool_call|>~)"
      R"(<|python_tag|>~[TOOL_CALLS]~now[ARGS]~<function=weather>~</function>~<parameter=city>~<parameter=days>~)"
      R"(</parameter>~call:now{~x:~{"name": "now"}~{"name": "weather", "arguments": {"city":~<|"|>~"~'~\u~\~{~}~[~]~)"
      "<tool_call><function=weather><parameter=city>~```~ ~\n~\n~a~1~<~,~;";
  for (size_t at = 0, end = 0; end != std::string::npos; at = end + 1) {
    words.push_back(list.substr(at, (end = list.find('~', at)) - at));
  }
  std::mt19937 random(1);
  for (const CallForm form : kForms) {
    ReplyFormat format = with_tools(form);
    size_t calls = 0;
    for (int trial = 0; trial < 5000; ++trial) {
      format.reasoning_end = std::array{"", "", "</think>", "<channel|>"}[random() % 4];
      format.stops = random() % 3 == 0 ? std::vector<std::string>{"a\n", " <", "}1"} : std::vector<std::string>();
      format.single_call = random() % 8 == 0;
      format.continues = random() % 8 == 0;
      const TextEnd end = random() % 4 == 0 ? TextEnd::cut_off : TextEnd::ended;
      std::string text;
      for (size_t count = random() % 14; count > 0; --count) text += words[random() % words.size()];
      const Reply whole = parse(format, text, text.size(), end);
      ASSERT_EQ(parse(format, text, 1, end), whole) << text;
      ASSERT_EQ(parse(format, text, 2 + random() % 30, end), whole) << text;
      calls += whole.calls.size();
    }
    EXPECT_GT(calls, 10);
  }
}

/// Each of these would take minutes if any part of the reply were read once for each token.
TEST(Reply, TimeIsLinearInTheLength) {
  const std::string value = "<tool_call><function=weather><parameter=city>";
  const std::vector<std::pair<std::string, std::string>> shapes = {
      {"a", " "},
      {"<think>a", "\n"},
      {"", "<tool_call>"},
      {"<think>", kNow},
      {"", kNow},
      {R"(<tool_call>{"name": "f", "arguments": {"x": ")", "</tool_call>"},
      {value, "</parameter></tool_cal"},
      {"", value + "a\n</function>\nb"},
      {"<think>", value + "a\n</function>\nb"}};
  const ReplyFormat format = with_tools(CallForm::tagged_xml);
  for (const auto& [start, unit] : shapes) {
    std::string text = start;
    while (text.size() < 400'000) text += unit;
    const std::clock_t before = std::clock();
    parse(format, text, 4);
    parse(format, text, text.size());
    EXPECT_LT(std::clock() - before, 20 * CLOCKS_PER_SEC) << start << unit;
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
    const ReplyFormat format{.stops = {word(2 + random() % 4), word(2 + random() % 4)}, .raw = true};
    const std::string text = word(16);
    size_t cut = text.size();
    for (size_t end = 1; end <= text.size() && cut == text.size(); ++end) {
      for (const std::string& stop : format.stops) {
        if (text.substr(0, end).ends_with(stop)) cut = std::min(cut, end - stop.size());
      }
    }
    expect_reply(format, text, {"", text.substr(0, cut)});
  }
}

}  // namespace
}  // namespace bitmill
