// Resizing that gives the same bytes as Pillow's, which is what models were trained on.
#pragma once

#include "media/image/pixels.h"

namespace bitmill {

Pixels resized(Pixels image, Extent size, Resampling filter);
/// The region lies within the image.
Pixels cropped(const Pixels& image, const Region& region);

}  // namespace bitmill
