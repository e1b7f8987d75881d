// `bitmill embed`: a vector for each line of a text, or for each image.
#include <cmath>

#include "apps/command.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"

namespace bitmill::cli {
namespace {

std::string json_line(std::span<const float> values) {
  std::string text;
  for (const float value : values) {
    if (!std::isfinite(value)) fail(ErrorKind::bad_file, "an embedding is not finite: check the model's weights");
    text += fmt::format("{}{:.9g}", text.empty() ? "" : ", ", value);
  }
  return "[" + text + "]\n";
}

class Embed final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-f,--file", file_, "One text on each line");
    options.repeated("--image", images_, "A JPEG, PNG or WebP file, for CLIP or SigLIP");
    options.flag("--truncate", options_.truncate, "Cut a long text where the model's own library does");
    options.add("--dimensions", options_.dimensions, "Keep the first N of each vector (default: all)", {0});
  }

  void run() override {
    if (model_.follow()) return;
    if (file_.has_value() == !images_.empty()) throw UsageError("either --file or --image is required");
    if (!file_) {
      if (options_.dimensions > 0) throw UsageError("--dimensions is for texts");
      const std::vector<std::string> files = read_images(images_);
      for (const std::vector<float>& vector : model_.load().embed_images(files)) print(json_line(vector));
      return;
    }
    const std::vector<std::string> lines = read_lines(*file_);
    for (const std::vector<float>& vector : model_.load().embed(lines, options_)) print(json_line(vector));
  }

 private:
  ModelArguments model_;
  std::optional<std::string> file_;
  std::vector<std::string> images_;
  EmbedOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_embed() { return std::make_unique<Embed>(); }

}  // namespace bitmill::cli
