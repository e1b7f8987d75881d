#include "session/constraint.h"

#include <algorithm>

#include "base/error.h"
#include "session/field.h"

namespace bitmill {
namespace {

constexpr size_t kMaxSourceMib = 1;

[[noreturn]] void refuse(const std::string& cause) { throw FieldError(cause, "", "invalid_constraint"); }

OutputConstraint constraint_of(const Query& query) {
  using Kind = OutputConstraint::Kind;
  OutputConstraint constraint;
  const GenerateOptions& asked = query.options;
  for (const auto& [kind, source] :
       {std::pair{Kind::json_schema, &asked.json_schema}, {Kind::regex, &asked.regex}, {Kind::gbnf, &asked.grammar}}) {
    if (source->empty()) continue;
    if (constraint.kind != Kind::none) refuse("an answer may be held to only one of a schema, a regex and a grammar");
    if (source->size() > kMaxSourceMib << 20) {  // here, so that it neither is copied nor waits its turn to be compiled
      refuse(fmt::format("the constraint on the output is over the limit of {} MiB", kMaxSourceMib));
    }
    constraint = {kind, *source};
  }
  if (const auto* conversation = std::get_if<Conversation>(&query.input)) {
    constraint.call_required = conversation->call_required;
    constraint.required_tool = conversation->required_tool;
  }
  return constraint;
}

/// A model that has only read how to call is held to that, where the schemas allow.
Grammar compile(const GrammarCompiler& compiler, const OutputConstraint& constraint, const ReplyFormat& format,
                bool taught_tools, std::span<const int32_t> end_tokens) try {
  ReplyFormat held = format;
  for (Tool& tool : held.tools) tool.strict |= taught_tools;
  return compiler.compile(constraint, held, end_tokens);
} catch (const Error& error) {
  if (error.kind() != ErrorKind::invalid_argument) throw;
  if (!taught_tools) refuse(error.what());
  return compile(compiler, constraint, format, /*taught_tools=*/false, end_tokens);
}

}  // namespace

std::function<Grammar()> grammar_of(const Query& query, const Prompt& prompt, const ModelText& text,
                                    std::vector<int32_t> end_tokens) {
  const ReplyFormat& format = prompt.format;
  if (!format.tools.empty() && format.calls == CallForm::none) {
    throw FieldError("`tools` needs a syntax for calls that bitmill can read, and this chat template has another",
                     "tools", "unsupported_parameter");
  }
  OutputConstraint constraint = constraint_of(query);
  if (!constraint.covers_reply() && !prompt.taught_tools && std::ranges::none_of(format.tools, &Tool::strict)) {
    return {};
  }
  return [compiler = text.grammars(), constraint = std::move(constraint), format, taught = prompt.taught_tools,
          ends = std::move(end_tokens)] { return compile(compiler, constraint, format, taught, ends); };
}

}  // namespace bitmill
