#include "gpu/kernels/attention/variant.h"

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

Variant::Variant(const AttentionVariant& variant)
    : windowed_(variant.window > 0),
      capped_(variant.soft_cap != 0),
      has_sinks_(variant.sinks),
      two_sided_(variant.two_sided),
      biased_(variant.relative_bias),
      block_size_(variant.blocks ? static_cast<int>(variant.blocks.size) : 0) {}

void Variant::add_arguments(const AttentionVariant& variant, Args& args) {
  args.integer("causal", variant.causal ? 1 : 0).integer("window", std::min(variant.window, kMostPositions));
  args.real("soft_cap", variant.soft_cap * kLog2E).pointer("sinks", variant.sinks.data);
  args.tensor("relative_bias", variant.relative_bias).integer("bias_reach", variant.relative_bias.cols / 2);
  args.pointer("chosen", variant.blocks.chosen.data).integer("chosen_stride", variant.blocks.chosen.stride);
  args.integer("budget", std::min(variant.blocks.chosen.cols, kMostPositions));
}

KeyRange Variant::keys(KernelBuilder& k, U32 position, U32 last_position) const {
  if (is_sparse()) {
    const U32 whole = (position + 1) / block_size_;
    return {0, position - (whole - min(whole, k.scalar<uint32_t>("budget"))) * block_size_};
  }
  const U32 window = k.scalar<uint32_t>("window");
  if (two_sided_) return {max(position + 1, window) - window, min(position + window - 1, last_position)};
  return {windowed_ ? max(position + 1, window) - window : U32(0),
          select(k.scalar<uint32_t>("causal") != 0, position, last_position)};
}

U32 Variant::position_of_key(KernelBuilder& k, U32 row, U32 position, U32 key) const {
  if (!is_sparse()) return key;
  const U32 budget = k.scalar<uint32_t>("budget");
  const U32 whole = (position + 1) / block_size_;
  const U32 index = key / block_size_;
  const Ptr<uint32_t> chosen = k.global<uint32_t>("chosen") + mul_wide(row, k.scalar<uint32_t>("chosen_stride"));
  const U32 listed = (chosen + min(index, budget - 1)).load();
  const U32 block = select(index < budget, select(listed < whole, listed, whole + 1), whole);
  return select(whole <= budget, key, block * block_size_ + key % block_size_);
}

F32 Variant::score(KernelBuilder& k, F32 scaled) const {
  if (!capped_) return scaled;
  const F32 cap = k.scalar<float>("soft_cap");
  return tanh(scaled * reciprocal(cap)) * cap;
}

F32 Variant::with_bias(KernelBuilder& k, F32 score, U32 head, U32 position, U32 key) {
  const U32 reach = k.scalar<uint32_t>("bias_reach");
  const U32 column = min(max(key + reach, position) - position, reach * 2);
  const Ptr<float> row = k.constant<float>("relative_bias") + head * k.scalar<uint32_t>("relative_bias_stride");
  return fma((row + column).load(), kLog2E, score);
}

F32 Variant::share_of_keys(KernelBuilder& k, U32 head, F32 log_sum) const {
  if (!has_sinks_) return 1.0F;
  return reciprocal(exp2(fma((k.constant<float>("sinks") + head).load(), kLog2E, -log_sum)) + 1.0F);
}

}  // namespace bitmill::gpu
