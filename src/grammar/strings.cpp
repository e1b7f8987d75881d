#include "grammar/strings.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "grammar/pattern.h"
#include "text/reply/literal.h"
#include "text/reply/messages.h"
#include "text/reply/tagged_call.h"

namespace bitmill::grammar {
namespace {

constexpr std::string_view kPlainInJson = R"([^"\\\u0000-\u001f])";
/// No half of a surrogate pair, which would be no text by itself.
constexpr std::string_view kEscapeInJson =
    R"("\\" (["\\/bfnrt] | "u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F] [0-9a-fA-F]))";

constexpr int64_t kMostRulesForLength = 20;

struct StringFormat {
  std::string pattern;
  int64_t shortest = 0;
  int64_t longest = -1;
};

/// Nothing for a format that is only an annotation here, as JSON Schema allows any to be.
std::optional<StringFormat> find_format(const OrderedJson& name) {
  const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date = R"(([1-9]\d{3}-)" + day + "|" + leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string host = R"([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)+)";
  if (name == "date") return {{date, 10, 10}};
  if (name == "time") return {{time, 9, 24}};
  if (name == "date-time") return {{date + "T" + time, 20, 35}};
  if (name == "uuid") return {{"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}", 36, 36}};
  if (name == "ipv4") return {{byte + R"((\.)" + byte + "){3}", 7, 15}};
  if (name == "email") return {{R"([\w%+-]+(\.[\w%+-]+)*@)" + host, 5}};
  if (name == "uri") return {{R"([a-z][a-z0-9+.-]*:[\w.~:/?#@!$&'()*+,;=%-]+)", 3}};
  return std::nullopt;
}

/// With what may follow it stated, XGrammar settles nearly every token when it compiles, and few at each step.
std::string json_string_rule(Rules& rules, std::string_view end, std::string_view next) {
  return rules.add(fmt::format(R"(({0}{2} {1} | {3} {1}) (= [ \n\t]* [,}}\]:)]))", end, next, kPlainInJson,
                               rules.add(std::string(kEscapeInJson))),
                   kAnyCharacterSize);
}

/// Any text, and what closes it.
std::string free_text(Rules& rules, Notation notation) {
  if (notation == Notation::xml_value) {
    return rules.add(text_without(
               {"<parameter=", "</parameter>", "<function=", "</function>", "<tool_call>", "</tool_call>"})) +
           R"( "\n")";
  }
  if (notation == Notation::bare_value) {
    std::vector<std::string> tags;
    for (const reply::ArgumentTags& all : {reply::kKeyTags, reply::kAtemTags}) tags.emplace_back(all.value.close);
    tags.emplace_back(reply::kMessageStart);
    return rules.add(text_without(tags)) + R"( "<")";
  }
  if (notation == Notation::gemma) {
    const std::string quote(reply::kGemmaQuote);
    return rules.add(text_without({quote})) + " " + literal(quote);
  }
  return json_string_rule(rules, R"("\"" | )", std::string(1, Rules::kItself));
}

/// One that can start neither an escape nor a tag.
std::string_view plain_character(Notation notation) {
  return notation == Notation::json ? kPlainInJson : notation == Notation::gemma ? "[^<]" : R"([^<\n])";
}

/// The same as `free_text`, with a rule for each of the first characters.
std::string text_of_at_least(Rules& rules, int64_t least, Notation notation) {
  std::string rest = free_text(rules, notation);
  for (int64_t i = 0; i < least; ++i) {
    rest = notation == Notation::json
               ? json_string_rule(rules, "", rest)
               : rules.add(fmt::format("{} {}", plain_character(notation), rest), kAnyCharacterSize);
  }
  return rest;
}

}  // namespace

std::optional<std::string> string_expression(Rules& rules, const Schema& schema, Notation notation) {
  const int64_t least = schema.least("minLength");
  const int64_t most = schema.most("maxLength");
  if (most >= 0 && least > most) return std::nullopt;
  const Schema::Parts patterns = schema.all("pattern");
  if (patterns.size() > 1) refuse_keyword("pattern", "two apply to one string");
  std::optional<StringFormat> format = schema.has("format") ? find_format(*schema.all("format")[0]) : std::nullopt;
  if (format && (least > format->shortest || (most >= 0 && (format->longest < 0 || most < format->longest)))) {
    if (format->longest >= 0) refuse_keyword("format", "`minLength` or `maxLength` excludes some of its strings");
    format.reset();  // the length is an assertion, and comes first
  }

  const std::string quote(notation == Notation::json ? "\"" : notation == Notation::gemma ? reply::kGemmaQuote : "");
  const std::string_view close = quote.empty() ? value_end(notation) : quote;
  std::optional<std::string> rest;
  if (!patterns.empty()) {
    if (!patterns[0]->is_string()) refuse_keyword("pattern", "it is not a string");
    rest = pattern_expression(rules, {patterns[0]->get_ref<const std::string&>(), "pattern", least, most}, close);
  } else if (format) {
    rest = pattern_expression(rules, {"^" + format->pattern + "$", "format"}, close);
  } else if (least > kMostRulesForLength || most >= 0) {  // see pattern.cpp for why there are no escapes
    rest = fmt::format("{}{} {}", plain_character(notation), counts(least, most), literal(close));
  } else {
    rest = text_of_at_least(rules, least, notation);
  }
  return rest ? literal(quote) + " " + *rest : rest;
}

}  // namespace bitmill::grammar
