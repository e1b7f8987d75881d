#include "session/speech/formats.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/printable.h"
#include "base/strings.h"

namespace bitmill {
namespace {

/// As OpenAI's `verbose_json`.
std::string json_of(const Transcription& whole) {
  using Object = nlohmann::ordered_json;
  Object segments = Object::array();
  for (const SpeechSegment& segment : whole.segments) {
    segments.push_back({{"id", segments.size()},
                        {"start", segment.start},
                        {"end", segment.end},
                        {"text", segment.text},
                        {"tokens", segment.tokens},
                        {"temperature", segment.temperature},
                        {"avg_logprob", segment.average_logprob},
                        {"compression_ratio", segment.compression_ratio},
                        {"no_speech_prob", segment.no_speech_probability}});
  }
  const Object file{{"task", whole.translated ? "translate" : "transcribe"},
                    {"language", whole.language},
                    {"duration", whole.seconds},
                    {"text", whole.text},
                    {"segments", segments}};
  return file.dump(-1, ' ', false, Object::error_handler_t::replace) + "\n";
}

std::string clock_text(double seconds, char point) {
  const int64_t ms = std::llround(seconds * 1000);
  return fmt::format("{:02}:{:02}:{:02}{}{:03}", ms / 3'600'000, ms / 60'000 % 60, ms / 1000 % 60, point, ms % 1000);
}

/// One line that is neither a time nor a tag. SRT has no escapes, so there brackets become their likes.
std::string cue_text(std::string_view text, bool is_vtt) {
  std::string line;
  for (const char c : trimmed(text)) {
    if (c == '<' || c == '>') {
      line += c == '<' ? (is_vtt ? "&lt;" : "‹") : (is_vtt ? "&gt;" : "›");
    } else if (c == '&' && is_vtt) {
      line += "&amp;";
    } else {
      line += c == '\n' || c == '\r' ? ' ' : c;
    }
  }
  return line;
}

std::string subtitles_of(const Transcription& whole, bool is_vtt) {
  std::string file = is_vtt ? "WEBVTT\n\n" : "";
  const char point = is_vtt ? '.' : ',';
  for (int64_t number = 0; const SpeechSegment& segment : whole.segments) {
    if (!is_vtt) file += fmt::format("{}\n", ++number);
    file += fmt::format("{} --> {}\n{}\n\n", clock_text(segment.start, point), clock_text(segment.end, point),
                        cue_text(segment.text, is_vtt));
  }
  return file;
}

}  // namespace

void check_transcription_format(std::string_view format) {
  if (format == "text" || format == "json" || format == "srt" || format == "vtt") return;
  fail(ErrorKind::invalid_argument, "the format '{}' is not text, json, srt or vtt", printable(format, 40));
}

std::string transcription_file(const Transcription& transcription, std::string_view format) {
  check_transcription_format(format);
  if (format == "text") return transcription.text.empty() ? "" : transcription.text + "\n";
  return format == "json" ? json_of(transcription) : subtitles_of(transcription, format == "vtt");
}

}  // namespace bitmill
