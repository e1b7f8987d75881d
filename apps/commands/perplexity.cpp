// `bitmill perplexity`: exp of the mean negative log likelihood of every token of a text but the first.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "apps/command.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"
#include "base/parallel.h"

namespace bitmill::cli {
namespace {

double negative_log_likelihood(std::span<const float> logits, int32_t token) {
  if (token >= std::ssize(logits)) {
    fail(ErrorKind::bad_file, "the tokenizer gives the id {}, but the model has {} ids", token, logits.size());
  }
  const float most = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - most);
  return std::log(sum) + most - logits[token];
}

class Perplexity final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-f,--file", file_, "The text").once().required = true;
    options.flag("--json", json_, "Print a JSON object");
  }

  void run() override {
    if (model_.follow()) return;
    const std::string text = read_text(file_);
    Model model = model_.load();
    const std::vector<int32_t> tokens = model.tokenize(text);
    if (tokens.size() < 2) {
      fail(ErrorKind::invalid_argument, "{} has {} tokens; perplexity needs at least 2", file_, tokens.size());
    }
    const int64_t scored = std::ssize(tokens) - 1;
    const double perplexity = std::exp(total_loss(model, tokens) / static_cast<double>(scored));
    if (!std::isfinite(perplexity))
      fail(ErrorKind::bad_file, "the perplexity is not finite: check the model's weights");
    print(json_ ? fmt::format("{{\"perplexity\": {:.7g}, \"tokens\": {}}}\n", perplexity, scored)
                : fmt::format("perplexity {:.4f} over {} tokens\n", perplexity, scored));
  }

 private:
  /// A text longer than the context is cut into windows that each start afresh: with the BOS, if the model has one.
  [[nodiscard]] double total_loss(Model& model, std::span<const int32_t> tokens) const {
    const std::vector<int32_t> empty_text = model.tokenize("");
    const bool has_bos = !empty_text.empty() && empty_text[0] == tokens[0] && model.context() > 1;
    const int64_t vocab = model.vocab_size();
    const int64_t scored = std::ssize(tokens) - 1;
    const int threads = model_.device.threads > 0 ? model_.device.threads : usable_cores();
    ProgressBar bar("perplexity");
    double total = 0;
    for (int64_t first = 0; first < scored;) {
      const int64_t lead = has_bos && first > 0 ? 1 : 0;
      const int64_t count = std::min(model.context() - lead, scored - first);
      std::vector<int32_t> window(tokens.begin() + first - lead, tokens.begin() + first + count);
      if (lead > 0) window[0] = tokens[0];
      model.logits(window, [&](int64_t position, std::span<const float> logits) {
        std::vector<double> losses(logits.size() / vocab);
        const int64_t next = first + position - lead + 1;  // the token that the first row predicts
        const auto score_row = [&](int64_t row) {
          if (position + row < lead) return;
          losses[row] = negative_log_likelihood(logits.subspan(row * vocab, vocab), tokens[next + row]);
        };
        parallel_for(std::ssize(losses), score_row, threads);
        total = std::accumulate(losses.begin(), losses.end(), total);
        const int64_t done = next - 1 + std::ssize(losses);
        bar.update(done, scored, fmt::format("{:.3f} so far", std::exp(total / static_cast<double>(done))));
      });
      first += count;
    }
    return total;
  }

  ModelArguments model_;
  std::string file_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_perplexity() { return std::make_unique<Perplexity>(); }

}  // namespace bitmill::cli
