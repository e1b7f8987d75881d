// The grammar of a whole reply: free reasoning, and then a constrained answer or calls.
#pragma once

#include <string>
#include <string_view>

#include "grammar/constraint.h"
#include "grammar/term.h"
#include "text/reply/format.h"
#include "text/tokenizer.h"

namespace bitmill::grammar {

constexpr std::string_view kRootRule = ".reply";

/// The reply fits `whole`, or else `opening` and then `answer`. The two texts are in XGrammar's EBNF, or empty.
struct ReplyGrammar {
  std::string whole;
  std::string opening;
  Language answer;
};

ReplyGrammar reply_grammar(const OutputConstraint& constraint, const ReplyFormat& format, const Tokenizer& tokenizer);

}  // namespace bitmill::grammar
