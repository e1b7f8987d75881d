#include "gpu/kernels/attention/paged_cache.h"

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

PagedCache::PagedCache(KernelBuilder& k, const KvPage& layout)
    : k_(k),
      layout_(layout),
      data_(k.global<uint8_t>("cache")),
      pages_(k.scalar<uint32_t>("pages")),
      capacity_(k.scalar<uint32_t>("capacity")),
      faulted_(k.variable<bool>(false)) {}

U32 PagedCache::position_of(U32 row) const { return (k_.constant<uint32_t>("positions") + row).load(); }

U32 PagedCache::checked(U32 position) const {
  fault_unless(position < capacity_);
  return min(position, capacity_ - 1);
}

U32 PagedCache::page_of(U32 sequence, U32 position) const {
  const Ptr<uint32_t> table = k_.constant<uint32_t>("page_table");
  return (table + mul_wide(sequence, k_.scalar<uint32_t>("page_table_stride")) + position / KvPage::kTokens).load();
}

Bytes PagedCache::head(U32 page, U32 index) const {
  fault_unless(page < pages_);
  return data_ + index * layout_.head_bytes() + mul_wide(min(page, pages_ - 1), layout_.bytes());
}

void PagedCache::report_faults() const {
  k_.when(*faulted_, [&] {
    k_.await_previous_kernel();
    report_fault(k_);
  });
}

U32 find_sequence(KernelBuilder& k, U32 first, const std::function<Bool(U32, U32)>& has_begun) {
  const U32 sequences = k.scalar<uint32_t>("sequences");
  const Var<uint32_t> found = k.variable(first);
  k.loop(first + 1, sequences, kWarpSize, [&](U32 base) {
    const U32 sequence = min(base + k.lane(), sequences - 1);
    const Bool begun = has_begun(sequence, (k.constant<uint32_t>("starts") + sequence).load());
    found.set(warp_max(select(begun, sequence, *found)));
  });
  return *found;
}

}  // namespace bitmill::gpu
