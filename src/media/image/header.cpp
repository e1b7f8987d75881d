// Walks a file's segments or chunks to the last. Decoders would fill in what a file lacks, so its end is checked here.
#include "media/image/header.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/error.h"

namespace bitmill {
namespace {

using namespace std::string_view_literals;

constexpr auto kInvalid = ErrorKind::invalid_argument;
constexpr auto kExifMark = "Exif\0\0"sv;

bool has_at(std::string_view file, size_t offset, std::string_view mark) {
  return offset <= file.size() && file.substr(offset).starts_with(mark);
}

uint32_t number_in(std::string_view bytes, bool big_endian) {
  uint32_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    value = value << 8U | static_cast<uint8_t>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  }
  return value;
}

/// EXIF is a TIFF directory. As in viewers, one that is damaged leaves the image as it is stored.
int orientation_in(std::string_view tiff) {
  constexpr uint32_t kOrientationTag = 0x112;
  constexpr size_t kEntryBytes = 12;
  if (tiff.starts_with(kExifMark)) tiff.remove_prefix(kExifMark.size());
  const auto number = [&](size_t at, size_t bytes) {
    return at + bytes <= tiff.size() ? number_in(tiff.substr(at, bytes), tiff.starts_with("MM")) : 0;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; number(2, 2) == 42 && i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const uint32_t value = number(entry + 8, number(entry + 2, 2) == 4 ? 4 : 2);  // type 4 is a long
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

/// A file, or a part of one, that must hold whatever is asked of it.
struct Bytes {
  std::string_view all;
  std::string_view name;

  [[nodiscard]] Bytes part(size_t at, size_t count) const {
    if (at > all.size() || count > all.size() - at) fail(kInvalid, "{} is cut off or damaged: it ends too soon", name);
    return {all.substr(at, count), name};
  }
  [[nodiscard]] int64_t big(size_t at, size_t count) const { return number_in(part(at, count).all, true); }
  [[nodiscard]] int64_t little(size_t at, size_t count) const { return number_in(part(at, count).all, false); }
};

/// Samsung's phones append blocks, and then a directory of how far back each starts, with its length and a mark.
Bytes before_trailer(const Bytes& file) {
  constexpr size_t kEntryBytes = 12;  // and as many before the first
  if (!file.all.ends_with("SEFT") || file.all.size() < 8) return file;
  const size_t end = file.all.size() - 8;
  const size_t directory = end - std::min<size_t>(file.little(end, 4), end);
  if (!has_at(file.all, directory, "SEFH")) return file;
  const auto count = static_cast<size_t>(file.little(directory + 8, 4));
  size_t farthest = 0;
  for (size_t i = 1; i <= count && directory + (i + 1) * kEntryBytes <= end; ++i) {
    farthest = std::max<size_t>(farthest, file.little(directory + i * kEntryBytes + 4, 4));
  }
  return farthest < directory ? file.part(0, directory - farthest) : file;
}

ImageHeader read_jpeg(const Bytes& whole) {
  const Bytes file = before_trailer(whole);
  ImageHeader header{ImageKind::jpeg};
  std::optional<int> orientation;
  for (size_t at = 2;;) {
    header.jpeg_bytes = std::min(file.all.find('\xFF', at), file.all.size());
    // In a panorama the trailer takes the place of the end marker.
    if (header.jpeg_bytes == file.all.size() && file.all.size() < whole.all.size()) break;
    at = header.jpeg_bytes + 1;
    const int64_t marker = file.big(at, 1);
    if (marker == 0xD9) break;
    // Padding, a byte of a scan's data, or a marker with no segment.
    if (marker == 0xFF || marker < 0xC0 || (marker >= 0xD0 && marker <= 0xD8)) continue;
    const int64_t length = std::max<int64_t>(file.big(at + 1, 2), 2);
    const Bytes segment = file.part(at + 3, length - 2);
    const bool starts_frame = marker < 0xD0 && marker != 0xC4 && marker != 0xC8 && marker != 0xCC;
    if (starts_frame && header.stored == Extent()) {
      header.stored = {segment.big(3, 2), segment.big(1, 2)};
      header.is_cmyk = segment.big(5, 1) == 4;
      if (header.stored.area() == 0) break;
    }
    if (marker == 0xE1 && !orientation && segment.all.starts_with(kExifMark)) orientation = orientation_in(segment.all);
    at += 1 + length;
  }
  header.orientation = orientation.value_or(1);
  return header;
}

ImageHeader read_png(const Bytes& file) {
  constexpr size_t kFrameBytes = 12;  // a chunk's length, type and checksum
  ImageHeader header{ImageKind::png};
  if (file.part(12, 4).all == "IHDR") header.stored = {file.big(16, 4), file.big(20, 4)};
  for (size_t at = 8; file.part(at, kFrameBytes).all.substr(4, 4) != "IEND";) {
    const Bytes data = file.part(at + 8, file.big(at, 4));
    if (has_at(file.all, at + 4, "eXIf")) header.orientation = orientation_in(data.all);
    at += data.all.size() + kFrameBytes;
  }
  return header;
}

ImageHeader read_webp(const Bytes& whole) {
  constexpr int64_t kSideMask = (1 << 14) - 1;
  ImageHeader header{ImageKind::webp};
  const Bytes file = whole.part(8, whole.little(4, 4));
  for (size_t at = 4; at + 8 <= file.all.size();) {
    const std::string_view type = file.all.substr(at, 4);
    const Bytes data = file.part(at + 8, file.little(at + 4, 4));
    if (type == "ANIM") fail(kInvalid, "{} is an animation; save one frame of it", file.name);
    if (type == "EXIF") header.orientation = orientation_in(data.all);
    if (header.stored == Extent() && type == "VP8 ") {
      header.stored = {data.little(6, 2) & kSideMask, data.little(8, 2) & kSideMask};
    } else if (header.stored == Extent() && type == "VP8L") {
      header.stored = {(data.little(1, 4) & kSideMask) + 1, (data.little(1, 4) >> 14 & kSideMask) + 1};
    }
    at += 8 + data.all.size() + data.all.size() % 2;
  }
  return header;
}

std::optional<ImageKind> kind_of(std::string_view file) {
  if (file.starts_with("\xFF\xD8\xFF")) return ImageKind::jpeg;
  if (file.starts_with("\x89PNG\r\n\x1A\n")) return ImageKind::png;
  if (file.starts_with("RIFF") && has_at(file, 8, "WEBP")) return ImageKind::webp;
  return std::nullopt;
}

/// So that a few bytes cannot ask for the memory of a large image. In JPEG's Huffman coding a block of 64 pixels takes
/// a bit at least, and in PNG a pixel does, before a compression by at most 1,032. WebP has no such bound.
int64_t most_pixels_in_a_byte(ImageKind kind) {
  return kind == ImageKind::jpeg ? 8 * 64 : kind == ImageKind::png ? 8 * 1032 : INT64_MAX;
}

[[noreturn]] void refuse_kind(std::string_view file, std::string_view name) {
  struct Other {
    size_t offset;
    std::string_view mark;
    const char* what;
  };
  constexpr std::array kOthers{
      Other{0, "GIF8", "a GIF"},      Other{0, "BM", "a BMP"},       Other{0, "II*\0"sv, "a TIFF"},
      Other{0, "MM\0*"sv, "a TIFF"},  Other{4, "ftyphei", "a HEIC"}, Other{4, "ftypmif", "a HEIF"},
      Other{4, "ftypavi", "an AVIF"}, Other{0, "%PDF", "a PDF"},     Other{0, "<", "an HTML, SVG or XML"}};
  if (file.empty()) fail(kInvalid, "{} is empty", name);
  for (const auto& [offset, mark, what] : kOthers) {
    if (has_at(file, offset, mark)) fail(kInvalid, "{} is {} file; save the image as JPEG, PNG or WebP", name, what);
  }
  fail(kInvalid, "{} is not a JPEG, PNG or WebP file", name);
}

}  // namespace

ImageHeader read_image_header(std::string_view file, std::string_view name) {
  const std::optional<ImageKind> kind = kind_of(file);
  if (!kind) refuse_kind(file, name);
  const auto read = kind == ImageKind::jpeg ? read_jpeg : kind == ImageKind::png ? read_png : read_webp;
  const ImageHeader header = read({file, name});
  const auto [width, height] = header.upright();
  if (width == 0 || height == 0) fail(kInvalid, "{} is damaged: it has no size", name);
  if (width > kMaxImagePixels / height) {
    fail(kInvalid, "{} has {} x {} pixels, and the limit is {} in all; shrink it", name, width, height,
         kMaxImagePixels);
  }
  if (std::max(width, height) > kMaxAspectRatio * std::min(width, height)) {
    fail(kInvalid, "{} has {} x {} pixels, and one side may be at most {} times the other; crop it", name, width,
         height, kMaxAspectRatio);
  }
  if (width * height / most_pixels_in_a_byte(header.kind) > std::ssize(file)) {
    fail(kInvalid, "{} is cut off or damaged: {} bytes cannot hold {} x {} pixels", name, file.size(), width, height);
  }
  return header;
}

std::string_view image_media_type(std::string_view file) {
  const std::optional<ImageKind> kind = kind_of(file);
  if (!kind) return "application/octet-stream";
  return kind == ImageKind::jpeg ? "image/jpeg" : kind == ImageKind::png ? "image/png" : "image/webp";
}

}  // namespace bitmill
