// Each op of ops.h, as its definition reads.
#pragma once

#include <atomic>

#include "ops/ops.h"

namespace bitmill::ref {

/// Remembers that an op met an id out of range.
class Fault {
 public:
  /// Whether `id` is in [0, count). Sets the fault if not.
  bool check(int64_t id, int64_t count) {
    const bool valid = id >= 0 && id < count;
    if (!valid) raised_ = true;
    return valid;
  }
  bool take() { return raised_.exchange(false); }

 private:
  std::atomic<bool> raised_ = false;
};

/// Keys and values stay in f32, whatever the layout's type.
int64_t kv_page_bytes(const KvLayout& layout);

void execute(const Matmul& op, Fault& fault);
void execute(const Embed& op, Fault& fault);
void execute(const LowRank& op, Fault& fault);
void execute(const GatherRows& op, Fault& fault);
void execute(const GatherColumns& op, Fault& fault);
void execute(const SumSquares& op, Fault& fault);
void execute(const Attention& op, Fault& fault);
void execute(const HeadMatmul& op);
void execute(const ChooseBlocks& op, Fault& fault);
void execute(const NormStreams& op);
void execute(const MixStreams& op);
void execute(const WriteStreams& op);
void execute(const MatchStreams& op);
void execute(const DeltaNet& op, Fault& fault);
void execute(const ShortConv& op, Fault& fault);
void execute(const Mamba2& op, Fault& fault);
void execute(const Elementwise& op);
void execute(const Norm& op);
void execute(const Softmax& op);
void execute(const Rope& op);
void execute(const Route& op);
void execute(const Sample& op);
void execute(const Accept& op);
void execute(const Patch& op, Fault& fault);
void execute(const ChangeLogits& op, Fault& fault);
void execute(const Logprobs& op, Fault& fault);

}  // namespace bitmill::ref
