// The pages of an Ogg file.
#pragma once

#include <cstdint>
#include <string_view>

#include "media/audio/container.h"

namespace bitmill::container {

/// As `check_container`, for a file that starts with a page.
CheckedSound check_ogg(std::string_view file, std::string_view name);

/// Of a whole page. Its own checksum counts as zeros.
uint32_t ogg_checksum(std::string_view page);

}  // namespace bitmill::container
