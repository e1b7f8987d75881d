// The memory that sequences keep between steps: the KV cache of every layer, and the states of the recurrent ones.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "models/network.h"

namespace bitmill {

/// A page number means the same tokens in each layer, but the caches with a window may have numbers of their own.
struct PoolSize {
  int64_t pages = 0;
  int64_t window_pages = 0;  // 0: the caches with a window have the same pages as the others
  int64_t states = 0;        // rows for each recurrent layer
  int64_t host_states = 0;   // more of them, in the host's memory, where no step can use them
  int64_t guess_states = 0;  // of `states`, those that a step may fill after guesses
};

/// A copy that the prefix cache needs before the next step.
struct Transfer {
  enum class Kind { page, window_page, state_to_host, state_from_host };

  Kind kind = Kind::page;
  int32_t from = 0;
  int32_t to = 0;
};

class KvPool {
 public:
  /// The memory is neither touched nor cleared, so a host pays only for the pages that get used.
  KvPool(Device& device, const Network& network, KvType type, const PoolSize& size);

  /// Of each buffer. Every layer has its own, since Metal's are far shorter than its memory.
  static std::vector<int64_t> bytes(const Device& device, const Network& network, KvType type, const PoolSize& size);

  [[nodiscard]] std::span<const KvCache> caches() const { return caches_; }
  [[nodiscard]] std::span<const Tensor> states() const { return states_; }
  /// Queues it.
  void transfer(const Transfer& transfer);

 private:
  void copy_page(const Transfer& transfer);

  Device* device_;
  const Network* network_;
  PoolSize size_;
  std::vector<Buffer> buffers_;
  std::vector<KvCache> caches_;
  std::vector<Tensor> states_;
  std::vector<std::vector<std::unique_ptr<Readback>>> host_states_;  // by layer; made when first used
};

}  // namespace bitmill
