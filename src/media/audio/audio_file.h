// Reads WAV, AIFF, FLAC, MP3 and Ogg with libsndfile, as one channel.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace bitmill {

constexpr int64_t kMaxAudioSeconds = 12 * 3600;
constexpr int64_t kLowestSampleRate = 4'000;
constexpr int64_t kHighestSampleRate = 384'000;

using SampleSink = std::function<void(std::span<const float> samples)>;

/// Every failure is a `bad_file` error that starts with `name`.
class AudioFile {
 public:
  /// Reads the header, and holds it to the limits. `bytes` outlives this.
  AudioFile(std::string_view bytes, std::string name, int64_t most_seconds = kMaxAudioSeconds);
  ~AudioFile();
  AudioFile(const AudioFile&) = delete;
  AudioFile& operator=(const AudioFile&) = delete;

  [[nodiscard]] int64_t rate() const;
  /// As the header has it. A stream that was written to a pipe may not say.
  [[nodiscard]] std::optional<double> seconds() const;
  /// Once: gives the mean of the channels, a piece at a time. Throws at the end if the file is cut off.
  void read(const SampleSink& sink);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace bitmill
