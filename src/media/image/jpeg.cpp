// Through libjpeg-turbo's own interface, which unlike libjpeg's is the same on every system.
#include <turbojpeg.h>

#include <algorithm>
#include <memory>
#include <new>
#include <string>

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

/// libjpeg tells only of a file's first fault, so those that cameras and editors leave before the first scan, and that
/// cost no pixel, are taken out: bytes between segments, an unknown JFIF version, a sequential scan's unused fields,
/// Adobe's code for the colours of another count of channels.
std::string with_clean_header(std::string_view file, bool is_cmyk) {
  std::string clean(file.substr(0, 2));
  bool is_sequential = false;
  for (size_t at = file.find('\xFF', 2); at < file.size() - 3; at = file.find('\xFF', at)) {
    const auto byte = [&](size_t offset) -> size_t { return static_cast<uint8_t>(file[at + offset]); };
    const size_t marker = byte(1);
    if (marker == 0xFF || marker < 0xC0 || (marker >= 0xD0 && marker <= 0xD9)) {
      ++at;
      continue;
    }
    std::string segment(file.substr(at, 2 + std::max<size_t>(byte(2) << 8U | byte(3), 2)));
    is_sequential |= marker == 0xC0 || marker == 0xC1;
    if (marker == 0xE0 && segment.size() > 9 && segment.compare(4, 4, "JFIF") == 0) segment[9] = 1;
    if (marker == 0xEE && segment.size() > 15 && segment.compare(4, 5, "Adobe") == 0 && segment[15] != 0) {
      segment[15] = is_cmyk ? 2 : 1;
    }
    if (marker == 0xDA && is_sequential && segment.size() > 7) segment.replace(segment.size() - 3, 3, {0, 63, 0});
    clean += segment;
    at += segment.size();
    if (marker == 0xDA) return clean.append(file.substr(at));
  }
  return clean;
}

/// Webcams pad their data before a restart marker or the end.
bool is_padding(std::string_view warning) {
  return warning.find("extraneous bytes before marker 0xd") != std::string_view::npos && warning.back() <= '9';
}

}  // namespace

Samples decode_jpeg(std::string_view file, const ImageHeader& header, std::string_view name) {
  static const TurboJpeg turbo;
  const std::unique_ptr<void, int (*)(tjhandle)> decoder(turbo.tjInitDecompress(), turbo.tjDestroy);
  if (!decoder) throw std::bad_alloc();
  const std::string clean = with_clean_header(file.substr(0, header.jpeg_bytes), header.is_cmyk) + "\xFF\xD9";
  Samples samples{.channels = header.is_cmyk ? 4 : 3};
  samples.bytes.resize(header.stored.area() * samples.channels);
  const int status = turbo.tjDecompress2(decoder.get(), reinterpret_cast<const uint8_t*>(clean.data()), clean.size(),
                                         samples.bytes.data(), static_cast<int>(header.stored.width), /*pitch=*/0,
                                         static_cast<int>(header.stored.height), header.is_cmyk ? TJPF_CMYK : TJPF_RGB,
                                         TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS);
  if (status == 0) return samples;
  const bool only_warned = turbo.tjGetErrorCode(decoder.get()) == TJERR_WARNING;
  const std::string_view problem = turbo.tjGetErrorStr2(decoder.get());
  if (only_warned && is_padding(problem)) return samples;
  fail(ErrorKind::invalid_argument, "{} cannot be decoded: {}", name, problem);
}

}  // namespace bitmill::codecs
