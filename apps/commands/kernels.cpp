// `bitmill kernels`: the PTX or MSL that a model, or the self-test's cases, would hand to the driver.
#include <fmt/core.h>

#include <mutex>
#include <set>

#include "apps/command.h"
#include "apps/open_checkpoint.h"
#include "apps/output.h"
#include "backends/gpu/dry_device.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/parallel.h"
#include "base/staging.h"
#include "engine/engine.h"
#include "gpu/msl/printer.h"
#include "gpu/ptx/printer.h"
#include "selftest/selftest.h"

namespace bitmill::cli {
namespace {

class Kernels final : public Command {
 public:
  void declare(Options& options) override {
    options.add("MODEL", model_, "A model; without one, the kernels of the self-test's cases are written");
    options
        .choice("--target", target_, "sm_90a is for an H100, sm_80 for an RTX 4090, and metal for a Mac",
                {"sm_80", "sm_90a", "metal"})
        .required = true;
    options.add("-o,--output", folder_, "The folder for the files").required = true;
    options.add("-p,--prompt-tokens", prompt_tokens_, "With a model: the length of the prompt", {1, 1 << 20});
    options.choice("--size", size_, "Without a model: the largest cases", {"tiny", "ordinary"});
    options.add("--filter", filter_, "Without a model: the cases whose names contain all these comma-separated words");
  }

  void run() override {
    make_folders(folder_);
    const auto device = gpu::make_dry_device(target_ == "metal"    ? gpu::kApple
                                             : target_ == "sm_90a" ? gpu::kH100
                                                                   : gpu::kRtx4090,
                                             [&](const gpu::ir::Kernel& kernel) { write(kernel); });
    model_ ? run_model(*device) : run_cases(*device);
    note(fmt::format("wrote {} kernels to {}", written_.size(), folder_));
  }

 private:
  /// A file is named by its text, so a kernel keeps its name until it changes.
  void write(const gpu::ir::Kernel& kernel) {
    const bool is_metal = kernel.arch == gpu::Arch::apple;
    const std::string text = is_metal ? gpu::print_msl(kernel) : gpu::print_ptx(kernel);
    Digest digest(Digest::Kind::sha1);
    digest.update(text);
    const std::string name =
        fmt::format("{}-{}.{}", kernel.name, digest.hex().substr(0, 12), is_metal ? "metal" : "ptx");
    const std::scoped_lock lock(mutex_);
    if (written_.insert(name).second) write_file(std::filesystem::path(folder_) / name, text, {"that kernel", text});
  }

  void run_model(Device& device) const {
    const Checkpoint checkpoint = open_checkpoint(*model_, true, require_supported);
    Network network = describe_network(checkpoint);
    network.weights.load(checkpoint, device, {});
    Engine engine(device, network, {.context = prompt_tokens_ + 2});
    engine.submit({.prompt = std::vector<int32_t>(prompt_tokens_), .max_tokens = 2});
    while (engine.busy()) engine.step();
  }

  void run_cases(Device& device) const {
    const std::vector<selftest::Case> cases =
        selftest::find_cases(size_ == "tiny" ? selftest::Cost::tiny : selftest::Cost::ordinary, filter_);
    if (cases.empty()) fail(ErrorKind::invalid_argument, "no case matches '{}'; see selftest --list", filter_);
    for (const auto& outcome : selftest::run_cases(device, cases, {.threads = usable_cores(), .compare = false})) {
      if (outcome.verdict == selftest::Verdict::failed)
        fail(ErrorKind::device, "{}: {}", outcome.name, outcome.message);
    }
  }

  std::optional<std::string> model_;
  std::string target_;
  std::string folder_;
  int64_t prompt_tokens_ = 512;
  std::string size_ = "ordinary";
  std::string filter_;
  std::mutex mutex_;
  std::set<std::string> written_;
};

}  // namespace

std::unique_ptr<Command> make_kernels() { return std::make_unique<Kernels>(); }

}  // namespace bitmill::cli
