// What can be known of a JPEG, PNG or WebP file without decoding it, and so without its library.
#pragma once

#include <cstdint>
#include <string_view>

#include "media/image/pixels.h"

namespace bitmill {

constexpr int64_t kMaxImagePixels = int64_t{1} << 27;
constexpr int64_t kMaxAspectRatio = 200;

enum class ImageKind { jpeg, png, webp };

struct ImageHeader {
  ImageKind kind = ImageKind::jpeg;
  Extent stored;
  int orientation = 1;  // as in EXIF: from 5 on, rows and columns change places
  bool is_cmyk = false;
  size_t jpeg_bytes = 0;  // before the end marker, or before where that should be

  [[nodiscard]] Extent upright() const { return orientation < 5 ? stored : Extent{stored.height, stored.width}; }
};

/// Goes by the content alone. Throws `invalid_argument`, starting with `name`, for another kind of file, for one that
/// is cut off, and for one beyond the limits above.
ImageHeader read_image_header(std::string_view file, std::string_view name);

/// Such as "image/png". Never fails: what is none of the three is "application/octet-stream".
std::string_view image_media_type(std::string_view file);

}  // namespace bitmill
