// llama.cpp's grammars in XGrammar's EBNF, which is nearly the same.
#pragma once

#include <string>
#include <string_view>

namespace bitmill::grammar {

/// Keeps the lines, so that errors name the user's. Throws `invalid_argument` for a grammar beyond the limits.
std::string ebnf_of_gbnf(std::string_view source);

}  // namespace bitmill::grammar
