// One head of q, k or v across a warp: how it is read, normalised and rotated.
#pragma once

#include <string>

#include "gpu/kernels/attention/attention.h"

namespace bitmill::gpu {

/// Each lane has `run` adjacent elements. Lanes beyond the head repeat the last run, and store nothing.
struct HeadLanes {
  HeadLanes(KernelBuilder& k, int head_dim);

  int run;
  Bool active;
  U32 column;
};

/// Norm weights, rotation and a factor come down to `own * a + partner * b` for each element. The constructor works out
/// a and b from constant memory alone, so little is left to do after the wait for the previous kernel.
class HeadTransform {
 public:
  static HeadTransform for_queries(KernelBuilder& k, const AttentionInputs& in, U32 row) {
    return {k, in, row, "q_norm", in.q_norm, k.scalar<float>("scale")};
  }
  static HeadTransform for_keys(KernelBuilder& k, const AttentionInputs& in, U32 row) {
    return {k, in, row, "k_norm", in.k_norm, 1.0F};
  }

  /// This lane's run of the head that starts at `head`.
  [[nodiscard]] Vals<float> read(const TensorRef& head) const;

 private:
  HeadTransform(KernelBuilder& k, const AttentionInputs& in, U32 row, const std::string& norm_name, TensorKind norm,
                F32 factor);
  /// The other element of each one's pair.
  [[nodiscard]] Vals<float> partners(const TensorRef& head, const Vals<float>& own) const;

  AttentionInputs in_;
  HeadLanes lanes_;
  bool normalizes_;
  F32 eps_;
  Vals<float> own_factors_;
  Vals<float> partner_factors_;
};

}  // namespace bitmill::gpu
