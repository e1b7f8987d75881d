// Runs a parsed template.
#pragma once

#include "text/jinja/syntax.h"

namespace bitmill::jinja {

/// `variables` is a dict. Throws `invalid_argument`, with the line, if the template fails or passes a limit.
MarkedText render(const Node& root, const Value& variables);

}  // namespace bitmill::jinja
