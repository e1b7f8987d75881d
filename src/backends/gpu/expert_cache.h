// Experts that lie in the host's memory, with the last used of each stack on the card. The matmul kernels know nothing
// of it: before one runs, its experts are brought to the card in one of three ways.
//
//   (token, expert) pairs       the matmul reads          what is copied, and when
//   no more than the slots      the slots, by slot ids    the misses, after the router
//   more                        a whole stack, by id      the chosen experts, from slots or host, after the router
//   enough to choose them all   a whole stack, by id      every expert, beside the work since the matmul before
//
// In the first case the CPU multiplies some of the misses instead: see experts/handoff.h.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backends/gpu/launcher.h"
#include "ops/card.h"

namespace bitmill::gpu {

class MissWorker;

class ExpertCache {
 public:
  ExpertCache(const Device& device, Launcher& launcher);
  ~ExpertCache();

  /// These two are as `Card` has them.
  void share_misses(int threads, std::optional<float> share);
  std::unique_ptr<Weights> prepare(const WeightSource& source, int64_t slots);
  /// Of the room for whole stacks. It is taken at the first step, since loading needs as much.
  [[nodiscard]] int64_t bytes_yet_to_take() const;
  ExpertCounts counts();

  /// Lowers any validated ops.
  void lower(std::span<const Op> ops, Plan& plan, Starts& starts);

 private:
  class Lowering;

  const Device& device_;
  Launcher& launcher_;
  mutable std::mutex mutex_;
  Buffer words_;  // the counts, a handoff's jobs, the slots' ids and mix, and two lists of copies
  std::unique_ptr<MissWorker> worker_;
  int64_t stack_bytes_ = 0;
  int64_t room_bytes_ = 0;     // of each of the last two rooms
  std::vector<Buffer> rooms_;  // older programs may still use those before
};

}  // namespace bitmill::gpu
