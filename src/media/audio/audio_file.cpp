#include "media/audio/audio_file.h"

#include <sndfile.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "media/audio/container.h"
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
  CheckedSound sound;
  int64_t at = 0;

  [[nodiscard]] int64_t size() const { return std::ssize(sound.head) + std::ssize(sound.rest); }

  static SF_VIRTUAL_IO callbacks() {
    return {
        .get_filelen = [](void* self) -> sf_count_t { return static_cast<MemoryFile*>(self)->size(); },
        .seek = [](sf_count_t offset, int from,
                   void* self) { return static_cast<MemoryFile*>(self)->seek(offset, from); },
        .read = [](void* to, sf_count_t count, void* self) { return static_cast<MemoryFile*>(self)->read(to, count); },
        .tell = [](void* self) -> sf_count_t { return static_cast<MemoryFile*>(self)->at; }};
  }

  sf_count_t seek(int64_t offset, int from) {
    const int64_t base = from == SEEK_SET ? 0 : from == SEEK_CUR ? at : size();
    if (offset < -base || offset > INT64_MAX - base) return -1;
    at = base + offset;
    return at;
  }

  sf_count_t read(void* to, int64_t count) {
    if (count <= 0 || at >= size()) return 0;
    const int64_t head = std::ssize(sound.head);
    auto* out = static_cast<char*>(to);
    size_t done = at < head ? sound.head.copy(out, count, at) : 0;
    done += sound.rest.copy(out + done, count - done, std::max<int64_t>(at - head, 0));
    at += static_cast<int64_t>(done);
    return static_cast<sf_count_t>(done);
  }
};

/// A balanced microphone in a stereo socket gives one channel as the negative of the other, and their mean is silent.
void put_pairs_in_phase(std::span<float> pairs) {
  double together = 0, apart = 0;
  for (size_t i = 0; i < pairs.size(); i += 2) {
    const double sum = pairs[i] + pairs[i + 1], difference = pairs[i] - pairs[i + 1];
    together += sum * sum;
    apart += difference * difference;
  }
  if (apart <= 4 * together) return;
  for (size_t i = 1; i < pairs.size(); i += 2) pairs[i] = -pairs[i];
}

}  // namespace

struct AudioFile::Impl {
  [[noreturn]] void refuse(std::string_view why) const { fail(ErrorKind::bad_file, "{} {}", name, why); }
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

  void check_end(int64_t frames) const {
    const bool is_short = has_length() && frames < info.frames - info.samplerate / 10;
    if (is_short || sndfile().sf_error(handle.get()) != SF_ERR_NO_ERROR) refuse_cut_sound(name);
    if (frames == 0) refuse("holds no sound");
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
  self.file.sound = check_container(bytes, name);
  self.name = std::move(name);
  self.most_seconds = most_seconds;
  self.handle.reset(sndfile().sf_open_virtual(&self.callbacks, SFM_READ, &self.info, &self.file));
  if (!self.handle) refuse_kind_of_sound(self.name);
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
    if (channels == 2) put_pairs_in_phase(std::span(piece).first(2 * frames));
    for (int64_t i = 0; i < frames; ++i) {
      const float* first = &piece[i * channels];
      piece[i] = std::accumulate(first, first + channels, 0.0F) / static_cast<float>(channels);
      if (!std::isfinite(piece[i])) impl_->refuse("holds samples that are NaN or infinite");
    }
    sink(std::span(piece).first(frames));
  }
}

}  // namespace bitmill
