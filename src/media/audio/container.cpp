#include "media/audio/container.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/error.h"
#include "media/audio/bytes.h"
#include "media/audio/ogg.h"

namespace bitmill {
namespace {

using namespace container;
using namespace std::string_view_literals;

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMostStrayBytes = 4096;  // which could not hold a word

/// Taggers put ID3 tags before any kind of file, at times several, and zeros after them.
std::string_view after_tags(std::string_view bytes) {
  constexpr size_t kHeader = 10;  // and a footer, if a flag says so
  while (bytes.starts_with("ID3")) {
    const bool has_footer = (number_at(bytes, 5, 1) & 0x10U) != 0;
    bytes = from(bytes, (has_footer ? 2 : 1) * kHeader + number_at(bytes, 6, 4, true, 7));
    bytes = from(bytes, bytes.find_first_not_of('\0'));
  }
  return bytes;
}

/// Of WAV and AIFF: a name, a size, and as many bytes, which all but careless writers fill up to an even count.
struct Chunks {
  std::string_view rest;
  bool big_endian;

  [[nodiscard]] uint64_t size() const { return number_at(rest, 4, 4, big_endian); }
  [[nodiscard]] bool has_whole() const {
    const auto is_text = [](char c) { return c >= ' ' && c <= '~'; };
    return rest.size() >= 8 + size() && std::ranges::all_of(rest.substr(0, 4), is_text);
  }
  [[nodiscard]] bool is_next() const { return has_whole() || rest.starts_with("data"); }
  void skip(uint64_t size) {
    rest = from(rest, 8 + size);
    const Chunks padded{from(rest, 1), big_endian};
    if (size % 2 != 0 && (padded.is_next() || !is_next())) rest = padded.rest;
  }
};

/// A program that writes to a pipe cannot go back to the size, and leaves one near 2^31 or 2^32.
bool is_placeholder(uint64_t size) { return (size >= 0x7F000000 && size <= 0x80000100) || size >> 12 == 0xFFFFF; }

CheckedSound check_chunks(std::string_view file, std::string_view name) {
  const bool is_aiff = file.starts_with("FORM");
  Chunks chunks{from(file, 12), is_aiff || file.starts_with("RIFX")};
  while (!chunks.rest.starts_with(is_aiff ? "SSND" : "data") && chunks.rest.size() >= 8) chunks.skip(chunks.size());
  if (chunks.rest.size() < 8) refuse_cut_sound(name);
  const size_t start = file.size() - chunks.rest.size() + 8;
  const uint64_t size = file.starts_with("RF64") ? number_at(file, 28, 8, false) : chunks.size();
  if (size > file.size()) {  // some writers count the header too
    if (!is_placeholder(size)) refuse_cut_sound(name);
    return {.rest = file};
  }
  for (chunks.skip(size); chunks.has_whole(); chunks.skip(chunks.size())) {
    if (chunks.rest.starts_with(file.substr(0, 4))) refuse_surplus(name);
  }
  if (size == 0 && file.starts_with("RIFF") && chunks.rest.size() == file.size() - start) {  // another placeholder
    return {std::string(file.substr(0, start)).replace(4, 4, 4, '\xFF').replace(start - 4, 4, 4, '\xFF'), chunks.rest};
  }
  const bool is_blank = chunks.rest.find_first_not_of('\0') == kNone;
  if (chunks.rest.size() > kMostStrayBytes && !is_blank && !starts_with_tag(chunks.rest)) refuse_surplus(name);
  return {.rest = file};
}

/// The decoder finds one that is cut off.
CheckedSound check_flac(std::string_view file, std::string_view name) {
  for (const std::string_view opening : {"fLaC\0\0\0\x22"sv, "fLaC\x80\0\0\x22"sv}) {
    if (file.find(opening, 1) != kNone) refuse_surplus(name);
  }
  return {.rest = file};
}

/// The four bytes that each frame of an MP3 file starts with.
struct Mp3Header {
  uint32_t bits;

  explicit Mp3Header(std::string_view bytes) : bits(number_at(bytes, 0, 4)) {}

  [[nodiscard]] uint32_t version() const { return bits >> 19 & 3; }  // MPEG 2.5, none, 2 and 1
  [[nodiscard]] bool is_mono() const { return (bits >> 6 & 3) == 3; }
  [[nodiscard]] bool is_like(Mp3Header other) const {
    return ((bits ^ other.bits) & 0x180C00) == 0 && is_mono() == other.is_mono();
  }
  /// Where a frame that holds counts in place of sound has them.
  [[nodiscard]] size_t counts_at() const { return version() == 3 ? (is_mono() ? 21 : 36) : (is_mono() ? 13 : 21); }

  /// 0 if it is no such header.
  [[nodiscard]] size_t frame_bytes() const {
    static constexpr int kKilobits[2][16] = {{0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0},
                                             {0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0}};
    static constexpr int kRates[4] = {44100, 48000, 32000, 0};  // halved in MPEG 2, and again in 2.5
    const int kilobits = kKilobits[version() / 3][bits >> 12 & 15];
    const int rate = kRates[bits >> 10 & 3];
    if ((bits & 0xFFE60000) != 0xFFE20000 || version() == 1 || kilobits == 0 || rate == 0) return 0;
    return (version() == 0 ? 288'000 : 144'000) * kilobits / rate + (bits >> 9 & 1);
  }
};

/// One header may turn up in a picture by chance, but three in step do not.
bool starts_with_frames(std::string_view bytes) {
  const Mp3Header first(bytes);
  for (int count = 0; count < 3 && (count == 0 || !bytes.empty()); ++count) {
    const Mp3Header header(bytes);
    if (header.frame_bytes() == 0 || header.frame_bytes() > bytes.size() || !header.is_like(first)) return false;
    bytes.remove_prefix(header.frame_bytes());
  }
  return true;
}

/// How many frames follow, if this one holds that in place of sound.
std::optional<uint64_t> stated_frames(std::string_view frame) {
  if (from(frame, 36).starts_with("VBRI")) return number_at(frame, 50, 4);
  const std::string_view counts = from(frame, Mp3Header(frame).counts_at());
  if (!counts.starts_with("Xing") && !counts.starts_with("Info")) return std::nullopt;
  return (number_at(counts, 4, 4) & 1U) != 0 ? number_at(counts, 8, 4) : 0;
}

/// Calls `take` with each whole frame, past the tags that lie between joined files.
template <class Take>
void for_each_frame(std::string_view rest, std::string_view name, const Take& take) {
  const Mp3Header first(rest);
  for (size_t stray = 0;;) {  // in all, since each gap may hide a frame or two
    const Mp3Header header(rest);
    if (const size_t size = header.frame_bytes(); size > 0 && size <= rest.size() && header.is_like(first)) {
      take(rest.substr(0, size));
      rest.remove_prefix(size);
      continue;
    }
    rest = after_tags(rest);
    size_t next = rest.find('\xFF');
    while (next != kNone && !starts_with_frames(rest.substr(next))) next = rest.find('\xFF', next + 1);
    if (next == kNone) return;
    stray += starts_with_tag(rest) ? 0 : next;
    if (stray > kMostStrayBytes) refuse_cut_sound(name);
    rest.remove_prefix(next);
    if (!Mp3Header(rest).is_like(first)) refuse_surplus(name);
  }
}

std::string frame_that_states(uint64_t frames, Mp3Header header) {
  header.bits = (header.bits & ~0xF200U) | 0x19000U;  // a bit rate with room for it, and no checksum
  std::string frame(header.frame_bytes(), '\0');
  const auto put = [&](size_t at, uint64_t word) {
    for (size_t i = 0; i < 4; ++i) frame[at + i] = static_cast<char>(word >> (24 - 8 * i));
  };
  put(0, header.bits);
  frame.replace(header.counts_at(), 4, "Xing");
  put(header.counts_at() + 4, 1);  // only this count follows
  put(header.counts_at() + 8, frames);
  return frame;
}

/// The decoder reads as many frames as the first one states, and without that as many as it guesses from the first
/// one's size. So a file that does not state its true count gets a new first frame.
CheckedSound check_mp3(std::string_view file, std::string_view name) {
  uint64_t frames = 0, promised = 0, counting_frames = 0;
  size_t bytes = 0;
  const char* end = file.data();
  for_each_frame(file, name, [&](std::string_view frame) {
    const std::optional<uint64_t> stated = stated_frames(frame);
    ++(stated ? counting_frames : frames);
    promised += stated.value_or(0);
    bytes += frame.size();
    end = frame.data() + frame.size();
  });
  if (frames == 0 || frames + counting_frames < promised) refuse_cut_sound(name);  // some count themselves
  if (end == file.data() + bytes && !from(file, 36).starts_with("VBRI") && stated_frames(file) == frames) {
    return {.rest = file.substr(0, bytes)};
  }
  CheckedSound sound{frame_that_states(frames, Mp3Header(file))};
  sound.head.reserve(sound.head.size() + bytes);
  for_each_frame(file, name, [&](std::string_view frame) { sound.head += stated_frames(frame) ? "" : frame; });
  return sound;
}

/// Most of these may hold MP3 frames, of which a search would find only some.
void refuse_other_container(std::string_view file, std::string_view name) {
  struct Other {
    size_t offset;
    std::string_view mark;
    const char* what;
  };
  constexpr std::array kOthers{Other{4, "ftyp", "an M4A, MP4 or MOV"},
                               Other{0, "\x1A\x45\xDF\xA3", "a WebM or Matroska"},
                               Other{8, "AVI ", "an AVI"},
                               Other{0, "FLV\1", "an FLV"},
                               Other{0, "\x30\x26\xB2\x75", "a WMA or WMV"},
                               Other{0, "\0\0\1\xBA"sv, "an MPEG video"},
                               Other{0, "caff", "a CAF"},
                               Other{0, "#!AMR", "an AMR"}};
  for (const auto& [offset, mark, what] : kOthers) {
    if (!from(file, offset).starts_with(mark)) continue;
    fail(ErrorKind::bad_file,
         "{} is not WAV, FLAC, MP3 or Ogg audio, but {} file; `ffmpeg -i FILE out.flac` converts it", name, what);
  }
}

}  // namespace

CheckedSound check_container(std::string_view file, std::string_view name) {
  if (file.empty()) fail(ErrorKind::bad_file, "{} is empty", name);
  file = after_tags(file);
  if (file.empty()) refuse_cut_sound(name);
  const std::string_view kind = from(file, 8);
  if (kind.starts_with("WAVE") || (file.starts_with("FORM") && kind.starts_with("AIF")))
    return check_chunks(file, name);
  if (file.starts_with("fLaC")) return check_flac(file, name);
  if (file.starts_with("OggS")) return check_ogg(file, name);
  if (Mp3Header(file).frame_bytes() > 0) return check_mp3(file, name);
  refuse_other_container(file, name);
  // What was recorded from a stream begins within a frame, and some tags are longer than they say.
  file = from(file, file.find_first_not_of('\0'));
  for (size_t at = 0; at < std::min(file.size(), kMostStrayBytes); ++at) {
    if (starts_with_frames(file.substr(at))) return check_mp3(file.substr(at), name);
  }
  refuse_kind_of_sound(name);
}

void refuse_cut_sound(std::string_view name) {
  fail(ErrorKind::bad_file, "{} is cut off or damaged: it has less sound than it promises; copy it again", name);
}

void refuse_surplus(std::string_view name) {
  fail(ErrorKind::bad_file,
       "{} goes on after the end that its header gives, as joined files do; convert it, such as with ffmpeg", name);
}

void refuse_kind_of_sound(std::string_view name) {
  fail(ErrorKind::bad_file,
       "{} is not WAV, FLAC, MP3 or Ogg audio (Vorbis or Opus), or its header is damaged; `ffmpeg -i FILE out.flac` "
       "converts other kinds",
       name);
}

}  // namespace bitmill
