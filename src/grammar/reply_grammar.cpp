#include "grammar/reply_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "grammar/calls.h"
#include "grammar/json_schema.h"
#include "text/exact_json.h"
#include "text/markers.h"
#include "text/reply/messages.h"
#include "text/unicode.h"

namespace bitmill::grammar {
namespace {

using Kind = OutputConstraint::Kind;

OrderedJson parse_schema(std::string_view source) {
  try {
    return parse_exact_json(source, "the schema");
  } catch (const Error& error) {
    throw Error(ErrorKind::invalid_argument, error.what());  // it is an argument, not a file
  }
}

/// Harmony's may name the answer's type.
std::string answer_header(const ReplyFormat& format) {
  if (!format.has_messages()) return "";
  if (format.calls == CallForm::harmony) return R"("<|channel|>final" " <|constrain|>json"? "<|message|>" )";
  return literal(reply::kAtem.answer) + " ";
}

/// What may come before the answer. A model reasons only if the prompt has begun that, or it has a token to begin with.
std::string reasoning_expression(Rules& rules, const ReplyFormat& format, const Tokenizer& tokenizer) {
  const auto until = [&](std::string_view close) {
    return fmt::format(R"({} {} "\n"{{0,2}})", rules.add(text_without({std::string(close)})), literal(close));
  };
  if (format.raw) return "";
  if (format.has_messages()) {
    const reply::MessageSyntax& syntax = reply::message_syntax(format.calls);
    std::string rest =
        fmt::format("{} {} {}", message_text_rule(rules), literal(syntax.end), literal(reply::kMessageStart));
    if (!format.reasoning_end.empty()) return rest;
    return format.continues ? "" : fmt::format("({} {})?", literal(syntax.reasoning), rest);
  }
  if (!format.reasoning_end.empty()) return until(format.reasoning_end);
  for (const auto& [open, close] : reply::kReasoning) {
    const std::string_view marker = open.substr(0, text::marker_length(open));
    const std::vector<int32_t> ids = tokenizer.encode(marker, {.add_special = false});
    if (ids.empty() || tokenizer.piece(ids.back()) != marker) continue;
    return fmt::format("(Token({}) {} {})?", ids.back(), literal(open.substr(marker.size())), until(close));
  }
  return "";
}

}  // namespace

ReplyGrammar reply_grammar(const OutputConstraint& constraint, const ReplyFormat& format, const Tokenizer& tokenizer) {
  const bool has_tools = !format.tools.empty() && format.calls != CallForm::none;
  const bool strict = has_tools && std::ranges::any_of(format.tools, &Tool::strict);
  const bool whole = constraint.covers_reply();
  if (!whole && !strict) return {};
  if (constraint.call_required && !has_tools) {
    fail(ErrorKind::invalid_argument, "a call is required, but the model has been given no tool that it can call");
  }
  if (whole && format.continues && format.reasoning_end.empty()) {
    fail(ErrorKind::invalid_argument, "a constrained answer cannot continue the assistant's last message");
  }
  std::string_view source = constraint.source;
  require_utf8(source, "the constraint on the output");
  if (source.starts_with(kByteOrderMark)) source.remove_prefix(kByteOrderMark.size());

  const auto after_reasoning = [&](Rules& rules, const std::string& rest) {
    rules.define(std::string(kRootRule), reasoning_expression(rules, format, tokenizer) + " " + rest);
    return rules.text();
  };
  ReplyGrammar result;
  Rules rules;
  std::vector<std::string> options;
  if (!whole) options.push_back(text_with_calls_rule(rules, format));
  if (whole && has_tools)
    options.push_back(calls_rule(rules, format, constraint.call_required ? constraint.required_tool : ""));
  const Kind kind = constraint.call_required ? Kind::none : constraint.kind;
  if (kind == Kind::regex || kind == Kind::gbnf) {
    result.answer = kind == Kind::gbnf ? parse_gbnf(source) : parse_regex(source, "the regular expression");
    Rules own;
    result.opening = after_reasoning(own, answer_header(format) + literal(""));
  } else if (kind != Kind::none) {
    const OrderedJson schema = kind == Kind::json_object ? OrderedJson{{"type", "object"}} : parse_schema(source);
    options.push_back(answer_header(format) + schema_rule(rules, schema));
  }
  if (!options.empty()) result.whole = after_reasoning(rules, any_of(options));
  return result;
}

}  // namespace bitmill::grammar
