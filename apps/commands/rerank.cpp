// `bitmill rerank`: how well each line of a text answers a query.
#include "apps/command.h"
#include "apps/encoded_lines.h"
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
    options.add("-f,--file", file_, "One document on each line").once().required = true;
    options.flag("--truncate", options_.truncate, "Cut a long pair where the model's own library does");
  }

  void run() override {
    if (model_.follow()) return;
    const EncodedLines documents(file_, model_);
    const Session& session = documents.session();
    session.model().network().require(Output::score);
    const RerankQuery query(session, query_, options_.truncate ? usual_truncation(session) : kKeepAll);
    documents.run([&](std::string_view document) { return query.with(document); },
                  [](std::span<const float> scores) { print(fmt::format("{:.9g}\n", scores[0])); });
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
