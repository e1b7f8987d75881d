#include "apps/encoded_lines.h"

#include <algorithm>

#include "apps/input.h"
#include "apps/output.h"
#include "base/error.h"
#include "base/parallel.h"

namespace bitmill::cli {
namespace {

constexpr int64_t kLinesPerThread = 64;
constexpr int64_t kStepsAtOnce = 16;  // since the last of them is not full

}  // namespace

EncodedLines::EncodedLines(const std::string& path, const ModelArguments& model, const ModelOptions& options)
    : path_(path),
      lines_(read_lines(path)),
      threads_(options.threads > 0 ? options.threads : usable_cores()),
      session_(model.model, options) {
  session_.load(options, {.slots = 1});
}

void EncodedLines::run(const Prepare& prepare, const Take& take, int64_t dimensions) const {
  const std::vector<EncoderInput> inputs = checked_inputs(prepare);
  const int64_t tokens_at_once = kStepsAtOnce * session_.model().device().preferred_step_rows();
  ProgressBar bar("reading");
  for (int64_t done = 0; done < std::ssize(inputs);) {
    const int64_t first = done;
    for (int64_t tokens = 0; done < std::ssize(inputs) && tokens < tokens_at_once; ++done) {
      tokens += std::ssize(inputs[done].tokens);
    }
    const auto results = session_.encoder().embed(std::span(inputs).subspan(first, done - first), dimensions);
    session_.model().require_intact();
    bar.clear();
    for (const std::vector<float>& result : results) take(result);
    bar.update(done, std::ssize(inputs), fmt::format("{} of {} lines", done, inputs.size()));
  }
}

std::vector<EncoderInput> EncodedLines::checked_inputs(const Prepare& prepare) const {
  std::vector<EncoderInput> inputs(lines_.size());
  parallel_for(
      std::ssize(lines_), [&](int64_t i) { inputs[i] = prepare(lines_[i]); },
      static_cast<int>(std::clamp<int64_t>(std::ssize(lines_) / kLinesPerThread, 1, threads_)));
  const int64_t context = session_.encoder().context();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t tokens = std::ssize(inputs[i].tokens);
    if (tokens > 0 && tokens <= context) continue;
    fail(ErrorKind::invalid_argument, "{}: text {} has {} tokens, but the model takes 1 to {}; {}", path_, i + 1,
         tokens, context, tokens == 0 ? "remove that line" : "shorten that line, or add --truncate");
  }
  return inputs;
}

}  // namespace bitmill::cli
