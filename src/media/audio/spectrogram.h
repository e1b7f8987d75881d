// Whisper's view of sound: a hundred times a second, the logarithm of its power in bands of the mel scale.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "media/audio/audio_file.h"

namespace bitmill {

constexpr int64_t kFramesPerSecond = 100;

class Spectrogram {
 public:
  /// `read` gives all samples to its argument. `window` is the frames that the model takes at once. `seconds`, if it is
  /// known, spares the copies of a growing array.
  Spectrogram(int64_t bands, int64_t window, int64_t rate, double seconds,
              const std::function<void(const SampleSink&)>& read);

  [[nodiscard]] double seconds() const { return seconds_; }
  /// Those that have sound of the file's.
  [[nodiscard]] int64_t frames() const { return frames_; }
  [[nodiscard]] int64_t bytes() const { return std::ssize(powers_) * static_cast<int64_t>(sizeof(float)); }

  /// [window, bands] from a frame on, in the model's units. As in transformers, a sound within one window is filled up
  /// with silence, and the last window of a longer one with zeros.
  void fill_window(int64_t first, std::span<float> window) const;
  /// Whether those frames hold only silence, a hum or an even noise: no part of the spectrum rises or falls.
  [[nodiscard]] bool is_steady(int64_t first, int64_t count) const;

 private:
  int64_t bands_;
  int64_t frames_ = 0;
  double seconds_ = 0;
  std::vector<float> powers_;  // [frames or a window, bands], as logarithms to base 10
  float highest_ = 0;
};

}  // namespace bitmill
