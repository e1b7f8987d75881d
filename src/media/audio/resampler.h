// Changes the sample rate of one channel as it comes, with soxr.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "media/audio/audio_file.h"

namespace bitmill {

class Resampler {
 public:
  /// Between equal rates it hands the samples on, and needs no library.
  Resampler(int64_t from, int64_t to, SampleSink sink);

  void push(std::span<const float> samples);
  /// Gives what the filter still holds.
  void finish();

 private:
  /// Null ends the input.
  void process(const float* samples, size_t count);

  SampleSink sink_;
  std::shared_ptr<void> state_;
  std::vector<float> output_;
};

}  // namespace bitmill
