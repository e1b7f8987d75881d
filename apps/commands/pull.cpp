// `bitmill pull`: downloads a model without running it.
#include "apps/command.h"
#include "apps/output.h"
#include "base/error.h"
#include "io/hub.h"
#include "models/mtp_head.h"

namespace bitmill::cli {
namespace {

/// What is wrong with a model is for the command that runs it to say.
bool could_use_draft_head(const std::filesystem::path& model) try {
  const Checkpoint checkpoint(model);
  return supports_mtp_head(checkpoint) && !has_mtp_head(checkpoint);
} catch (const Error&) {
  return false;
}

class Pull final : public Command {
 public:
  void declare(Options& options) override {
    options.add("NAME", name_, "owner/repo, owner/repo:Q4_K_M, or an address on the hub").required = true;
  }

  void run() override {
    ProgressBar bar("downloading");
    const auto progress = [&](const DownloadProgress& now) { bar.update(now.done, now.total, now.file); };
    const std::filesystem::path path = pull_model(name_, {.progress = progress, .screen = require_supported});
    if (could_use_draft_head(path)) resolve_draft_head(name_, path, {.progress = progress});
    if (path.extension() == ".gguf") fetch_projector(name_, {.progress = progress});
    bar.clear();
    print(path.string() + "\n");
  }

 private:
  std::string name_;
};

}  // namespace

std::unique_ptr<Command> make_pull() { return std::make_unique<Pull>(); }

}  // namespace bitmill::cli
