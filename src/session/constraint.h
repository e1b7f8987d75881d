// The grammar that a query holds its answer to.
#pragma once

#include <cstdint>
#include <span>

#include "grammar/compiler.h"
#include "session/query.h"

namespace bitmill {

/// Takes up to seconds. Throws a FieldError for a constraint that cannot be enforced.
Grammar grammar_of(const Query& query, const Prompt& prompt, const ModelText& text,
                   std::span<const int32_t> end_tokens);

}  // namespace bitmill
