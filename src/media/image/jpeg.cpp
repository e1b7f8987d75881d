// Through libjpeg-turbo's own interface, which unlike libjpeg's is the same on every system.
#include <turbojpeg.h>

#include <memory>
#include <new>

#include "base/error.h"
#include "media/image/codecs.h"
#include "media/shared_library.h"

namespace bitmill::codecs {
namespace {

struct TurboJpeg {
  SharedLibrary library{{"libturbojpeg.so.0", "libturbojpeg.0.dylib"}, "reading a JPEG file", "libturbojpeg0"};
  BITMILL_LIBRARY_FUNCTION(tjInitDecompress);
  BITMILL_LIBRARY_FUNCTION(tjDecompress2);
  BITMILL_LIBRARY_FUNCTION(tjGetErrorCode);
  BITMILL_LIBRARY_FUNCTION(tjGetErrorStr2);
  BITMILL_LIBRARY_FUNCTION(tjDestroy);
};

/// Warnings that cameras' and editors' files cause, and that cost no pixel.
bool is_harmless(std::string_view warning) {
  for (const char* words : {"extraneous bytes", "Invalid SOS parameters", "unknown JFIF revision", "Unknown Adobe"}) {
    if (warning.find(words) != std::string_view::npos) return true;
  }
  return false;
}

}  // namespace

Samples decode_jpeg(std::string_view file, const ImageHeader& header, std::string_view name) {
  static const TurboJpeg turbo;
  const std::unique_ptr<void, int (*)(tjhandle)> decoder(turbo.tjInitDecompress(), turbo.tjDestroy);
  if (!decoder) throw std::bad_alloc();
  Samples samples{.channels = header.is_cmyk ? 4 : 3};
  samples.bytes.resize(header.stored.area() * samples.channels);
  const int status = turbo.tjDecompress2(decoder.get(), reinterpret_cast<const uint8_t*>(file.data()), file.size(),
                                         samples.bytes.data(), static_cast<int>(header.stored.width), /*pitch=*/0,
                                         static_cast<int>(header.stored.height), header.is_cmyk ? TJPF_CMYK : TJPF_RGB,
                                         TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS);
  if (status == 0) return samples;
  const bool only_warned = turbo.tjGetErrorCode(decoder.get()) == TJERR_WARNING;
  const std::string_view problem = turbo.tjGetErrorStr2(decoder.get());
  if (only_warned && is_harmless(problem)) return samples;
  fail(ErrorKind::invalid_argument, "{} cannot be decoded: {}", name, problem);
}

}  // namespace bitmill::codecs
