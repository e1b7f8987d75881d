// The method of Whisper's paper (Radford et al. 2022, section 4.5), without its beam search. A window does not see the
// text of the one before, which lets one mistake run on through a whole recording.
#include "session/speech/hearing.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "media/compression.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

constexpr int64_t kFramesPerTimestamp = 2;
constexpr int64_t kShortestWindow = kFramesPerSecond / 10;  // no word fits in less
constexpr int64_t kShortestAdvance = kFramesPerSecond / 2;  // whatever the timestamps say, so that the work has a bound
constexpr float kLoopingRatio = 2.4F;
constexpr float kUnsureLogprob = -1;
constexpr float kLikelyNoSpeech = 0.6F;
constexpr float kWarming = 0.2F;

double seconds_of(int64_t frames) { return static_cast<double>(frames) / kFramesPerSecond; }

}  // namespace

SpeechTask::SpeechTask(const SpeechVocabulary& vocabulary, const TranscribeOptions& options, int64_t longest_feed)
    : translate(options.translate), timestamps(options.timestamps), temperature(options.temperature) {
  if (!(temperature >= 0 && temperature <= 1))
    fail(ErrorKind::invalid_argument, "the temperature is {}, and must be 0 to 1", temperature);
  if (!options.language.empty() || !vocabulary.multilingual)
    language = vocabulary.language(options.language.empty() ? "en" : options.language);
  require_utf8(options.prompt, "the prompt");
  if (const std::string_view prompt = trimmed(options.prompt); !prompt.empty()) {
    // Timestamps are not marked as control tokens, so their text would become one unless it is cut in two.
    for (size_t at = 0, end = 0; at < prompt.size(); at = end) {
      end = std::min(prompt.find("<|", at), prompt.size() - 1) + 1;
      const std::string part = std::string(at == 0 ? " " : "").append(prompt.substr(at, end - at));
      std::ranges::copy(vocabulary.tokenizer.encode(part, {.add_special = false, .parse_special = false}),
                        std::back_inserter(opening));
    }
    const int64_t kept = std::clamp<int64_t>(longest_feed - 2, 0, std::ssize(opening));
    opening.erase(opening.begin(), opening.end() - kept);
    opening.insert(opening.begin(), vocabulary.previous);
  }
  opening.push_back(vocabulary.start);
}

bool Hearing::Attempt::loops() const { return compression_ratio > kLoopingRatio; }

Hearing::Hearing(const SpeechVocabulary& vocabulary, SpeechTask task, Spectrogram sound, int64_t window_frames,
                 int64_t context)
    : vocabulary_(&vocabulary),
      task_(std::move(task)),
      sound_(std::move(sound)),
      window_frames_(window_frames),
      context_(context),
      result_{.translated = task_.translate, .seconds = sound_.seconds()} {
  task_.timestamps |= sound_.frames() > window_frames_;  // they say where the next window starts
  if (task_.language) result_.language = vocabulary.code_of(*task_.language);
  start_window(0);
}

double Hearing::seconds_done() const { return done() ? sound_.seconds() : seconds_of(first_frame_); }

std::optional<int64_t> Hearing::take_window() {
  return std::exchange(is_new_window_, false) ? std::optional(first_frame_) : std::nullopt;
}

int64_t Hearing::window_length() const { return std::min(window_frames_, sound_.frames() - first_frame_); }

std::vector<int32_t> Hearing::text_of(std::span<const int32_t> tokens) const {
  std::vector<int32_t> text;
  std::ranges::copy_if(tokens, std::back_inserter(text), [&](int32_t token) { return token < vocabulary_->rules.end; });
  return text;
}

// The model writes a word or a thanks for silence, and is often sure of it. So it is not asked.
void Hearing::start_window(int64_t frame) {
  first_frame_ = frame;
  while (!done() && (window_length() < kShortestWindow || sound_.is_steady(first_frame_, window_length())))
    first_frame_ += window_length();
  is_new_window_ = true;
  best_.reset();
  start_attempt(task_.temperature);
  if (done()) result_.text = std::string(trimmed(result_.text));
}

void Hearing::start_attempt(float temperature) {
  tokens_ = task_.opening;
  fed_ = 0;
  attempt_ = {.temperature = temperature};
}

/// The logits after the start token say which language it is, and whether anyone speaks.
void Hearing::complete_opening(std::span<const float> logits) {
  const SpeechVocabulary& words = *vocabulary_;
  no_speech_ = std::exp(logits[words.no_speech] - log_sum_exp(logits));
  const auto likeliest = std::max_element(logits.begin() + words.start + 1, logits.begin() + words.translate);
  language_ = task_.language.value_or(static_cast<int32_t>(likeliest - logits.begin()));
  if (words.multilingual)
    tokens_.insert(tokens_.end(), {language_, task_.translate ? words.translate : words.transcribe});
  if (!task_.timestamps) tokens_.push_back(words.no_timestamps);
}

void Hearing::advance(std::span<const float> logits) {
  if (std::exchange(fed_, std::ssize(tokens_)) == 0) complete_opening(logits);
  if (!feed().empty()) return;
  const auto [token, logprob] =
      vocabulary_->rules.choose(logits, attempt_.tokens, task_.timestamps, attempt_.temperature, random_);
  attempt_.logprob += logprob;
  if (token == vocabulary_->rules.end) return end_attempt();
  attempt_.tokens.push_back(token);
  tokens_.push_back(token);
  if (std::ssize(tokens_) >= context_) end_attempt();
}

void Hearing::end_attempt() {
  attempt_.logprob /= static_cast<float>(attempt_.tokens.size() + 1);
  attempt_.compression_ratio = compression_ratio(trimmed(vocabulary_->tokenizer.decode(text_of(attempt_.tokens))));
  const bool is_unsure = attempt_.logprob < kUnsureLogprob;
  if (is_unsure && no_speech_ > kLikelyNoSpeech) return start_window(first_frame_ + window_length());

  const auto merit = [](const Attempt& one) { return std::pair(!one.loops(), one.logprob); };
  if (!best_ || merit(attempt_) > merit(*best_)) best_ = attempt_;
  const float warmer = attempt_.temperature + kWarming;
  if ((is_unsure || attempt_.loops()) && warmer < 1 + kWarming / 2) return start_attempt(warmer);
  start_window(first_frame_ + keep(*best_));
}

// Two timestamps in a row end a segment and open the next. If the window ends inside that one, it is heard again.
int64_t Hearing::keep(const Attempt& attempt) {
  const std::span<const int32_t> tokens = attempt.tokens;
  const int32_t first_timestamp = vocabulary_->rules.first_timestamp;
  const auto is_time = [&](size_t i) { return i < tokens.size() && tokens[i] >= first_timestamp; };
  const auto frame_of = [&](size_t i) { return is_time(i) ? (tokens[i] - first_timestamp) * kFramesPerTimestamp : 0; };
  size_t open = 0;
  for (size_t i = 1; i + 1 < tokens.size(); ++i) {
    if (!is_time(i) || !is_time(i + 1)) continue;
    add_segment(attempt, tokens.subspan(open, i - open), frame_of(open), frame_of(i));
    open = i + 1;
  }
  const size_t last = tokens.size() - 1;
  const bool is_closed = is_time(last) && last > open;
  if (open > 0 && !is_closed) return std::max(frame_of(open - 1), kShortestAdvance);
  add_segment(attempt, tokens.subspan(open), frame_of(open), is_closed ? frame_of(last) : window_length());
  return window_length();
}

void Hearing::add_segment(const Attempt& attempt, std::span<const int32_t> tokens, int64_t from, int64_t to) {
  const auto time_of = [&](int64_t frame) { return std::min(seconds_of(first_frame_ + frame), sound_.seconds()); };
  SpeechSegment segment{
      time_of(from), time_of(to), "", text_of(tokens), attempt.temperature, attempt.logprob, attempt.compression_ratio,
      no_speech_};
  segment.text = vocabulary_->tokenizer.decode(segment.tokens);
  if (trimmed(segment.text).empty()) return;
  task_.language = language_;  // not before, since music or noise has some language too
  result_.language = vocabulary_->code_of(language_);
  result_.text += segment.text;
  result_.segments.push_back(std::move(segment));
}

}  // namespace bitmill
