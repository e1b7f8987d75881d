#include "grammar/strings.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "grammar/regex.h"
#include "text/reply/literal.h"

namespace bitmill::grammar {
namespace {

constexpr std::string_view kPlainInJson = R"([^"\\\u0000-\u001f])";
/// No half of a surrogate pair, which would be no text by itself and would upset the count of characters.
constexpr std::string_view kEscapeInJson =
    R"("\\" (["\\/bfnrt] | "u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F] [0-9a-fA-F]))";

/// Empty for a format that is only an annotation here, as JSON Schema allows any to be.
std::string format_pattern(const OrderedJson& name) {
  const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date = R"(([1-9]\d{3}-)" + day + "|" + leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string host = R"([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)+)";
  if (name == "date") return date;
  if (name == "time") return time;
  if (name == "date-time") return date + "T" + time;
  if (name == "uuid") return "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}";
  if (name == "ipv4") return byte + R"((\.)" + byte + "){3}";
  if (name == "email") return R"([\w%+-]+(\.[\w%+-]+)*@)" + host;
  return name == "uri" ? R"([a-z][a-z0-9+.-]*:[\w.~:/?#@!$&'()*+,;=%-]+)" : "";
}

/// A grammar cannot count within any pattern, but it can in the commonest: one repeated class, as in `^[a-z]+$`.
std::optional<std::string> counted_pattern(const std::string& pattern, int64_t least, int64_t most) {
  const bool repeats = pattern.starts_with('^') && (pattern.ends_with("+$") || pattern.ends_with("*$"));
  const std::string unit = repeats ? pattern.substr(1, pattern.size() - 3) : "";
  const bool is_class = unit.starts_with('[') && unit.find(']') == unit.size() - 1;
  if (!is_class && !(unit.size() == 2 && unit[0] == '\\') && unit != ".") {
    refuse_keyword(least > 0 ? "minLength" : "maxLength", "it stands beside `pattern`");
  }
  if (pattern.ends_with("+$")) least = std::max<int64_t>(least, 1);
  if (most >= 0 && least > most) return std::nullopt;
  return fmt::format("^{}{{{},{}}}$", unit, least, most < 0 ? "" : std::to_string(most));
}

std::string free_string(Rules& rules, Notation notation) {
  if (notation == Notation::xml_value) {
    return rules.add(
        text_without({"<parameter=", "</parameter>", "<function=", "</function>", "<tool_call>", "</tool_call>"}));
  }
  if (notation == Notation::gemma) {
    const std::string quote(reply::kGemmaQuote);
    return fmt::format("{0} {1} {0}", literal(quote), rules.add(text_without({quote})));
  }
  // With what may follow it stated, XGrammar settles nearly every token when it compiles, and few at each step.
  const std::string body = fmt::format(R"(("\"" | {1} {0} | {2} {0}) (= [ \n\t]* [,}}\]:]))", Rules::kItself,
                                       kPlainInJson, rules.add(std::string(kEscapeInJson)));
  return R"("\"" )" + rules.add(body, kClassSize);
}

}  // namespace

std::optional<std::string> string_expression(Rules& rules, const Schema& schema, Notation notation) {
  const int64_t least = schema.least("minLength");
  const int64_t most = schema.most("maxLength");
  if (most >= 0 && least > most) return std::nullopt;
  const bool counted = least > 0 || most >= 0;
  const Schema::Parts patterns = schema.all("pattern");
  if (patterns.size() > 1) refuse_keyword("pattern", "two apply to one string");
  const std::string format = schema.has("format") ? format_pattern(*schema.all("format")[0]) : "";

  std::string inside;
  if (!patterns.empty()) {
    if (!patterns[0]->is_string()) refuse_keyword("pattern", "it is not a string");
    const auto& stated = patterns[0]->get_ref<const std::string&>();
    const std::optional<std::string> pattern = counted ? counted_pattern(stated, least, most) : stated;
    if (!pattern) return std::nullopt;
    inside = pattern_rule(rules, *pattern, "pattern");
  } else if (counted) {
    // Without escapes, a string that has no `<` cannot run into the marker that closes it.
    const std::string character = notation == Notation::json
                                      ? fmt::format("{} | {}", kPlainInJson, rules.add(std::string(kEscapeInJson)))
                                      : "[^<]";
    inside = rules.add(repeated(rules.add(character), least, most),
                       kClassSize * std::min(std::max(least, most), kUnrolledRepeats));
  } else if (!format.empty()) {
    inside = pattern_rule(rules, "^" + format + "$", "format");
  } else {
    return free_string(rules, notation);
  }
  const std::string_view quote = notation == Notation::json    ? "\""
                                 : notation == Notation::gemma ? reply::kGemmaQuote
                                                               : "";
  return fmt::format("{0} {1} {0}", literal(quote), inside);
}

}  // namespace bitmill::grammar
