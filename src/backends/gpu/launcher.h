// From a plan to launches: generates and loads the kernels that are new, and binds the arguments.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "backends/gpu/runtime.h"
#include "gpu/kernels/plan.h"

namespace bitmill::gpu {

/// By a launch's place in its plan. Those that are absent are chained.
using Starts = std::map<size_t, Start>;

class Launcher {
 public:
  explicit Launcher(Runtime& runtime);

  [[nodiscard]] Runtime& runtime() const { return runtime_; }
  [[nodiscard]] Plan new_plan() const { return {runtime_.target(), fault_.get()}; }

  /// Puts the codebooks on the device, if the source has one and they are not there yet. Kernels then find them by
  /// name.
  void provide_codebooks(const WeightSource& source);

  /// Loads the plan's kernels ahead of its first run.
  void load(const Plan& plan) { load_kernels(plan); }
  /// Queues the plan's launches, with scratch memory that lives only as long as they do.
  void run(const Plan& plan, Stream stream, const Starts& starts = {});
  std::unique_ptr<Program> record(const Plan& plan, const Starts& starts = {});

  /// Throws if a kernel has reported a fault since the last call.
  void check_fault();

 private:
  struct Entry {
    std::unique_ptr<LoadedKernel> loaded;
    std::vector<ir::Parameter> parameters;
  };
  struct Slot {
    std::mutex loading;
    std::atomic<bool> ready = false;
    Entry entry;
  };
  struct RecipeOrder {
    bool operator()(const std::shared_ptr<const Recipe>& a, const std::shared_ptr<const Recipe>& b) const {
      return precedes(*a, *b);
    }
  };
  /// Memory that all programs share. One that outgrows it gets a new one, and the older programs keep the old.
  struct Arena {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  std::vector<const Entry*> load_kernels(const Plan& plan);
  std::vector<Launch> bind(const Plan& plan, const Starts& starts, const std::byte* scratch, const std::byte* counters);
  std::shared_ptr<std::byte> reserve(Arena& arena, int64_t bytes, bool zeroed);

  Runtime& runtime_;
  Buffer fault_;
  std::once_flag codebooks_provided_;
  Buffer codebooks_;
  std::mutex mutex_;
  std::map<std::shared_ptr<const Recipe>, Slot, RecipeOrder> kernels_;
  Arena scratch_;
  Arena counters_;
};

}  // namespace bitmill::gpu
