// The grammar that a query holds its answer to.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "grammar/compiler.h"
#include "session/query.h"

namespace bitmill {

/// The function compiles it, which takes up to seconds; there is none if the answer is free. Both throw a FieldError
/// for a constraint that cannot be enforced.
std::function<Grammar()> grammar_of(const Query& query, const Prompt& prompt, const ModelText& text,
                                    std::vector<int32_t> end_tokens);

}  // namespace bitmill
