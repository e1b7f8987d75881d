// `bitmill embed`: a vector for each line of a text, or for each image.
#include <cmath>
#include <filesystem>

#include "apps/command.h"
#include "apps/encoded_lines.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"
#include "media/image/decode.h"

namespace bitmill::cli {
namespace {

constexpr size_t kImagesAtOnce = 64;
constexpr size_t kBytesAtOnce = 128 << 20;

std::string json_line(std::span<const float> values) {
  std::string text;
  for (const float value : values) {
    if (!std::isfinite(value)) fail(ErrorKind::bad_file, "an embedding is not finite: check the model's weights");
    text += fmt::format("{}{:.9g}", text.empty() ? "" : ", ", value);
  }
  return "[" + text + "]\n";
}

/// The model knows an image only by its place, so one that cannot be decoded is found again and named by its path.
std::vector<std::vector<float>> vectors_of(Model& model, std::span<const std::string> files,
                                           std::span<const std::string> paths) try {
  return model.embed_images(files);
} catch (const Error& error) {
  if (error.kind() != ErrorKind::invalid_argument) throw;
  for (size_t i = 0; i < files.size(); ++i) decode_image(files[i], paths[i]);
  throw;
}

class Embed final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-f,--file", file_, "One text on each line").once();
    options.repeated("--image", images_, "A JPEG, PNG or WebP file, for CLIP or SigLIP");
    options.flag("--truncate", options_.truncate, "Cut a long text where the model's own library does");
    options.add("--dimensions", options_.dimensions, "Keep the first N of each vector (default: all)", {0});
  }

  void run() override {
    if (model_.follow()) return;
    if (file_.has_value() == !images_.empty()) throw UsageError("either --file or --image is required");
    if (!file_ && options_.dimensions > 0) throw UsageError("--dimensions is for texts");
    file_ ? embed_lines(*file_) : embed_images();
  }

 private:
  void embed_lines(const std::string& path) const {
    const EncodedLines lines(path, model_);
    if (const int64_t width = embedding_width(lines.session()); options_.dimensions > width) {
      fail(ErrorKind::invalid_argument, "cannot keep {} dimensions: the model's vectors have {}", options_.dimensions,
           width);
    }
    const int64_t keep = options_.truncate ? usual_truncation(lines.session()) : kKeepAll;
    lines.run([&](std::string_view line) { return embedding_input(lines.session(), line, keep); },
              [](std::span<const float> vector) { print(json_line(vector)); }, options_.dimensions);
  }

  /// A few at a time, since a folder of photos may be larger than the memory.
  void embed_images() const {
    for (const std::string& path : images_) {  // a wrong file should cost no work, but a pipe can be read only once
      if (std::error_code ignored; !std::filesystem::is_other(path, ignored)) read_image(path);
    }
    Model model = model_.load();
    ProgressBar bar("reading");
    for (size_t done = 0; done < images_.size();) {
      const std::span<const std::string> paths = std::span(images_).subspan(done);
      std::vector<std::string> files;
      for (size_t bytes = 0; done < images_.size() && files.size() < kImagesAtOnce && bytes < kBytesAtOnce; ++done) {
        bytes += files.emplace_back(read_image(images_[done])).size();
      }
      const std::vector<std::vector<float>> vectors = vectors_of(model, files, paths);
      bar.clear();
      for (const std::vector<float>& vector : vectors) print(json_line(vector));
      bar.update(static_cast<int64_t>(done), std::ssize(images_), fmt::format("{} of {} images", done, images_.size()));
    }
  }

  ModelArguments model_;
  std::optional<std::string> file_;
  std::vector<std::string> images_;
  EmbedOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_embed() { return std::make_unique<Embed>(); }

}  // namespace bitmill::cli
