// libsndfile gives what there is of a file that is cut off, and says nothing. So each container's own sign of its end
// is checked here.
#include "media/audio/audio_file.h"

#include <sndfile.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "media/shared_library.h"

namespace bitmill {
namespace {

constexpr int64_t kPieceSamples = 1 << 16;

struct SndFile {
  SharedLibrary library{{"libsndfile.so.1", "libsndfile.1.dylib"}, "reading audio", "libsndfile1"};
  BITMILL_LIBRARY_FUNCTION(sf_open_virtual);
  BITMILL_LIBRARY_FUNCTION(sf_readf_float);
  BITMILL_LIBRARY_FUNCTION(sf_error);
  BITMILL_LIBRARY_FUNCTION(sf_close);
};

const SndFile& sndfile() {
  static const SndFile functions;
  return functions;
}

/// Bytes in memory, as libsndfile reads a file.
struct MemoryFile {
  std::string_view bytes;
  int64_t at = 0;

  [[nodiscard]] int64_t left() const { return std::max<int64_t>(std::ssize(bytes) - at, 0); }

  static SF_VIRTUAL_IO callbacks() {
    return {
        .get_filelen = [](void* self) -> sf_count_t { return std::ssize(static_cast<MemoryFile*>(self)->bytes); },
        .seek = [](sf_count_t offset, int from,
                   void* self) { return static_cast<MemoryFile*>(self)->seek(offset, from); },
        .read = [](void* to, sf_count_t count, void* self) { return static_cast<MemoryFile*>(self)->read(to, count); },
        .tell = [](void* self) -> sf_count_t { return static_cast<MemoryFile*>(self)->at; }};
  }

  sf_count_t seek(int64_t offset, int from) {
    const int64_t base = from == SEEK_SET ? 0 : from == SEEK_CUR ? at : std::ssize(bytes);
    if (offset < -base || offset > INT64_MAX - base) return -1;
    at = base + offset;
    return at;
  }

  sf_count_t read(void* to, int64_t count) {
    count = std::clamp<int64_t>(count, 0, left());
    if (count > 0) std::memcpy(to, bytes.data() + at, count);
    at += count;
    return count;
  }
};

/// A program that writes to a pipe cannot go back to the size, and leaves one near 2^31 or 2^32.
bool is_cut_riff(std::string_view bytes) {
  if (bytes.size() < 8 || (!bytes.starts_with("RIFF") && !bytes.starts_with("FORM"))) return false;
  uint32_t size = 0;
  std::memcpy(&size, bytes.data() + 4, sizeof size);
  if (bytes.starts_with("FORM")) size = __builtin_bswap32(size);
  return size < 0x7F000000U && size > bytes.size();  // some writers count the first 8 bytes too
}

/// The last page must be whole, and say that it ends its stream.
bool is_cut_ogg(std::string_view bytes) {
  constexpr size_t kHeader = 27;  // whose last byte counts the lengths that follow it
  if (!bytes.starts_with("OggS")) return false;
  const std::string_view page = bytes.substr(std::min(bytes.rfind(std::string_view("OggS\0", 5)), bytes.size()));
  if (page.size() < kHeader || (page[5] & 4) == 0) return true;
  size_t size = kHeader + static_cast<uint8_t>(page[kHeader - 1]);
  for (const char length : page.substr(kHeader, size - kHeader)) size += static_cast<uint8_t>(length);
  return size > page.size();
}

/// Most MP3 files start with a frame that holds their counts in place of sound. The length of any other is an estimate.
struct Mp3Counts {
  bool has_frames = false;
  int64_t missing_bytes = 0;  // negative if the file has more than it states
};

Mp3Counts read_mp3_counts(std::string_view bytes) {
  const auto number = [&](size_t at, int bits) {
    int64_t value = 0;
    for (const char byte : bytes.substr(std::min(at, bytes.size()), 4))
      value = value << bits | (byte & ((1 << bits) - 1));
    return value;
  };
  constexpr int64_t kTagHeader = 10;  // which ends with the size of the rest
  if (bytes.starts_with("ID3")) bytes.remove_prefix(std::min<size_t>(kTagHeader + number(6, 7), bytes.size()));
  const std::string_view frame = bytes.substr(0, 64);
  const size_t mark = std::min(frame.find("Xing"), frame.find("Info"));
  if (!frame.starts_with('\xFF') || mark == std::string_view::npos) return {};
  const int64_t flags = number(mark + 4, 8);
  const int64_t stated = (flags & 3) == 3 ? number(mark + 12, 8) : 0;
  return {(flags & 1) != 0, stated > 0 ? stated - std::ssize(bytes) : 0};
}

}  // namespace

struct AudioFile::Impl {
  [[noreturn]] void refuse(std::string_view why) const { fail(ErrorKind::bad_file, "{} {}", name, why); }
  [[noreturn]] void refuse_cut() const {
    refuse("is cut off or damaged: it has less sound than it promises; copy it again");
  }
  [[nodiscard]] int container() const { return info.format & SF_FORMAT_TYPEMASK; }
  [[nodiscard]] bool has_length() const { return info.frames > 0 && info.frames < SF_COUNT_MAX; }

  void check_length(int64_t frames) const {
    if (frames > most_seconds * info.samplerate) {
      refuse(fmt::format("lasts {} s or more, and the limit is {} s; cut it into parts", frames / info.samplerate,
                         most_seconds));
    }
    if (frames * info.channels > most_seconds * kHighestSampleRate) {
      refuse(fmt::format("has over {} samples in its {} channels, which is the limit; mix them down",
                         most_seconds * kHighestSampleRate, info.channels));
    }
  }

  [[nodiscard]] bool has_exact_length() const {
    return has_length() && (container() != SF_FORMAT_MPEG || read_mp3_counts(file.bytes).has_frames);
  }

  void check_end(int64_t frames) const {
    if (sndfile().sf_error(handle.get()) != SF_ERR_NO_ERROR) refuse_cut();
    if (has_exact_length() && frames < info.frames - info.samplerate / 10) refuse_cut();
    if (frames == 0) refuse("holds no sound");
    if (container() == SF_FORMAT_MPEG || container() == SF_FORMAT_OGG) check_surplus(file.left());
  }

  /// Decoding stops at the length in the first header. What is left may also be a tag, but one is far smaller.
  void check_surplus(int64_t bytes) const {
    if (bytes <= std::max<int64_t>(4096, std::ssize(file.bytes) / 20)) return;
    refuse("goes on after the end that its header gives, as joined files do; convert it, such as with ffmpeg");
  }

  MemoryFile file;
  std::string name;
  int64_t most_seconds = 0;
  SF_VIRTUAL_IO callbacks = MemoryFile::callbacks();
  SF_INFO info{};
  std::unique_ptr<SNDFILE, decltype(sf_close)*> handle{nullptr, sndfile().sf_close};
};

AudioFile::AudioFile(std::string_view bytes, std::string name, int64_t most_seconds) : impl_(std::make_unique<Impl>()) {
  Impl& self = *impl_;
  self.file.bytes = bytes;
  self.name = std::move(name);
  self.most_seconds = most_seconds;
  if (bytes.empty()) self.refuse("is empty");
  const int64_t missing = read_mp3_counts(bytes).missing_bytes;  // some encoders count the tags before it too
  if (is_cut_riff(bytes) || is_cut_ogg(bytes) || missing > std::ssize(bytes) / 100) self.refuse_cut();
  self.check_surplus(-missing);
  self.handle.reset(sndfile().sf_open_virtual(&self.callbacks, SFM_READ, &self.info, &self.file));
  if (!self.handle)
    self.refuse(
        "is not WAV, FLAC, MP3 or Ogg audio, or its header is damaged; `ffmpeg -i FILE out.flac` converts other kinds");
  if (rate() < kLowestSampleRate || rate() > kHighestSampleRate) {
    self.refuse(
        fmt::format("has {} samples a second, and must have {} to {}", rate(), kLowestSampleRate, kHighestSampleRate));
  }
  if (self.has_length()) self.check_length(self.info.frames);
}

AudioFile::~AudioFile() = default;

int64_t AudioFile::rate() const { return impl_->info.samplerate; }

std::optional<double> AudioFile::seconds() const {
  if (!impl_->has_length()) return std::nullopt;
  return static_cast<double>(impl_->info.frames) / static_cast<double>(rate());
}

void AudioFile::read(const SampleSink& sink) {
  const int64_t channels = impl_->info.channels;
  std::vector<float> piece(kPieceSamples);
  int64_t total = 0;
  while (true) {
    const int64_t frames = sndfile().sf_readf_float(impl_->handle.get(), piece.data(), kPieceSamples / channels);
    if (frames <= 0) return impl_->check_end(total);
    total += frames;
    impl_->check_length(total);
    for (int64_t i = 0; i < frames; ++i) {
      const float* first = &piece[i * channels];
      piece[i] = std::accumulate(first, first + channels, 0.0F) / static_cast<float>(channels);
      if (!std::isfinite(piece[i])) impl_->refuse("holds samples that are NaN or infinite");
    }
    sink(std::span(piece).first(frames));
  }
}

}  // namespace bitmill
