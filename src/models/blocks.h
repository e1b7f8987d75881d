// The blocks that families are made of. Each reads the current layer's tensors and returns what emits its ops.
#pragma once

#include <cstdint>
#include <string>

#include "models/builder.h"
#include "models/rotary.h"

namespace bitmill {

struct AttentionConfig {
  int64_t head_dim = 0;
  Rotary rotary;
  bool qk_norm = false;
  int64_t window = 0;  // 0: none
};

/// The head size and the rotation, which all layers share.
AttentionConfig read_attention_config(Builder& model, double default_rope_base = 1e4);

/// The layer's window: the config's `sliding_window` if its `layer_types` says so or, without that list, if `slides`.
int64_t read_window(const Settings& settings, bool slides);

/// x += O(attention(QKV(norm(x)))), with grouped queries and whatever biases the checkpoint has.
Block attention_block(Builder& model, const AttentionConfig& config);

/// x += down(silu(gate(n)) * up(n)), where n = norm(x).
Block mlp_block(Builder& model);

struct ExpertConfig {
  int64_t experts = 0;
  int64_t width = 0;
  bool renormalize = true;
  std::string module = "mlp";  // what safetensors call the block
};

/// The same, as a weighted sum over the experts that a softmax router picks for each row.
Block expert_block(Builder& model, const ExpertConfig& config);

}  // namespace bitmill
