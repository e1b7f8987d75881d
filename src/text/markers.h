// Tells a chat's markup from ordinary vocabulary by its spelling, since tokenizers flag only some of it as special.
#pragma once

#include <cstddef>
#include <string_view>

namespace bitmill::text {

/// The length of the marker that `text` starts with, or 0. A marker is a name in brackets, such as `</think>`,
/// `<|tool_call>` or `[INST]`. The HTML tags that vocabularies hold for the sake of web pages are not markers.
size_t marker_length(std::string_view text);

/// Whether an added token with this text is markup.
bool is_marker(std::string_view token);

}  // namespace bitmill::text
