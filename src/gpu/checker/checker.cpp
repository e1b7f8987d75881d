#include "gpu/checker/checker.h"

#include "base/error.h"
#include "gpu/checker/block.h"

namespace bitmill::gpu::checker {
namespace {

void check_launch(const KernelLaunch& launch) {
  const ir::Kernel& kernel = launch.kernel->ir;
  const auto [x, y] = launch.grid;
  if (x == 0 || x > 0x7FFFFFFF || y == 0 || y > 0xFFFF) {
    fail(ErrorKind::device, "{}: a GPU cannot launch a grid of {} x {} blocks", kernel.name, x, y);
  }
  if (launch.args.size() != kernel.parameters.size()) {
    fail(ErrorKind::device, "{}: launched with {} arguments for {} parameters", kernel.name, launch.args.size(),
         kernel.parameters.size());
  }
}

}  // namespace

void throw_finding(int lane, fmt::string_view format, fmt::format_args args) {
  throw Finding{lane, fmt::vformat(format, args)};
}

Checker::Checker(uint64_t seed, LaunchObserver observer)
    : observer_(std::move(observer)), block_(std::make_unique<Block>(memory_, seed, observer_ != nullptr)) {}

Checker::~Checker() = default;

void Checker::run(std::span<const KernelLaunch> chain) {
  try {
    for (const KernelLaunch& launch : chain) {
      check_launch(launch);
      block_->run_grid(launch, &launch != chain.data());
      if (!block_->released_early()) memory_.settle_earlier_launches();
      memory_.end_launch();
      if (observer_) observer_(block_->counts());
    }
  } catch (...) {
    memory_.end_chain();
    throw;
  }
  memory_.end_chain();
}

}  // namespace bitmill::gpu::checker
