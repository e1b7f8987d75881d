// The parameters of a call as Qwen3-Coder and Qwen3.5 write them.
#pragma once

#include <string>
#include <string_view>

#include "io/json.h"
#include "text/reply/cursor.h"
#include "text/reply/schema.h"

namespace bitmill::reply {

constexpr std::string_view kFunctionOpen = "<function=";
constexpr std::string_view kFunctionClose = "</function>";

/// The rest of a tag such as `<function=NAME>`, from after the equals sign. Empty if it is not one.
std::string read_tag_name(Cursor& cursor);

/// From after `<function=NAME>` to where `</function>` belongs.
OrderedJson read_xml_arguments(Cursor& cursor, const Schema& schema);

}  // namespace bitmill::reply
