// `bitmill logits`: the model's raw output for given token ids.
#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/npy.h"
#include "base/error.h"
#include "session/loaded_model.h"

namespace bitmill::cli {
namespace {

class Logits final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("--ids", ids_, "The token ids").required = true;
    options.add("-o,--output", output_, "The .npy file to write: float32 [tokens, vocab]").required = true;
    options.add("--chunk", chunk_, "Tokens in a step (default: all); 1 is the decode path", {0});
    options.flag("--draft-head", of_head_, "The draft head's logits instead, after each token but the first");
    options.add("--draft", model_.options.draft, "With --draft-head: a head in place of the model's own");
  }

  void run() override {
    if (model_.follow()) return;
    if (of_head_) return write_heads();
    if (!model_.options.draft.empty()) throw UsageError("--draft needs --draft-head");
    Model model = model_.load();
    const std::vector<int32_t> tokens = checked_ids(model.vocab_size());
    NpyWriter file(output_, {std::ssize(tokens), model.vocab_size()});
    model.logits(tokens, [&](int64_t, std::span<const float> rows) { file.write(rows); }, chunk_);
    file.finish();
  }

 private:
  void write_heads() {
    if (ids_.size() < 2) throw UsageError("--draft-head needs at least two ids");
    model_.speculate = 1;
    const ModelOptions options = model_.complete();
    LoadedModel model(model_.model, options);
    model.load(options);
    const std::vector<int32_t> tokens = checked_ids(model.network().vocab);
    const std::unique_ptr<Engine> engine = model.make_engine(options.context, 1);
    NpyWriter file(output_, {std::ssize(tokens) - 1, model.network().vocab});
    const auto write = [&](int64_t, std::span<const float> rows) { file.write(rows); };
    engine->score(tokens, chunk_ > 0 ? chunk_ : INT64_MAX, write, /*of_head=*/true);
    file.finish();
  }

  [[nodiscard]] std::vector<int32_t> checked_ids(int64_t vocab) const {
    for (const int64_t id : ids_) {
      if (id == static_cast<int32_t>(id)) continue;  // the model checks those that fit its type
      fail(ErrorKind::invalid_argument, "the token id {} is out of range: the model has {} ids", id, vocab);
    }
    return {ids_.begin(), ids_.end()};
  }

  ModelArguments model_;
  std::vector<int64_t> ids_;
  std::string output_;
  int64_t chunk_ = 0;
  bool of_head_ = false;
};

}  // namespace

std::unique_ptr<Command> make_logits() { return std::make_unique<Logits>(); }

}  // namespace bitmill::cli
