// From a file's bytes to what a viewer would show.
#pragma once

#include <string_view>

#include "media/image/pixels.h"

namespace bitmill {

/// The image upright and in RGB, with anything transparent laid over white. As in Pillow, colour profiles and gamma are
/// ignored. Throws like `read_image_header`, also for damaged data, and `unsupported` if the library is not installed.
Pixels decode_image(std::string_view file, std::string_view name);

}  // namespace bitmill
