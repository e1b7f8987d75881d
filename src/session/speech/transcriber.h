// Transcribes many sounds at once: each step of the decoder takes a token from the current window of each.
#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <vector>

#include "engine/speech_executor.h"
#include "session/speech/hearing.h"

namespace bitmill {

/// Dropping it cancels the work.
struct SpeechJob {
  Hearing hearing;
  bool submitted = false;
  std::exception_ptr error;  // of a step that it was part of
};

/// The const members are for any thread, and `advance` for one at a time.
class Transcriber {
 public:
  /// The arguments are those of `SpeechExecutor`. It outlives its jobs.
  Transcriber(Device& device, const Network& network, const ModelText& text, int64_t slots, KvType kv_type,
              bool deterministic);

  [[nodiscard]] int64_t slots() const { return executor_.slots(); }
  /// The memory that a job takes for so much sound.
  [[nodiscard]] int64_t bytes_for(double seconds) const;

  /// These check the options, and then read all of the sound.
  [[nodiscard]] std::shared_ptr<SpeechJob> prepare(AudioFile& file, const TranscribeOptions& options) const;
  [[nodiscard]] std::shared_ptr<SpeechJob> prepare(std::span<const float> samples, int64_t rate,
                                                   const TranscribeOptions& options) const;

  /// Adds the job if it is new, and takes one step for all. Returns whether this one is done, or throws its error.
  bool advance(const std::shared_ptr<SpeechJob>& job);
  /// Compiles the kernels that traffic will meet. No job may be under way.
  void warm_up();

 private:
  [[nodiscard]] int64_t window_frames() const { return 2 * network_->audio->positions; }
  [[nodiscard]] std::shared_ptr<SpeechJob> make_job(const TranscribeOptions& options, int64_t rate, double seconds,
                                                    const std::function<void(const SampleSink&)>& read) const;
  void step();

  const Network* network_;
  SpeechVocabulary vocabulary_;
  SpeechExecutor executor_;
  std::vector<std::weak_ptr<SpeechJob>> running_;  // by slot
  std::deque<std::weak_ptr<SpeechJob>> waiting_;
  std::vector<float> window_;
};

}  // namespace bitmill
