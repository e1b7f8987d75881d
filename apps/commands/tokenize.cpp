// `bitmill tokenize`: the ids of a text.
#include <fmt/format.h>

#include "apps/command.h"
#include "apps/input.h"
#include "apps/open_checkpoint.h"
#include "apps/output.h"
#include "text/tokenizer.h"

namespace bitmill::cli {
namespace {

class Tokenize final : public Command {
 public:
  void declare(Options& options) override {
    add_model_argument(options, model_);
    options.add("--file", file_, "The text; /dev/stdin reads a pipe").once().required = true;
    options.flag("--no-special", no_special_, "Add no BOS, EOS or CLS, and read special tokens as plain text");
  }

  void run() override {
    const std::string text = read_text(file_);
    const Checkpoint checkpoint = open_checkpoint(model_, /*weights=*/false);
    const Tokenizer tokenizer(checkpoint);
    checkpoint.require_intact();
    const auto ids = tokenizer.encode(text, {.add_special = !no_special_, .parse_special = !no_special_});
    print(fmt::format("[{}]\n", fmt::join(ids, ", ")));
  }

 private:
  std::string model_;
  std::string file_;
  bool no_special_ = false;
};

}  // namespace

std::unique_ptr<Command> make_tokenize() { return std::make_unique<Tokenize>(); }

}  // namespace bitmill::cli
