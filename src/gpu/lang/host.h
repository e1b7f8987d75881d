// Pinned memory that the host reads and writes while a kernel runs. Only for NVIDIA's GPUs.
#pragma once

#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// After an acquiring load, the block's next barrier shows it what the host wrote before that word.
enum class HostOrder { relaxed = 1, acquire };

/// Past every cache of the GPU. In the IR it is a coherent load whose `imm2` is the order.
template <class T>
Val<T> load_from_host(Ptr<T> from, HostOrder order = HostOrder::relaxed, Where where = Where::current()) {
  const Address& at = from.address();
  const auto cache = static_cast<uint8_t>(ir::Cache::coherent);
  const ir::Inst inst{ir::Op::load, {}, {at.base}, at.offset, static_cast<int64_t>(order), cache, 4, where};
  return {at.recorder, at.recorder->produce(inst, kTypeOf<T>, 1)[0]};
}

/// Orders this thread's accesses for the host too. In the IR it is a fence whose `imm` is 1.
inline void fence_with_host(KernelBuilder& k, Where where = Where::current()) { k.effect(ir::Op::fence, {}, 1, where); }

}  // namespace bitmill::gpu
