// Calls to tools, as each family's template teaches them and as models really write them.
#include <nlohmann/json.hpp>
#include <random>

#include "text/exact_json.h"
#include "text/replies.h"

namespace bitmill {
namespace {

ToolCall now() { return {"now", "{}"}; }
ToolCall bern() { return {"weather", R"({"city":"Bern"})"}; }

void expect_calls(CallForm form, const std::string& text, const std::vector<ToolCall>& calls) {
  expect_reply(with_tools(form), text, {.calls = calls});
}

void expect_json_arguments(const std::string& written, const std::string& expected) {
  expect_calls(CallForm::tagged_json, R"(<tool_call>{"name": "weather", "arguments": )" + written + "}</tool_call>",
               {{"weather", expected}});
}

TEST(Call, TheTemplateDecidesTheForm) {
  EXPECT_EQ(call_form_of("<tool_call>{"), CallForm::tagged_json);
  EXPECT_EQ(call_form_of("<tool_call><function="), CallForm::tagged_xml);
  EXPECT_EQ(call_form_of("[TOOL_CALLS]["), CallForm::mistral_list);
  EXPECT_EQ(call_form_of("[TOOL_CALLS] [ARGS]"), CallForm::mistral_named);
  EXPECT_EQ(call_form_of("<|im_start|>"), CallForm::none);
}

TEST(JsonCall, StandsAmongText) {
  const ReplyFormat format = with_tools(CallForm::tagged_json);
  expect_reply(
      format,
      "<think>hm</think>\nLet me look.\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"z\": [1], \"city\": "
      "\"Zürich\"}}\n</tool_call>\n<tool_call>\n{\"arguments\": \"{}\", \"name\": \"now\"}\n</tool_call>\n",
      {"hm", "Let me look.", {{"weather", R"({"z":[1],"city":"Zürich"})"}, now()}});
  expect_reply(format, R"(<tool_call>{"name": "f", "arguments": {"s": "\"</tool_call>"}}</tool_call> Done.)",
               {"", "Done.", {{"f", R"({"s":"\"</tool_call>"})"}}});
  expect_reply(format, "A\n<tool_call>{\"name\": \"now\"}</tool_call>\nB", {"", "A\nB", {now()}});
}

TEST(JsonCall, MayLackOrRepeatMarkersAndBraces) {
  const std::string call = R"({"name": "weather", "arguments": {"city": "Bern"}})";
  const std::string open = "<tool_call>\n";
  const std::string close = "\n</tool_call>";
  const std::vector<std::string> single{open + call,
                                        call + close,
                                        call,
                                        open + open + call + close + close,
                                        open + call + "}" + close,
                                        open + "{" + call + "}" + close,
                                        open + call.substr(0, call.size() - 1) + close,
                                        open + call.substr(0, call.size() - 2) + close,
                                        open + "```json\n" + call + "\n```" + close,
                                        open + R"({"type": "function", "function": )" + call + "}" + close,
                                        open + R"({"name": "functions.weather", "city": "Bern"})" + close};
  for (const std::string& text : single) {
    expect_calls(CallForm::tagged_json, text, {bern()});
  }
  const std::string other = R"({"arguments": null, "name": "now"})";
  const std::string opened = open + call;
  const std::vector<std::string> several{opened + "\n" + other + close, opened + ", " + other + close,
                                         opened + open + other + close, open + "[" + call + "," + other + "]" + close};
  for (const std::string& text : several) {
    expect_calls(CallForm::tagged_json, text, {bern(), now()});
  }
  expect_reply(with_tools(CallForm::tagged_json), "Wait.\n" + call + close, {"", "Wait.", {bern()}});
}

TEST(JsonCall, TakesRawBreaksAndPython) {
  expect_json_arguments("{\"city\": \"a\n\tb\"}", R"({"city":"a\n\tb"})");
  expect_json_arguments(R"({"city": "C:\users\d+ it\'s \u00e9\ud83c\udf3e\ud83c"})",
                        R"({"city":"C:\\users\\d+ it's é🌾�"})");
  expect_json_arguments(R"({'city': 'say "\xe9"', a: True, 'b': None, 'c': (1, .5,), 'd': '''x'y''', 'e': "",})",
                        R"({"city":"say \"é\"","a":true,"b":null,"c":[1,0.5],"d":"x'y","e":""})");
  expect_json_arguments(R"("{\"city\": \"Bern\"}")", bern().arguments);
}

TEST(JsonCall, KeepsEveryDigit) {
  const std::string numbers = R"({"a":-618970019642690137449562111,"b":0.10000000000000000000001,"c":1e999,"days":)" +
                              std::string(400, '7') + "}";
  expect_json_arguments(numbers, numbers);
}

TEST(JsonCall, GetsTheTypesOfItsSchema) {
  expect_json_arguments(R"({"zip": 3.10, "days": "5", "tags": "['a', 7]", "note": "null", "other": "5"})",
                        R"({"zip":"3.10","days":5,"tags":["a","7"],"note":"null","other":"5"})");
  expect_json_arguments(R"({"days": "soon", "city": null})", R"({"days":"soon","city":null})");
}

TEST(XmlCall, GetsTheTypesOfItsSchema) {
  const std::string text = R"({"type": "string"})";
  const std::string whole = R"({"type": "integer"})";
  const std::string limit = R"({"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["all", "007"]}]})";
  const std::vector<std::array<std::string, 3>> cases = {
      {text, "8001", R"("8001")"},
      {text, "null", R"("null")"},
      {text, R"( "q" )", R"(" \"q\" ")"},
      {text, "", R"("")"},
      {whole, " 5.0 ", "5"},
      {whole, "soon", R"("soon")"},
      {whole, "618970019642690137449562111", "618970019642690137449562111"},
      {R"({"type": "integer", "maximum": 3})", "5", "5"},
      {R"({"type": "boolean"})", "TRUE", "true"},
      {R"({"type": ["integer", "null"]})", "", "null"},
      {R"({"type": "STRING", "nullable": true})", "None", "null"},
      {R"({"$ref": "#/$defs/Alias"})", "3.10", R"("3.10")"},
      {R"({"$ref": "#/%24defs/Version"})", "3.10", R"("3.10")"},
      {R"({"$ref": "#/$defs/Loop"})", "3.10", R"("3.10")"},
      {R"({"$ref": "#/$defs/Missing"})", "3", "3"},
      {R"({"enum": ["1", "2"]})", "2", R"("2")"},
      {R"({"enum": ["a"]})", R"("a")", R"("a")"},
      {R"({"type": "string", "enum": ["1"]})", "2", R"("2")"},
      {R"({"oneOf": [{"const": "1"}, {"const": 2}]})", "2", "2"},
      {limit, "25", "25"},
      {limit, "all", R"("all")"},
      {limit, "007", R"("007")"},
      {R"({"anyOf": [{"type": "string"}, {"type": "array"}]})", "['a', None]", R"(["a",null])"},
      {R"({"anyOf": [{"type": "string"}, {"type": "null"}]})", "[1]", R"("[1]")"},
      {R"({"type": "object", "additionalProperties": {"$ref": "#/$defs/Version"}})", "{'a': 3.10}", R"({"a":"3.10"})"},
      {"{}", "deg C", R"("deg C")"},
      {"{}", "True", "true"}};
  for (const auto& [schema, value, expected] : cases) {
    SCOPED_TRACE(schema);
    expect_reply(with_property(CallForm::tagged_xml, schema), xml_call("f", xml_parameter("x", value)),
                 {.calls = {{"f", R"({"x":)" + expected + "}"}}});
  }
}

TEST(XmlCall, AValueMayHoldAnyTag) {
  const std::string example = xml_call("now", xml_parameter("zip", "1") + xml_parameter("b", "2"));
  const std::vector<std::string> values{"  two\n</tool_call>\n",
                                        "<a>\n  <parameter name=\"p\">8</parameter>\n</a>",
                                        "ends in </parameter>",
                                        "<function>\n<parameter>8</parameter>\n</function>",
                                        "</function>\n</tool_call>\nmore",
                                        "use <parameter=zip> or <function=now> in <tool_call>",
                                        "</think>",
                                        xml_parameter("other", "1"),
                                        example,
                                        example + "\n" + example};
  for (const std::string& value : values) {
    const std::string city = xml_parameter("city", value);
    const std::string start = R"({"city":)" + json_text(value);
    expect_calls(CallForm::tagged_xml, xml_call("weather", city) + xml_call("now"), {{"weather", start + "}"}, now()});
    expect_calls(CallForm::tagged_xml, xml_call("weather", city + xml_parameter("zip", "1")),
                 {{"weather", start + R"(,"zip":"1"})"}});
  }
}

TEST(XmlCall, MayLackAnyOneOrTwoOfItsTags) {
  const std::vector<std::string> parts = {"<tool_call>\n",  "<function=weather>\n<parameter=city>\nBern\n",
                                          "</parameter>\n", "<parameter=days>\n2\n",
                                          "</parameter>\n", "</function>\n",
                                          "</tool_call>"};
  const ToolCall call{"weather", R"({"city":"Bern","days":2})"};
  for (const size_t first : {0, 2, 4, 5, 6}) {
    for (const size_t second : {0, 2, 4, 5, 6}) {
      std::string text;
      for (size_t i = 0; i < parts.size(); ++i) text += i == first || i == second ? "" : parts[i];
      expect_reply(with_tools(CallForm::tagged_xml), "Wait.\n" + text, {"", "Wait.", {call}});
      expect_calls(CallForm::tagged_xml, text + "\n" + xml_call("now"), {call, now()});
    }
  }
}

TEST(XmlCall, HasOtherShapes) {
  const std::string function = "<function=weather><parameter=city>Bern</parameter></function>";
  expect_calls(CallForm::tagged_xml, "<tool_call>" + function + "<function=now></function></tool_call>",
               {bern(), now()});
  expect_calls(CallForm::tagged_xml, "<function=weather><parameter=zip>1<parameter=days>2</function>",
               {{"weather", R"({"zip":"1","days":2})"}});
  expect_calls(CallForm::tagged_xml, "<function=weather>\r\n<parameter=city>\r\nBern\r\n</parameter></function>",
               {bern()});
  expect_reply(with_tools(CallForm::tagged_xml), function + "\nDone.", {"", "Done.", {bern()}});
}

TEST(Llama3Call, IsBareJson) {
  const ReplyFormat format = with_tools(CallForm::llama3);
  const std::string text = R"({"name": "weather", "parameters": {"city": "a}\"b"}})";
  const ToolCall call{"weather", R"({"city":"a}\"b"})"};
  expect_reply(format, text, {.calls = {call}});
  expect_reply(format, "<|python_tag|>" + text + R"(; {"type": "function", "name": "now"};)", {.calls = {call, now()}});
  expect_reply(format, "Wait. <|python_tag|>" + text + "\n", {"", "Wait.", {call}});
  expect_reply(format, R"(<function=weather>{"city": "Bern"}</function>)", {.calls = {bern()}});
  expect_reply(format, "<|python_tag|>print(1)", {"", "print(1)"});
  expect_content(format, R"({"name": "Ada", "parameters": {}})");
}

TEST(StrictCall, IsOnlyOneThatTheGrammarHasHeld) {
  const auto strict = [](CallForm form) {
    ReplyFormat format = with_tools(form);
    format.tools.back().strict = true;
    return format;
  };
  for (const auto& [form, text] : std::vector<std::pair<CallForm, std::string>>{
           {CallForm::tagged_json, R"({"name" : "weather", "arguments": {"city": "Bern"}})"},
           {CallForm::mistral_list, R"([{"name": "functions.weather", "arguments": {"city": "Bern"}}])"},
           {CallForm::llama3, R"({"name": "functions.weather", "parameters": {"city": "Bern"}})"},
           {CallForm::llama3, R"({'name': 'weather', 'parameters': {'city': 'Bern'}})"},
           {CallForm::gemma4, R"(call:weather {city:"Bern"})"}}) {
    expect_calls(form, text, {bern()});
    expect_content(strict(form), text);
  }
  const std::string held = R"({"name": "weather", "parameters": {"city": "Bern"}})";
  expect_reply(strict(CallForm::llama3), held + "; " + held, {.calls = {bern(), bern()}});
  expect_reply(strict(CallForm::llama3), "<|python_tag|>" + held + "; " + held, {.calls = {bern(), bern()}});
  const std::string stray = R"({"name" : "now"})";
  expect_reply(strict(CallForm::mistral_named), R"([TOOL_CALLS]weather[ARGS]{"city": "Bern"})" + stray,
               {"", stray, {bern()}});
}

TEST(Gemma4Call, HasItsOwnNotation) {
  expect_reply(with_tools(CallForm::gemma4),
               "<|channel>thought\nhm<channel|><|tool_call>call:weather{at:{<|\"|>h<|\"|>:[1,-2.5,[]],none:{}},"
               "city:<|\"|>a\"},\n<tool_call|><|\"|>, hot: true}<tool_call|><|tool_call>call:now{}<tool_call|>",
               {"hm",
                "",
                {{"weather", R"({"at":{"h":[1,-2.5,[]],"none":{}},"city":"a\"},\n<tool_call|>","hot":true})"}, now()}});
}

TEST(Gemma4Call, MayLackMarkersAndQuotes) {
  for (const char* text :
       {R"(<|tool_call>call:weather{"city": "Bern"}<tool_call|>)", "<|tool_call>call:weather{city:'Bern'}",
        "<|tool_call>:weather{city:Bern}<tool_call|>", R"(<|tool_call>weather{city:Bern<|"|>}<tool_call|>)",
        R"(<channel|>call:weather{city:<|"|>Bern<|"|>})", R"(<|tool_call>call:weather{city:<|"|>Bern<|"|><tool_call|>)",
        "<|tool_call>call:weather{city:Bern}<tool_call|><|channel>thought\n<channel|>"}) {
    expect_calls(CallForm::gemma4, text, {bern()});
  }
  expect_calls(CallForm::gemma4,
               R"(<|tool_call>call:weather{city:Lyon, France,zip:02134,tags:["a, b",3.10]}call:now{})",
               {{"weather", R"({"city":"Lyon, France","zip":"02134","tags":["a, b","3.10"]})"}, now()});
}

TEST(MistralCall, IsAListOrANameAndArguments) {
  const std::string list = R"([{"name": "weather", "arguments": {"city": "Bern"}, "id": "a1"}, {"name": "now"}])";
  for (const std::string& text :
       {"[TOOL_CALLS] " + list, list, std::string(R"([TOOL_CALLS]weather{"city": "Bern"}[TOOL_CALLS]now[ARGS]{})"),
        std::string(R"([TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Bern"}[TOOL_CALLS]now[ARGS]{})")}) {
    expect_calls(CallForm::mistral_named, text, {bern(), now()});
  }
  const ReplyFormat format = with_tools(CallForm::mistral_named);
  EXPECT_TRUE(format.has_marker("[TOOL_CALLS]") && format.has_marker("[ARGS]"));
  EXPECT_FALSE(format.has_marker("[INST]"));
}

TEST(Call, AnExampleIsNoCall) {
  expect_content(with_tools(CallForm::tagged_json), R"(For example {"name": "now", "arguments": {}})");
  expect_content(with_tools(CallForm::llama3), R"(For example {"name": "now", "parameters": {}})");
  expect_content(with_tools(CallForm::tagged_xml), "```xml\n<function=now>\n</function>\n```");
  expect_content(with_tools(CallForm::tagged_xml), "<function=unknown>\n</function>");
}

TEST(Call, AMalformedOneStaysInTheContent) {
  const ReplyFormat format = with_tools(CallForm::tagged_json);
  for (const char* body : {"", "{", R"({"name": 3})", R"({"name": "f", "arguments": [1]})", R"({"name": "f", "x": 1})",
                           R"({"name": "f", "arguments": {"x": 1}}, "y": 2}})", "<function=></function>"}) {
    expect_content(format, std::string("See \n<tool_call>") + body + "</tool_call> here\n");
  }
  for (const char* body : {"call:f{x}", "call:f{x:[1}}", "call:f{x:<|\"|>a}", "call:{}"}) {
    expect_content(with_tools(CallForm::gemma4), std::string("<|tool_call>") + body + "<tool_call|>");
  }
  const std::string deep = "<|tool_call>call:f{x:" + std::string(100'000, '[') + "<tool_call|>";
  EXPECT_EQ(parse(with_tools(CallForm::gemma4), deep, 100).content, deep);
  expect_reply(format, R"(<tool_call>?</tool_call><tool_call>{"name": "now"}</tool_call>)",
               {"", "<tool_call>?</tool_call>", {now()}});
}

TEST(Call, OneThatIsCutOffIsNeverCompleted) {
  const std::string xml = xml_call("weather", xml_parameter("city", xml_call("now")) + xml_parameter("days", "25"));
  const std::string json = R"(<tool_call>{"name": "weather", "arguments": {"city": "a", "days": 25}})";
  for (const std::string& text : {xml, json}) {
    for (size_t length = 0; length < text.size(); ++length) {
      const std::string part = text.substr(0, length);
      EXPECT_EQ(parse(with_tools(CallForm::tagged_xml), part, 7, TextEnd::cut_off), (Reply{"", part}));
    }
    EXPECT_EQ(parse(with_tools(CallForm::tagged_xml), text, 7, TextEnd::cut_off).calls.size(), 1);
  }
}

TEST(Call, RandomTextSurvivesEveryForm) {
  constexpr std::array kWords = {"a", " ", "\n", "\"", "'",    "\\",           "{",           "}",           ",",
                                 "é", "1", "<",  ":",  "true", "</parameter>", "</function>", "<tool_call|>"};
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    std::string value;
    for (size_t count = random() % 8; count > 0; --count) value += kWords[random() % kWords.size()];
    const std::string arguments = R"({"city":)" + json_text(value) + R"(,"days":2})";
    const auto expect = [&](CallForm form, const std::string& text) {
      ASSERT_EQ(parse(with_tools(form), text, 3), (Reply{.calls = {{"weather", arguments}}})) << text;
    };
    expect(CallForm::tagged_json, R"(<tool_call>{"name":"weather","arguments":)" + arguments + "}</tool_call>");
    expect(CallForm::tagged_xml, xml_call("weather", xml_parameter("city", value) + xml_parameter("days", "2")));
    expect(CallForm::gemma4, R"(<|tool_call>call:weather{city:<|"|>)" + value + R"(<|"|>,days:2}<tool_call|>)");
    expect(CallForm::mistral_named, "[TOOL_CALLS]weather[ARGS]" + arguments);
  }
}

}  // namespace
}  // namespace bitmill
