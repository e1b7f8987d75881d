// One function for each library. The header has been read and checked, and the result is as it is stored.
#pragma once

#include <string_view>

#include "media/image/header.h"

namespace bitmill::codecs {

/// [height, width, channels]. A fourth channel is alpha or, in JPEG, black.
struct Samples {
  std::vector<uint8_t> bytes;
  int64_t channels = Pixels::kChannels;
};

Samples decode_jpeg(std::string_view file, const ImageHeader& header, std::string_view name);
Samples decode_png(std::string_view file, const ImageHeader& header, std::string_view name);
Samples decode_webp(std::string_view file, const ImageHeader& header, std::string_view name);

}  // namespace bitmill::codecs
