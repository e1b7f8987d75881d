#include <webp/decode.h>

#include "base/error.h"
#include "media/image/codecs.h"
#include "media/shared_library.h"

namespace bitmill::codecs {
namespace {

struct LibWebp {
  SharedLibrary library{{"libwebp.so.7", "libwebp.7.dylib"}, "reading a WebP file", "libwebp7"};
  BITMILL_LIBRARY_FUNCTION(WebPDecodeRGBAInto);
};

}  // namespace

Samples decode_webp(std::string_view file, const ImageHeader& header, std::string_view name) {
  static const LibWebp webp;
  Samples samples{std::vector<uint8_t>(header.stored.area() * 4), 4};
  if (webp.WebPDecodeRGBAInto(reinterpret_cast<const uint8_t*>(file.data()), file.size(), samples.bytes.data(),
                              samples.bytes.size(), static_cast<int>(header.stored.width * 4)) == nullptr) {
    fail(ErrorKind::invalid_argument, "{} cannot be decoded: its WebP data is damaged", name);
  }
  return samples;
}

}  // namespace bitmill::codecs
