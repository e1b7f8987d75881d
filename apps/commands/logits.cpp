// `bitmill logits`: the model's raw output for given token ids.
#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/npy.h"
#include "base/error.h"

namespace bitmill::cli {
namespace {

class Logits final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("--ids", ids_, "The token ids").required = true;
    options.add("-o,--output", output_, "The .npy file to write: float32 [tokens, vocab]").required = true;
    options.add("--chunk", chunk_, "Tokens in a step (default: all); 1 is the decode path", {0});
  }

  void run() override {
    Model model = model_.load();
    for (const int64_t id : ids_) {
      if (id == static_cast<int32_t>(id)) continue;  // the model checks those that fit its type
      fail(ErrorKind::invalid_argument, "the token id {} is out of range: the model has {} ids", id,
           model.vocab_size());
    }
    const std::vector<int32_t> tokens(ids_.begin(), ids_.end());
    NpyWriter file(output_, {std::ssize(tokens), model.vocab_size()});
    model.logits(tokens, [&](int64_t, std::span<const float> rows) { file.write(rows); }, chunk_);
    file.finish();
  }

 private:
  ModelArguments model_;
  std::vector<int64_t> ids_;
  std::string output_;
  int64_t chunk_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_logits() { return std::make_unique<Logits>(); }

}  // namespace bitmill::cli
