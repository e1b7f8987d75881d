// Reads a request to transcribe or translate, which is a form, and says how its result is written.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/printable.h"
#include "server/dialects/json_text.h"
#include "server/dialects/openai.h"
#include "server/multipart.h"
#include "session/speech/formats.h"
#include "session/speech/transcriber.h"
#include "text/unicode.h"

namespace bitmill::server::openai {
namespace {

/// An hour's spectrogram takes up to 176 MiB of the 256 that all requests may hold.
constexpr int64_t kMaxUploadSeconds = 3600;
constexpr size_t kMaxFieldBytes = 1 << 16;

float read_temperature(const JsonField& field) {
  if (field.is_empty()) return 0;
  const std::string& text = field.text();
  const Json number = Json::parse(text.starts_with('.') ? "0" + text : text, nullptr, /*allow_exceptions=*/false);
  if (!number.is_number() || number < 0 || number > 1) field.refuse("must be a number from 0 to 1");
  return number.get<float>();
}

std::shared_ptr<SpeechJob> read_sound(const TranscribeOptions& options, const Target& target) try {
  const Transcriber& transcriber = target.session.transcriber();
  if (!target.upload.contents) throw ApiError(400, "`file` is missing", "file");
  AudioFile file(*target.upload.contents, "`file`", kMaxUploadSeconds);
  target.upload.hold_more(transcriber.bytes_for(file.seconds().value_or(kMaxUploadSeconds)));
  return transcriber.prepare(file, options);
} catch (const Error& error) {
  if (!std::string_view(error.what()).starts_with("`file`")) throw;
  throw ApiError(400, error.what(), "file");  // the client's bad file, and not one of ours
}

Work read_audio(RequestBody& body, const Target& target, bool translate) {
  const JsonField format_field = body["response_format"];
  format_field.allow_only({R"("json")", R"("text")", R"("verbose_json")", R"("srt")", R"("vtt")"}, "there is no other");
  const std::string format = format_field ? format_field.text() : "json";
  const TranscribeOptions options{.language = body["language"].text_or_empty(),
                                  .translate = translate,
                                  .timestamps = format != "json" && format != "text",
                                  .prompt = body["prompt"].text_or_empty(),
                                  .temperature = read_temperature(body["temperature"])};
  body["timestamp_granularities"].allow_only({R"("segment")"}, "words have no times");
  body["stream"].allow_only({R"("false")", R"("False")"}, "a transcription comes whole");
  body["chunking_strategy"].allow_only({R"("auto")"}, "the model's timestamps say where a window starts");
  body.ignore({"model", "user"});
  body.refuse_unread();

  Transcribing work{read_sound(options, target),
                    format.ends_with("json") ? "application/json" : "text/plain; charset=utf-8"};
  work.held_bytes = work.job->hearing.sound().bytes();
  work.respond = [format](const Transcription& result) {
    if (format == "json") return fmt::format(R"({{"text":{}}})", json_string(result.text));
    return transcription_file(result, format == "verbose_json" ? "json" : format);
  };
  return work;
}

}  // namespace

std::string form_as_json(std::string_view content_type, std::string_view body, Upload& upload) {
  std::string fields;
  std::set<std::string> seen;
  for (auto& [name, content] : read_form(content_type, body)) {
    if (name.ends_with("[]")) name.resize(name.size() - 2);
    const auto refuse = [shown = printable(name, 80)](std::string_view why) {
      throw ApiError(400, fmt::format("`{}` {}", shown, why), shown);
    };
    if (!seen.insert(name).second) refuse("can have only one value");
    if (name == "file") {
      upload.contents = content;
    } else if (content.size() > kMaxFieldBytes || !unicode::is_valid(content)) {
      refuse("must be UTF-8 text of at most 64 KiB");
    } else if (!content.empty()) {
      append_item(fields, fmt::format("{}:{}", json_string(name), json_string(content)));
    }
  }
  return fmt::format("{{{}}}", fields);
}

Work read_transcription(RequestBody& body, const Target& target) {
  return read_audio(body, target, /*translate=*/false);
}
Work read_translation(RequestBody& body, const Target& target) { return read_audio(body, target, /*translate=*/true); }

}  // namespace bitmill::server::openai
