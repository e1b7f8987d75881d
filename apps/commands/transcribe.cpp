// `bitmill transcribe`: the speech in a file, as text or subtitles.
#include <filesystem>
#include <optional>

#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"
#include "base/mapped_file.h"
#include "io/json.h"
#include "media/audio/audio_file.h"

namespace bitmill::cli {
namespace {

class Transcribe final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("FILE", file_, "WAV, FLAC, MP3 or Ogg, at any rate and with any channels").required = true;
    options.add("--language", options_.language, "A code, such as de (default: that of the first speech)");
    options.flag("--translate", options_.translate, "Write it in English");
    options.choice("--format", format_, "All but text have times", {"text", "json", "srt", "vtt"});
    options.add("--prompt", options_.prompt, "Names and spellings to expect");
  }

  void run() override {
    if (model_.follow()) return;
    std::optional<MappedFile> mapped;
    if (std::error_code ignored; std::filesystem::is_regular_file(file_, ignored)) mapped.emplace(file_);
    const std::string piped = mapped ? "" : read_file(file_);
    const std::string_view contents = mapped ? mapped->text() : piped;
    const AudioFile header(contents, file_);  // so that a wrong file costs no download
    Model model = model_.load();

    ProgressBar bar("transcribing");
    options_.timestamps = format_ != "text";
    options_.on_progress = [&](double done, double total) {
      bar.update(static_cast<int64_t>(done), static_cast<int64_t>(total),
                 fmt::format("{:.0f} of {:.0f} s", done, total));
    };
    const Transcription transcription = model.transcribe(contents, options_);
    if (mapped) mapped->require_intact();
    bar.clear();
    print(format_transcription(transcription, format_));
  }

 private:
  ModelArguments model_;
  std::string file_;
  std::string format_ = "text";
  TranscribeOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_transcribe() { return std::make_unique<Transcribe>(); }

}  // namespace bitmill::cli
