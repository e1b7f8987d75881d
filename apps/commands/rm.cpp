// `bitmill rm`: removes a model from the Hugging Face cache.
#include <fmt/core.h>

#include "apps/command.h"
#include "apps/output.h"
#include "base/printable.h"
#include "io/hub/cached_models.h"
#include "models/weight_store.h"

namespace bitmill::cli {
namespace {

class Remove final : public Command {
 public:
  void declare(Options& options) override {
    options.add("NAME", name_, "owner/repo for all of a repository, or owner/repo:Q4_K_M for one GGUF model of it")
        .required = true;
  }

  void run() override {
    const int64_t bytes = remove_cached_model(name_);
    note(fmt::format("removed {}, which frees {}", printable(name_), memory_text(bytes)));
  }

 private:
  std::string name_;
};

}  // namespace

std::unique_ptr<Command> make_rm() { return std::make_unique<Remove>(); }

}  // namespace bitmill::cli
