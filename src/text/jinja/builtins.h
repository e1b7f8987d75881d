// Jinja's filters, tests and global functions, with those that `transformers` adds for chat templates.
#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace bitmill::jinja {

using Filter = Value (*)(const Value& value, Arguments& arguments);
using Test = bool (*)(const Value& value, Arguments& arguments);

/// Both throw `unsupported` for a name that is not known.
Filter find_filter(std::string_view name);
Test find_test(std::string_view name);

/// Undefined for a name that is not known. `namespace` is the renderer's.
Value find_global(std::string_view name);

/// The entries that `dict(...)` and `namespace(...)` are given.
Entries entries_from(Arguments& arguments);

}  // namespace bitmill::jinja
