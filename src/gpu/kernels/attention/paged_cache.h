// How a kernel finds tokens in the KV cache. Positions and page numbers come from the caller's tables: one that is out
// of range is replaced by one in range, nothing is stored through it, and the device faults.
#pragma once

#include <functional>

#include "gpu/kernels/common/kv_page.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

class PagedCache {
 public:
  PagedCache(KernelBuilder& k, const KvPage& layout);

  /// The position of a row, as the caller gave it.
  [[nodiscard]] U32 position_of(U32 row) const;
  /// `position`, brought within the page table.
  [[nodiscard]] U32 checked(U32 position) const;

  /// The same for the position of a key, which cannot lie after `last`.
  [[nodiscard]] U32 checked(U32 position, U32 last) const {
    fault_unless(position <= last);
    return min(position, last);
  }

  /// The table's entry for a checked position. Apart from `head`, so that the load can be started early.
  [[nodiscard]] U32 page_of(U32 sequence, U32 position) const;
  [[nodiscard]] Bytes head(U32 page, U32 index) const;
  /// Whether a token with this unchecked position may be stored in this page.
  [[nodiscard]] Bool holds(U32 page, U32 position) const { return (page < pages_) & (position < capacity_); }

  void fault_unless(Bool valid) const { faulted_.set(*faulted_ | !valid); }
  /// Called last, after the wait for the previous kernel.
  void report_faults() const;

 private:
  KernelBuilder& k_;
  KvPage layout_;
  Bytes data_;
  U32 pages_;
  U32 capacity_;
  Var<bool> faulted_;
};

/// The last sequence from `first` on for which `has_begun` holds; `first` if there is none. Needs the whole warp.
U32 find_sequence(KernelBuilder& k, U32 first, const std::function<Bool(U32 sequence, U32 start_row)>& has_begun);

}  // namespace bitmill::gpu
