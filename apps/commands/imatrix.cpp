// `bitmill imatrix`: runs a model over a text, and writes how large each input of its matrices was.
#include <algorithm>
#include <filesystem>
#include <optional>
#include <span>

#include "apps/command.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"
#include "base/printable.h"
#include "convert/importance.h"
#include "convert/importance_meter.h"
#include "session/loaded_model.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

namespace bitmill::cli {
namespace {

constexpr int64_t kDefaultWindow = 512;

class Imatrix final : public Command {
 public:
  void declare(Options& options) override {
    add_model_argument(options, model_.model);
    options.add("-f,--file", file_, "A text like those that the model will read").once().required = true;
    options.add("-o,--output", output_, "The GGUF file to write").required = true;
    options.add("-c,--context", window_, "Tokens in a window, which starts afresh (default: 512)", {2});
    model_.device.declare(options);
  }

  void run() override {
    if (model_.device.device.find(',') != std::string::npos) {
      fail(ErrorKind::invalid_argument, "imatrix runs on one device, not on {}", model_.device.device);
    }
    const std::string text = unix_lines(read_text(file_));
    convert::ImatrixOutput output(output_);
    const ModelOptions options = model_.complete();
    LoadedModel model(model_.model, options);
    model.network().require(Output::logits);
    const Tokenizer tokenizer(model.checkpoint());
    const std::vector<int32_t> tokens = tokenizer.encode(text, {.add_special = false, .parse_special = true});
    if (tokens.empty()) fail(ErrorKind::invalid_argument, "{} has no tokens", file_);

    const convert::ImportanceMeter meter(model.checkpoint(), model.network(), model.device());
    model.load(options);
    const auto engine = model.make_engine(window_.value_or(std::min(kDefaultWindow, model.network().context)), 1);
    const int64_t windows = read_in_windows(*engine, tokenizer, tokens);
    model.require_intact();

    ImportanceMatrix matrix = meter.result();
    matrix.datasets = {unicode::repaired(std::filesystem::path(file_).filename().string())};
    matrix.chunks = windows;
    matrix.chunk_tokens = engine->context();
    output.write(matrix);
    note(fmt::format("wrote {}: {} tensors, from {} tokens", printable(output_), matrix.entries.size(), tokens.size()));
  }

 private:
  /// Each starts with the BOS, if the model has one. Returns their number.
  static int64_t read_in_windows(Engine& engine, const Tokenizer& tokenizer, std::span<const int32_t> tokens) {
    std::vector<int32_t> start = tokenizer.encode("", {.add_special = true});
    start.resize(std::min<int64_t>({std::ssize(start), 1, engine.context() - 1}));
    const int64_t step = engine.context() - std::ssize(start);
    ProgressBar bar("measuring");
    int64_t windows = 0;
    for (int64_t first = 0; first < std::ssize(tokens); first += step, ++windows) {
      const auto piece = tokens.subspan(first, std::min(step, std::ssize(tokens) - first));
      std::vector<int32_t> window = start;
      window.insert(window.end(), piece.begin(), piece.end());
      engine.score(window, INT64_MAX, [](int64_t, std::span<const float>) {});
      bar.update(first + std::ssize(piece), std::ssize(tokens), fmt::format("{} tokens", first + piece.size()));
    }
    return windows;
  }

  ModelArguments model_;
  std::string file_;
  std::string output_;
  std::optional<int> window_;
};

}  // namespace

std::unique_ptr<Command> make_imatrix() { return std::make_unique<Imatrix>(); }

}  // namespace bitmill::cli
