// Executes kernels on the CPU and checks them as they run. docs/checker.md lists the rules.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "gpu/checker/decode.h"
#include "gpu/checker/global_memory.h"

namespace bitmill::gpu::checker {

struct KernelLaunch {
  const DecodedKernel* kernel = nullptr;
  std::array<uint32_t, 2> grid{};
  std::span<const uint64_t> args;
};

/// One lane's part of a load with `Cache::once`.
struct StreamedRead {
  int64_t load = 0;     // the same for the lanes of one instruction of one warp
  int64_t stretch = 0;  // the same for a warp's loads between two branches, which are in flight together
  uint64_t address = 0;
  int bytes = 0;
};

struct LaunchCounts {
  std::string kernel;
  std::map<ir::Op, int64_t> instructions;  // one for each time that a warp executes one
  int64_t bank_conflicts = 0;              // extra passes of shared loads and stores
  std::vector<StreamedRead> streamed;
};

using LaunchObserver = std::function<void(const LaunchCounts&)>;

class Block;

class Checker {
 public:
  /// `seed` decides the order of blocks and warps. `observer`, if there is one, is called after each launch.
  explicit Checker(uint64_t seed, LaunchObserver observer = {});
  ~Checker();

  GlobalMemory& memory() { return memory_; }

  /// Runs a chain of dependent launches to its end, or throws an Error of kind `device` at the first broken rule.
  void run(std::span<const KernelLaunch> chain);

 private:
  GlobalMemory memory_;
  LaunchObserver observer_;
  std::unique_ptr<Block> block_;
};

}  // namespace bitmill::gpu::checker
