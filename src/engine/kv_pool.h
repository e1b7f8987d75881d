// The memory that sequences keep between steps: the KV cache of every layer, and the states of the recurrent ones.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/network.h"

namespace bitmill {

/// A page number means the same tokens in each layer, but the caches with a window may have numbers of their own.
struct PoolSize {
  int64_t pages = 0;
  int64_t window_pages = 0;  // 0: the caches with a window have the same pages as the others
  int64_t states = 0;        // rows for each recurrent layer
};

class KvPool {
 public:
  /// The memory is neither touched nor cleared, so a host pays only for the pages that get used.
  KvPool(Device& device, const Network& network, KvType type, const PoolSize& size);

  static int64_t bytes(const Device& device, const Network& network, KvType type, const PoolSize& size);

  [[nodiscard]] std::span<const KvCache> caches() const { return caches_; }
  [[nodiscard]] std::span<const Tensor> states() const { return states_; }

 private:
  Buffer memory_;
  std::vector<KvCache> caches_;
  std::vector<Tensor> states_;
};

}  // namespace bitmill
