// `bitmill rerank`: how well each line of a text answers a query.
#include "apps/command.h"
#include "apps/input.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"

namespace bitmill::cli {
namespace {

class Rerank final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-q,--query", query_, "What the documents should answer").required = true;
    options.add("-f,--file", file_, "One document on each line").required = true;
    options.flag("--truncate", options_.truncate, "Cut a long pair where the model's own library does");
  }

  void run() override {
    if (model_.follow()) return;
    const std::vector<std::string> documents = read_lines(file_);
    for (const float score : model_.load().rerank(query_, documents, options_)) print(fmt::format("{:.9g}\n", score));
  }

 private:
  ModelArguments model_;
  std::string query_;
  std::string file_;
  RerankOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_rerank() { return std::make_unique<Rerank>(); }

}  // namespace bitmill::cli
