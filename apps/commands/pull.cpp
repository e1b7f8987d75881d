// `bitmill pull`: downloads a model without running it.
#include "apps/command.h"
#include "apps/output.h"
#include "io/hub.h"
#include "models/network.h"

namespace bitmill::cli {
namespace {

class Pull final : public Command {
 public:
  void declare(Options& options) override {
    options.add("NAME", name_, "owner/repo, owner/repo:Q4_K_M, or an address on the hub").required = true;
  }

  void run() override {
    ProgressBar bar("downloading");
    const auto progress = [&](const DownloadProgress& now) { bar.update(now.done, now.total, now.file); };
    const std::filesystem::path path = pull_model(name_, {.progress = progress, .screen = require_supported});
    bar.clear();
    print(path.string() + "\n");
  }

 private:
  std::string name_;
};

}  // namespace

std::unique_ptr<Command> make_pull() { return std::make_unique<Pull>(); }

}  // namespace bitmill::cli
