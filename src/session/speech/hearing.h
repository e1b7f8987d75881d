// One sound on its way to text: which window comes next, what the decoder is fed, and what to make of its logits.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "bitmill/transcription.h"
#include "media/audio/spectrogram.h"
#include "session/speech/vocabulary.h"

namespace bitmill {

/// `TranscribeOptions`, checked and as tokens.
struct SpeechTask {
  SpeechTask(const SpeechVocabulary& vocabulary, const TranscribeOptions& options, int64_t longest_feed);

  std::vector<int32_t> opening;  // any prompt, and the start token
  std::optional<int32_t> language;
  bool translate;
  bool timestamps;
  float temperature;
};

class Hearing {
 public:
  /// The vocabulary outlives it. A window has `window_frames`, and its text at most `context` tokens.
  Hearing(const SpeechVocabulary& vocabulary, SpeechTask task, Spectrogram sound, int64_t window_frames,
          int64_t context);

  [[nodiscard]] bool done() const { return first_frame_ >= sound_.frames(); }
  [[nodiscard]] double seconds_done() const;
  [[nodiscard]] const Transcription& result() const { return result_; }
  [[nodiscard]] const Spectrogram& sound() const { return sound_; }

  /// Once for each window: its first frame, for the encoder.
  std::optional<int64_t> take_window();
  /// The tokens that the decoder has yet to see, and the position of the first.
  [[nodiscard]] std::span<const int32_t> feed() const { return std::span(tokens_).subspan(fed_); }
  [[nodiscard]] int64_t position() const { return fed_; }
  /// Takes the logits that follow the feed.
  void advance(std::span<const float> logits);

 private:
  struct Attempt {
    std::vector<int32_t> tokens;  // without the end
    float temperature = 0;
    float logprob = 0;  // the sum, and once it has ended the mean
    float compression_ratio = 0;

    [[nodiscard]] bool loops() const;
  };

  [[nodiscard]] int64_t window_length() const;
  [[nodiscard]] std::vector<int32_t> text_of(std::span<const int32_t> tokens) const;
  /// At that frame, or at the first window after it that may hold speech.
  void start_window(int64_t frame);
  void start_attempt(float temperature);
  void complete_opening(std::span<const float> logits);
  void end_attempt();
  /// Returns the frames that its segments cover.
  int64_t keep(const Attempt& attempt);
  void add_segment(const Attempt& attempt, std::span<const int32_t> tokens, int64_t from, int64_t to);

  const SpeechVocabulary* vocabulary_;
  SpeechTask task_;
  Spectrogram sound_;
  int64_t window_frames_;
  int64_t context_;
  Transcription result_;
  std::mt19937_64 random_;  // of a fixed seed, so that a sound always gives the same text

  // Of the window under way.
  int64_t first_frame_ = 0;
  bool is_new_window_ = false;
  int32_t language_ = 0;
  float no_speech_ = 0;
  std::vector<int32_t> tokens_;
  int64_t fed_ = 0;
  Attempt attempt_;
  std::optional<Attempt> best_;
};

}  // namespace bitmill
