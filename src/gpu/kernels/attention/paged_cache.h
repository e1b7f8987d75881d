// How a kernel finds tokens in the KV cache. Positions and page numbers come from the caller's tables: one that is out
// of range is replaced by one in range, nothing is stored through it, and the device faults.
#pragma once

#include <functional>

#include "gpu/kernels/common/kv_page.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

class PagedCache {
 public:
  PagedCache(KernelBuilder& k, const KvPage& layout, ir::Cache mode = ir::Cache::normal);

  /// The position of a row, as the caller gave it.
  [[nodiscard]] U32 position_of(U32 row) const;
  /// `position`, brought within the page table.
  [[nodiscard]] U32 checked(U32 position) const;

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

/// Rows in shared memory, moved in chunks of 16 bytes.
struct SharedRows {
  Bytes start;
  int pitch = 0;
  int line_pitch = kLineBytes;  // from one 128 bytes of a row to the next
  bool swizzled = false;

  static constexpr int kLineBytes = 128;
  static constexpr int kLineChunks = kLineBytes / 16;

  /// An odd number of chunks, so that the eight rows of a matrix lie in different banks.
  static constexpr int padded_pitch(int row_bytes) { return (row_bytes / 16 | 1) * 16; }
  static SharedRows padded(KernelBuilder& k, int rows, int row_bytes) {
    return {k.shared<uint8_t>(rows * padded_pitch(row_bytes)), padded_pitch(row_bytes)};
  }

  /// For a chunk in the row's first line.
  [[nodiscard]] Bytes at(U32 row, U32 chunk) const {
    return start + (row * pitch + (swizzled ? chunk ^ row % 8 : chunk) * 16);
  }
};

/// Eight adjacent threads copy a row. Starts this `thread`'s part: `from` and `to` point at its chunk of the first
/// line.
void copy_row(KernelBuilder& k, U32 thread, Bytes to, int line_pitch, Bytes from, int row_bytes, Bool valid);

}  // namespace bitmill::gpu
