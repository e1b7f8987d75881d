#pragma once

#include <string_view>

namespace bitmill {

/// How many times smaller zlib makes a text. It is high for one that repeats itself.
float compression_ratio(std::string_view text);

}  // namespace bitmill
