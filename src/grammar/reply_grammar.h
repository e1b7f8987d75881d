// The grammar of a whole reply: free reasoning, and then a constrained answer or calls.
#pragma once

#include <string>
#include <string_view>

#include "grammar/constraint.h"
#include "text/reply/format.h"
#include "text/tokenizer.h"

namespace bitmill::grammar {

constexpr std::string_view kRootRule = ".reply";

/// In XGrammar's EBNF. Empty if nothing is constrained.
std::string reply_grammar(const OutputConstraint& constraint, const ReplyFormat& format, const Tokenizer& tokenizer);

}  // namespace bitmill::grammar
