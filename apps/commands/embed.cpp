// `bitmill embed`: a vector for each line of a text.
#include <algorithm>
#include <cmath>

#include "apps/command.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"

namespace bitmill::cli {
namespace {

/// Without their ends. An empty line counts, so that input and output stay aligned.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    lines.emplace_back(line);
  }
  return lines;
}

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
    options.add("-f,--file", file_, "One text on each line").required = true;
  }

  void run() override {
    const std::vector<std::string> lines = lines_of(unix_lines(read_text(file_)));
    for (const std::vector<float>& vector : model_.load().embed(lines)) print(json_line(vector));
  }

 private:
  ModelArguments model_;
  std::string file_;
};

}  // namespace

std::unique_ptr<Command> make_embed() { return std::make_unique<Embed>(); }

}  // namespace bitmill::cli
