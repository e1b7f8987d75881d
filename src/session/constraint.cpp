#include "session/constraint.h"

#include "base/error.h"
#include "session/field.h"

namespace bitmill {
namespace {

OutputConstraint constraint_of(const Query& query) {
  using Kind = OutputConstraint::Kind;
  OutputConstraint constraint;
  const GenerateOptions& asked = query.options;
  for (const auto& [kind, source] :
       {std::pair{Kind::json_schema, &asked.json_schema}, {Kind::regex, &asked.regex}, {Kind::gbnf, &asked.grammar}}) {
    if (source->empty()) continue;
    if (constraint.kind != Kind::none) {
      fail(ErrorKind::invalid_argument, "an answer may be held to only one of a schema, a regex and a grammar");
    }
    constraint = {kind, *source};
  }
  if (const auto* conversation = std::get_if<Conversation>(&query.input)) {
    constraint.call_required = conversation->call_required;
    constraint.required_tool = conversation->required_tool;
  }
  return constraint;
}

}  // namespace

Grammar grammar_of(const Query& query, const Prompt& prompt, const ModelText& text,
                   std::span<const int32_t> end_tokens) {
  if (!prompt.format.tools.empty() && prompt.format.calls == CallForm::none) {
    throw FieldError("`tools` needs a syntax for calls that bitmill can read, and this chat template has another",
                     "tools", "unsupported_parameter");
  }
  try {
    const OutputConstraint constraint = constraint_of(query);
    if (prompt.taught_tools) {  // the model has only read how to call, so it is held to that where the schemas allow
      ReplyFormat strict = prompt.format;
      for (Tool& tool : strict.tools) tool.strict = true;
      try {
        return text.grammars().compile(constraint, strict, end_tokens);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::invalid_argument) throw;
      }
    }
    return text.grammars().compile(constraint, prompt.format, end_tokens);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid_argument) throw;
    throw FieldError(error.what(), "", "invalid_constraint");
  }
}

}  // namespace bitmill
