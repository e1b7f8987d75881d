// Calls as DeepSeek and Kimi write them: one section, in which each call has markers of its own.
#pragma once

#include <string>
#include <string_view>

#include "text/reply/cursor.h"
#include "text/reply/format.h"

namespace bitmill::reply {

struct ListMarkers {
  Markers section;
  Markers call;
  std::string_view separator;  // before the arguments
};

inline constexpr ListMarkers kDeepSeekCalls{{"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"},
                                            {"<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"},
                                            "<｜tool▁sep｜>"};
inline constexpr ListMarkers kKimiCalls{{"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"},
                                        {"<|tool_call_begin|>", "<|tool_call_end|>"},
                                        "<|tool_call_argument_begin|>"};

/// Null for any other form.
const ListMarkers* list_markers_of(CallForm form);

/// From after a call's opening marker to its arguments. Returns the tool's name.
std::string read_listed_name(Cursor& cursor, const ListMarkers& markers);

}  // namespace bitmill::reply
