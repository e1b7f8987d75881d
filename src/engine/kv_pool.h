// The KV cache of every layer, lent to sequences a page at a time. A page number means the same tokens in each layer,
// except that caches with a window may instead hold a ring of pages for each sequence.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/network.h"

namespace bitmill {

class KvPool {
 public:
  /// The memory is neither touched nor cleared, so a host pays only for the pages that get used.
  /// Unless `ring_pages` is 0, the caches with a window have that many pages, which are not lent.
  KvPool(Device& device, const Network& network, KvType type, int64_t pages, int64_t ring_pages = 0);

  /// Of one page in all the caches that have a window, or in all the others.
  static int64_t page_bytes(const Device& device, const Network& network, KvType type, bool windowed);

  [[nodiscard]] std::span<const KvCache> caches() const { return caches_; }
  [[nodiscard]] int64_t free_pages() const { return std::ssize(free_); }

  /// Takes or gives back pages at the end of a sequence's list, until it has just enough for `tokens`.
  void fit(std::vector<int32_t>& pages, int64_t tokens);

 private:
  Buffer memory_;
  std::vector<KvCache> caches_;
  std::vector<int32_t> free_;  // a stack, so that pages which were already touched go out first
};

}  // namespace bitmill
