// A transcription as the text of a file.
#pragma once

#include <string>
#include <string_view>

#include "bitmill/transcription.h"

namespace bitmill {

/// Throws `invalid_argument` unless it is one of the formats of `format_transcription`.
void check_transcription_format(std::string_view format);
std::string transcription_file(const Transcription& transcription, std::string_view format);

}  // namespace bitmill
