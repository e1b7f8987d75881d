// What `Model::transcribe` takes and gives.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/error.h"

namespace bitmill {

struct TranscribeOptions {
  std::string language{};   // a code, such as "de"; empty: that of the first speech
  bool translate = false;   // into English
  bool timestamps = false;  // without them, a sound of up to 30 s is one segment
  std::string prompt{};     // names and spellings to expect, which the model reads before each window
  float temperature = 0;    // of a window's first attempt; 0 is greedy
  /// Called between steps, with seconds of sound. What it throws ends the call.
  std::function<void(double done, double total)> on_progress{};
};

struct SpeechSegment {
  double start = 0;  // seconds
  double end = 0;
  std::string text{};  // with the space before it, in a language that has spaces
  std::vector<int32_t> tokens{};
  // Of the window that it is from.
  float temperature = 0;
  float average_logprob = 0;
  float compression_ratio = 0;
  float no_speech_probability = 0;
};

struct Transcription {
  std::string text{};
  std::string language{};  // empty if it was to be detected, and nothing was said
  bool translated = false;
  double seconds = 0;
  std::vector<SpeechSegment> segments{};
};

/// The contents of a file: "text", "json", "srt" or "vtt".
BITMILL_API std::string format_transcription(const Transcription& transcription, std::string_view format);

}  // namespace bitmill
