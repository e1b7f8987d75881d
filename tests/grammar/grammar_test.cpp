// Which texts a constraint lets through, token by token. tests/python/test_grammar.py tries random schemas.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "grammar/compiler.h"
#include "text/exact_json.h"
#include "text/tokenizer/spec.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

using Kind = OutputConstraint::Kind;
using Texts = std::vector<std::string>;

constexpr int32_t kEnd = 256;

/// A token for each byte, and a few control tokens.
Tokenizer byte_tokenizer() {
  const auto vocabulary = std::make_shared<text::Vocabulary>();
  TokenizerSpec spec{.vocabulary = vocabulary, .spelling = Spelling::space_mark, .end_tokens = {kEnd}};
  for (int byte = 0; byte < 256; ++byte)
    vocabulary->set(byte, fmt::format("<0x{:02X}>", byte), text::TokenKind::normal);
  for (const char* text : {"<|stop|>", "<|user|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<think>",
                           "</think>", "<tool_call>", "<|\"|>"}) {
    spec.added.push_back({.id = vocabulary->size(), .control = true});
    vocabulary->set(vocabulary->size(), text, text::TokenKind::control);
  }
  spec.model = [](std::string_view word, std::vector<int32_t>& ids) {
    for (const char byte : word) ids.push_back(static_cast<uint8_t>(byte));
  };
  return Tokenizer(std::move(spec));
}

bool allows(TokenConstraint& constraint, int32_t token) {
  std::vector<uint32_t> mask(9, ~0U);
  constraint.fill_mask(mask);
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

class Grammars : public testing::Test {
 protected:
  Grammar compile(const OutputConstraint& constraint) {
    return compiler_.compile(constraint, format_, std::array{kEnd});
  }

  bool matches(const Grammar& grammar, const std::string& text) {
    const std::shared_ptr<TokenConstraint> constraint = grammar.start();
    for (const int32_t token : tokenizer_.encode(text)) {
      if (!allows(*constraint, token)) return false;
      constraint->accept(token);
    }
    return allows(*constraint, kEnd);
  }

  void expect(const OutputConstraint& constraint, const Texts& valid, const Texts& invalid) {
    const Grammar grammar = compile(constraint);
    for (const std::string& text : valid) EXPECT_TRUE(matches(grammar, text)) << constraint.source << "\n" << text;
    for (const std::string& text : invalid) EXPECT_FALSE(matches(grammar, text)) << constraint.source << "\n" << text;
  }

  void expect_refusal(const OutputConstraint& constraint, std::string_view words) {
    try {
      compile(constraint);
      ADD_FAILURE() << constraint.source.substr(0, 200);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::invalid_argument);
      EXPECT_NE(std::string_view(error.what()).find(words), std::string_view::npos) << error.what();
    }
  }

  void give_tools(CallForm form, bool strict) {
    const char* schema = R"({"properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 9}},
                             "required": ["city"]})";
    format_ = {.calls = form,
               .tools = {make_tool("weather", parse_exact_json(schema, "it")), make_tool("now", nullptr)}};
    format_.tools[0].strict = strict;
  }

  Tokenizer tokenizer_ = byte_tokenizer();
  GrammarCompiler compiler_{tokenizer_};
  ReplyFormat format_;
};

TEST_F(Grammars, NothingIsConstrainedUnlessAsked) {
  give_tools(CallForm::tagged_json, /*strict=*/false);
  EXPECT_EQ(compile({}).start(), nullptr);
}

TEST_F(Grammars, JsonIsAnyObject) {
  expect({Kind::json_object}, {"{}", R"({"a": [1.5e3, null, {"é\n": true}],"b":"x"})", "{\n  \"a\": 1\n}"},
         {"[]", "{", "{} ", "{\"a\": \"\n\"}", "{\"a\": 01}", R"({"a": "<|user|>"})", R"({"a": "<tool_call>"})"});
}

TEST_F(Grammars, ASchemaKeepsItsValidValues) {
  const std::vector<std::tuple<std::string, Texts, Texts>> cases = {
      {R"({"properties": {"a": {"const": 1}, "b": {"enum": ["x", 2]}, "c": false}, "required": ["b", "d"]})",
       {R"({"a": 1, "b": "x", "d": []})", R"({"b":2,"d":null})"},
       {R"({"b": 2})", R"({"a": 1, "d": 1})", R"({"b": 2, "c": 1, "d": 1})"}},
      {R"({"type": "string", "minLength": 2, "maxLength": 3})",
       {R"("éa")", R"("a'c")"},
       {R"("é")", R"("abcd")", "\"a\t\""}},
      {R"({"type": "string", "minLength": 2})", {R"("\"\"")", R"("a\nb\\")", R"("éa")"}, {R"("\n")", R"("\u00e9")"}},
      {R"({"$defs": {"Box<a b>": {"const": 1}}, "$ref": "#/$defs/Box%3Ca%20b%3E"})", {"1"}, {"2"}},
      {R"({"pattern": "^a|\\d$"})", {R"("abc")", R"("x1")"}, {R"("ba")", R"("1x")"}},
      {R"({"pattern": "^[a-c]+$", "maxLength": 2})", {R"("ab")"}, {R"("")", R"("abc")"}},
      {R"({"type": "string", "format": "date"})", {R"("2024-02-29")"}, {R"("2023-02-29")", R"("2024-04-31")"}},
      {R"({"exclusiveMinimum": 0, "maximum": 0.3})", {"0.3", "0.001", "0.29999"}, {"0", "0.0", "0.31", "-0.1"}},
      {R"({"type": "number", "minimum": -1.5})", {"-1.5", "0", "7", "123456.75"}, {"-1.51", "-2"}},
      {R"({"type": "integer", "multipleOf": 5, "minimum": 1, "maximum": 20})", {"5", "20"}, {"0", "7", "25"}},
      {R"({"prefixItems": [{"const": 1}], "items": {"type": "null"}, "minItems": 2, "maxItems": 3})",
       {"[1, null]", "[1,null,null]"},
       {"[1]", "[null, null]", "[1,null,null,null]"}},
      {R"({"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]})",
       {R"({"next": {"next": null}})"},
       {R"({"next": {}})"}},
      {R"({"allOf": [{"type": "integer", "minimum": 2}, {"enum": [1, 2, "x"]}]})", {"2"}, {"1", R"("x")"}},
      {R"({"oneOf": [{"properties": {"k": {"const": 1}}, "required": ["k"]}, {"properties": {"k": {"const": 2}},
                      "required": ["k"]}]})",
       {R"({"k": 2})"},
       {"{}"}},
      {R"({"patternProperties": {"^x_": {"type": "null"}}})", {"{}", R"({"x_a": null})"}, {R"({"x_a": 1})"}}};
  for (const auto& [schema, valid, invalid] : cases) expect({Kind::json_schema, schema}, valid, invalid);
}

TEST_F(Grammars, ARunOfOptionalPropertiesCountsAsItsSquare) {
  const auto object = [](int count, bool required) {
    OrderedJson schema;
    for (int i = 0; i < count; ++i) {
      schema["properties"][std::to_string(i)] = {{"type", "null"}};
      if (required) schema["required"].push_back(std::to_string(i));
    }
    return OutputConstraint{Kind::json_schema, schema.dump()};
  };
  expect(object(300, /*required=*/false), {R"({"7": null, "299": null})"}, {R"({"300": null})"});
  expect(object(1300, /*required=*/true), {}, {"{}"});
  expect_refusal(object(1300, /*required=*/false), "too large");
}

TEST_F(Grammars, ARangeHasExactlyItsIntegers) {
  for (const auto& [low, high] : {std::pair{-120, 7}, {0, 0}, {9, 101}, {-30, -19}, {100, 129}}) {
    const Grammar grammar =
        compile({Kind::json_schema,
                 fmt::format(R"({{"type": "integer", "minimum": {}, "exclusiveMaximum": {}}})", low, high + 1)});
    for (int n = -130; n <= 130; ++n) EXPECT_EQ(matches(grammar, std::to_string(n)), n >= low && n <= high) << n;
  }
}

TEST_F(Grammars, WhatCannotBeEnforcedIsRefusedByName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"items": {"not": {"type": "null"}}})", "`not`"},
      {R"({"type": "array", "uniqueItems": true})", "`uniqueItems`"},
      {R"({"if": true, "then": false})", "`if`"},
      {R"({"multipleOf": 3})", "`multipleOf`"},
      {R"({"oneOf": [{"type": "number"}, {"type": "integer"}]})", "`oneOf`"},
      {R"x({"pattern": "^(?=a)"})x", "`pattern`"},
      {R"({"pattern": "^ab+$", "maxLength": 4})", "`maxLength`"},
      {R"({"$ref": "other.json"})", "`$ref`"},
      {R"({"type": "text"})", "`type`"},
      {R"({"minimum": "1"})", "`minimum`"},
      {R"({"type": "integer", "minimum": 2, "maximum": 1})", "no value"},
      {"{", "not valid JSON"}};
  for (const auto& [schema, words] : cases) expect_refusal({Kind::json_schema, schema}, words);
  expect_refusal({Kind::regex, "a(^b)"}, "anchor");
  expect_refusal({Kind::regex, "(a"}, "parenthesis");
  expect_refusal({Kind::gbnf, "root ::= missing"}, "\"missing\" is not defined");
  expect_refusal({Kind::gbnf, "root ::= Token(1)"}, "is not defined");
  expect_refusal({.call_required = true}, "no tool");
  EXPECT_THROW(static_cast<void>(compiler_.compile({Kind::json_object}, format_, {})), Error);
}

TEST_F(Grammars, AHugeOrDeepConstraintIsRefused) {
  std::string chain = R"({"$ref": "#/0")";
  std::string choices = R"({"allOf": [true)";
  for (int i = 0; i < 200; ++i) {
    chain += fmt::format(R"(, "{}": {{"items": {{"$ref": "#/{}"}}}})", i, i + 1);
    if (i < 40) choices += R"(, {"anyOf": [{"minimum": 1}, {"maximum": 9}]})";
  }
  expect_refusal({Kind::json_schema, chain + R"(, "200": true})"}, "levels deep");
  expect_refusal({Kind::json_schema, choices + "]}"}, "too large");
  expect_refusal({Kind::json_schema, R"({"pattern": "((a{100}){100}){100}"})"}, "too large");
  expect_refusal({Kind::json_schema, R"({"pattern": "^a.{0,500}$"})"}, "too large");
  expect_refusal({Kind::json_schema, R"({"pattern": "^([a-z]+ ?){1,50}$"})"}, "too large");
  expect_refusal({Kind::regex, std::string(500'000, 'a')}, "too large");
  expect_refusal({Kind::gbnf, R"(root ::= "a")" + std::string(10'000, '*')}, "levels deep");
  expect_refusal({Kind::gbnf, "root ::= " + std::string(10'000, '(')}, "levels deep");
}

TEST_F(Grammars, ARegexMatchesTheWholeAnswer) {
  expect({Kind::regex, R"(^(yes|né)\d{2,3}$|.)"}, {"yes12", "né123", "x"}, {"yes1", "yes1234", "", "\n"});
}

TEST_F(Grammars, GbnfHasEmptyAlternativesAndDots) {
  expect({Kind::gbnf,
          "\xEF\xBB\xBF# a list\r\nroot ::= Item (\",\" ws Item){0,2} end # or so\r\nItem ::= ws[a-c] | \"#\" .\r\n"
          "ws ::= | \" \"\r\nend ::= (\"!\" |) |\r\n"},
         {"a", "a, #é,c!"}, {"", "a,b,c,a", "d"});
}

TEST_F(Grammars, GbnfLoopsKeepTheirMeaning) {
  expect({Kind::gbnf, "root ::= (\n  \"a\" | (\"b\" | )+ \"c\"\n)* digit+ digit*\ndigit ::= [0-4] | \"x\" [5-9]"},
         {"1", "abbcc0x5", "aa12"}, {"", "a", "b1", "1a", "5"});
  expect_refusal({Kind::gbnf, "root ::= (\n\"a\")*\nb ::= c"}, "line 3");
}

TEST_F(Grammars, GbnfCountsKeepTheirMeaning) {
  expect({Kind::gbnf, R"(root ::= c{2, 3} "-" (c | "!"){2} "-" c{1,} c{0} ("." c){0,200}
c ::= "a" | "\\" [nt])"},
         {"aa-!a-a", "a\\na-\\t!-aaaa.a.a"}, {"a-!a-a", "aaaa-!a-a", "aa-!-a", "aa-!!!-a", "aa-!a-"});
  std::string text;
  for (int i = 0; i < 200; ++i) text += i % 3 == 0 ? "é" : "bc";
  expect({Kind::gbnf, R"(root ::= ([^b] | "bc"){200,300})"}, {text, text + std::string(100, 'a')},
         {text.substr(2), text + std::string(101, 'a')});
}

TEST_F(Grammars, APatternMayCountFar) {
  const auto string = [](size_t length) { return '"' + std::string(length, 'a') + '"'; };
  for (const char* schema : {R"({"pattern": "^[a-z]+$", "minLength": 130, "maxLength": 270})",
                             R"({"pattern": "^a(a|bc){129,269}$"})", R"({"pattern": "^a{100}a{30,170}$"})"}) {
    expect({Kind::json_schema, schema}, {string(130), string(228), string(270)}, {string(129), string(271)});
  }
}

TEST_F(Grammars, MalformedSourcesAreRefusedWithTheirCause) {
  const std::vector<std::tuple<Kind, std::string, std::string>> cases = {
      {Kind::regex, "a{3,2}", "from 3 down to 2"},
      {Kind::regex, "[b-a]", "out of order"},
      {Kind::regex, "[a", "not finished"},
      {Kind::regex, "*a", "of nothing"},
      {Kind::regex, "a)", "unexpected `)`"},
      {Kind::regex, R"(\ba)", R"(escape \b)"},
      {Kind::regex, R"(\x1)", "code"},
      {Kind::regex, R"(\u{1)", "code"},
      {Kind::regex, R"(\ud800)", "no character"},
      {Kind::regex, "(?s)a", "flags"},
      {Kind::gbnf, R"(a ::= "a")", R"(no rule "root")"},
      {Kind::gbnf, "root ::= \"a\"\nroot ::= \"b\"", "line 2"},
      {Kind::gbnf, "root ::= <think>", "unexpected `<`"},
      {Kind::gbnf, "root ::= sum\nsum ::= \" \"? (sum \"+\" | ) [0-9]", R"("sum" can begin with itself)"}};
  for (const auto& [kind, source, words] : cases) expect_refusal({kind, source}, words);
}

TEST_F(Grammars, AClassHasExactlyItsCharacters) {
  const std::array<char32_t, 12> ends{0x7F,   0x80,   0x3BF,  0x7FF,   0x800,   0x1234,
                                      0xD7FE, 0xE001, 0xFFFF, 0x10000, 0x4F03F, 0x10FFFE};
  for (size_t i = 0; i + 3 < ends.size(); ++i) {
    const uint32_t first = ends[i];
    const uint32_t last = ends[i + 3];
    const Grammar grammar = compile({Kind::regex, fmt::format("[\\u{{{:x}}}-\\U{:08x}]", first, last)});
    for (const char32_t end : ends) {
      for (const char32_t code : {end - 1, uint32_t{end}, end + 1}) {
        std::string text;
        unicode::append(text, code);
        EXPECT_EQ(matches(grammar, text), code >= first && code <= last) << i << " " << uint32_t{code};
      }
    }
  }
}

// The automaton's limits count work, not time, so to stay within them is to be quick.
TEST_F(Grammars, LoopsAndCountsNeedNoMoreWorkAsTheTextGrows) {
  for (const char* rules :
       {"root ::= ([^x]+)*", R"(root ::= ([a-z]+ " "?){1,9000})", "root ::= [^x] root |", "root ::= .{0,100000}"}) {
    const std::shared_ptr<TokenConstraint> constraint = compile({Kind::gbnf, rules}).start();
    for (int i = 0; i < 5000; ++i) {
      ASSERT_TRUE(allows(*constraint, 'a')) << rules << " " << i;
      constraint->accept('a');
    }
  }
  const std::string nested = std::string(40, '(') + "1" + std::string(40, ')');
  expect({Kind::gbnf, "root ::= a \"+\" root | a\na ::= b \"*\" a | b\nb ::= \"(\" root \")\" | [0-9]"},
         {nested + "*2+3"}, {nested + ")"});
}

TEST_F(Grammars, ALongTextOrListIsNotAmbiguous) {
  expect({Kind::regex, std::string(100'000, 'a')}, {}, {"ab"});
  std::string words = "none";
  for (int i = 0; i < 10'000; ++i) words += fmt::format("|{}", i * 7919);
  expect({Kind::regex, words}, {"7919", "none"}, {"7918"});
}

TEST_F(Grammars, CountsAndGuessesSurviveTheForgettingOfStates) {
  constexpr int kCount = 30'000;  // several times what the automaton's memory holds
  const std::string rules = fmt::format("root ::= [(] ([é-ü] | [a-z]){{{}}} [)]", kCount);
  const auto constraint = compile({Kind::gbnf, rules}).start();
  constraint->accept('(');
  for (int i = 0; i < kCount; ++i) {
    constraint->accept('a');
    constraint->accept('!');
    ASSERT_FALSE(allows(*constraint, 'a'));
    constraint->roll_back(1);
    ASSERT_EQ(allows(*constraint, ')'), i + 1 == kCount);
  }
}

TEST_F(Grammars, AGrammarThatGrowsTooAmbiguousFailsOnlyItsOwnReply) {
  const Grammar grammar = compile({Kind::gbnf, R"(root ::= "a" root root root root root |)"});
  EXPECT_TRUE(matches(grammar, std::string(20, 'a')));
  EXPECT_FALSE(matches(grammar, std::string(5000, 'a')));
  EXPECT_TRUE(matches(grammar, "a"));
}

TEST_F(Grammars, NoTokenBreaksUtf8) {
  const std::shared_ptr<TokenConstraint> constraint = compile({Kind::gbnf, "root ::= [^a]*"}).start();
  EXPECT_FALSE(allows(*constraint, 0xC0) || allows(*constraint, 0xF5));
  constraint->accept(0xED);
  EXPECT_TRUE(allows(*constraint, 0x9F));
  EXPECT_FALSE(allows(*constraint, 0xA0));  // a surrogate
}

TEST_F(Grammars, ACountedPatternBeginsNoCharacterThatItCannotFinish) {
  const auto constraint = compile({Kind::json_schema, R"({"type": "string", "pattern": "^[a-zé]{2,9}$"})"}).start();
  constraint->accept('"');
  for (int byte = 0; byte < 256; ++byte) {
    EXPECT_EQ(allows(*constraint, byte), (byte >= 'a' && byte <= 'z') || byte == 0xC3) << byte;
  }
}

TEST_F(Grammars, ReasoningIsFree) {
  const OutputConstraint digits{Kind::regex, R"(\d+)"};
  expect(digits, {"4", "<think>2 < {x}\n</think>\n\n4"}, {"<think>4", "<think></think>four", "So 4"});
  format_.reasoning_end = "</think>";
  expect(digits, {"Hm.</think>4"}, {"4", "Hm.</think>Hm.</think>4"});
  format_ = {.raw = true};
  expect(digits, {"4"}, {"<think></think>4"});
  format_ = {.continues = true};
  expect_refusal(digits, "continue");
}

TEST_F(Grammars, TokensCanBeTakenBack) {
  const std::shared_ptr<TokenConstraint> constraint = compile({Kind::regex, "abc"}).start();
  for (const char token : {'a', 'b', 'x', 'c'}) constraint->accept(token);
  EXPECT_FALSE(allows(*constraint, kEnd) || allows(*constraint, 'c'));
  constraint->roll_back(3);
  EXPECT_TRUE(allows(*constraint, 'b'));
  EXPECT_FALSE(allows(*constraint, 'c'));
}

TEST_F(Grammars, CallsAreInEachFamilysSyntax) {
  const std::string arguments = R"({"city": "Bern", "days": 2})";
  const std::string json = R"({"name": "weather", "arguments": )" + arguments + "}";
  const std::vector<std::pair<CallForm, std::string>> calls = {
      {CallForm::tagged_json, "<tool_call>\n" + json + "\n</tool_call>"},
      {CallForm::tagged_xml,
       "<tool_call>\n<function=weather>\n<parameter=city>\nBern\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
       "</function>\n</tool_call>"},
      {CallForm::llama3, R"({"name": "weather", "parameters": )" + arguments + "}"},
      {CallForm::gemma4, R"(<|tool_call>call:weather{city:<|"|>Bern<|"|>,days:2}<tool_call|>)"},
      {CallForm::deepseek, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>" + arguments +
                               "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
      {CallForm::deepseek_fenced,
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n" + arguments +
           "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
      {CallForm::kimi,
       "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>" + arguments +
           "<|tool_call_end|><|tool_calls_section_end|>"},
      {CallForm::mistral_list, "[TOOL_CALLS][" + json + "]"},
      {CallForm::mistral_named, "[TOOL_CALLS]weather[ARGS]" + arguments},
      {CallForm::tagged_keys,
       "<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value>\n<arg_key>days</arg_key><arg_value>2</"
       "arg_value></tool_call>"},
      {CallForm::nemotron_list, "<TOOLCALL>[" + json + "]</TOOLCALL>"},
      {CallForm::pythonic, R"(<|tool_call_start|>[weather(city="Bern", days=2), now()]<|tool_call_end|>)"}};
  for (const auto& [form, call] : calls) {
    const std::string wrong = std::string(call).replace(call.find('2'), 1, "20");
    give_tools(form, /*strict=*/false);
    expect({.call_required = true}, {call}, {"", "No.", wrong});
    expect({.call_required = true, .required_tool = "now"}, {}, {call});
    expect({Kind::regex, "Dry"}, {"Dry", call}, {"Wet"});
    give_tools(form, /*strict=*/true);
    expect({}, {"No < 3.", call}, {wrong, call.substr(0, call.size() - 1)});
  }
  const std::string call = calls[0].second;
  give_tools(CallForm::tagged_json, /*strict=*/true);
  expect({}, {"Wait.\n" + call + "\n" + call}, {json});
  expect({.call_required = true}, {call + "\n" + call}, {});
  format_.single_call = true;
  expect({.call_required = true}, {call}, {call + "\n" + call});
  expect_refusal({.call_required = true, .required_tool = "other"}, "`other`");
}

TEST_F(Grammars, AStrictToolIsNotCalledPastItsSchema) {
  const std::string compact = R"({"name":"weather","arguments":{"days":20}})";
  const std::vector<std::pair<CallForm, Texts>> strays = {
      {CallForm::tagged_json, {compact, "Wait. " + compact + "</tool_call>"}},
      {CallForm::mistral_list, {"[" + compact + "]"}},
      {CallForm::llama3,
       {compact, R"({"type": "function", "name": "weather", "parameters": {}})", "{\n  \"name\": \"weather\"\n}"}},
      {CallForm::gemma4, {"call:default_api:weather{days:20}", "call: weather{days:20}"}}};
  for (const auto& [form, texts] : strays) {
    give_tools(form, /*strict=*/true);
    expect({}, {R"({"name":"Ada"})", "The weather is fine."}, texts);
  }
}

TEST_F(Grammars, AStringThatMustNotBeEmptyMayHoldCode) {
  const OrderedJson schema = parse_exact_json(R"({"properties": {"s": {"minLength": 1}}, "required": ["s"]})", "it");
  for (const auto& [form, before, after] :
       {std::tuple<CallForm, std::string, std::string>{CallForm::tagged_xml,
                                                       "<tool_call>\n<function=f>\n<parameter=s>\n",
                                                       "\n</parameter>\n</function>\n</tool_call>"},
        {CallForm::tagged_keys, "<tool_call>f<arg_key>s</arg_key><arg_value>", "</arg_value></tool_call>"},
        {CallForm::gemma4, R"(<|tool_call>call:f{s:<|"|>)", R"(<|"|>}<tool_call|>)"}}) {
    format_ = {.calls = form, .tools = {make_tool("f", schema)}};
    expect({.call_required = true}, {fmt::format("{}if a < b:\n  pass{}", before, after)}, {before + after});
  }
}

TEST_F(Grammars, MessagesHaveTheirHeaders) {
  const std::vector<std::tuple<CallForm, std::string, std::string, std::string>> replies = {
      {CallForm::harmony, "<|channel|>analysis<|message|>Hm.<|end|>", "<|channel|>final<|message|>",
       R"(<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Bern","days":2})"},
      {CallForm::atem, " to=self<|message|>Hm.<|eom|>", " to=user<|message|>",
       " to=weather<|message|><atem:function_calls>\n<atem:invoke name=\"weather\">\n"
       "<atem:parameter name=\"city\">Bern</atem:parameter>\n<atem:parameter name=\"days\">2</atem:parameter>\n"
       "</atem:invoke>\n</atem:function_calls>"}};
  for (const auto& [form, reasoning, answer, call] : replies) {
    const std::string thought = reasoning + "<|start|>assistant";
    const std::string wrong = std::string(call).replace(call.find('2'), 1, "20");
    give_tools(form, /*strict=*/false);
    expect({.call_required = true}, {call, thought + call}, {thought, answer + "No.", wrong});
    expect({Kind::regex, "Dry"}, {answer + "Dry", std::string(thought).append(answer).append("Dry"), call},
           {"Dry", answer + "Wet"});
    give_tools(form, /*strict=*/true);
    expect({}, {answer + "No < 3.", thought + call}, {wrong, std::string(answer).append(call)});
  }
}

TEST_F(Grammars, OnlyAStrictToolMustBeEnforceable) {
  format_ = {.calls = CallForm::gemma4, .tools = {make_tool("f", parse_exact_json(R"({"if": true})", "it"))}};
  expect({.call_required = true}, {"<|tool_call>call:f{x:[1]}<tool_call|>"}, {"No."});
  format_.tools[0].strict = true;
  expect_refusal({}, "`f`, the schema's `if`");
}

}  // namespace
}  // namespace bitmill
