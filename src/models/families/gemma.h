// What Gemma 3 and Gemma 4 have in common.
#pragma once

#include "models/families.h"

namespace bitmill::gemma {

/// What configs of multimodal models leave out.
constexpr Heads kDefaultHeads{.queries = 8, .kv = 4, .dim = 256};

/// The embedding's scale, and the head with its soft cap.
void read_ends(Builder& model);

/// The layer's window, or 0 for a global layer: by default every sixth.
int64_t read_layer_window(const Settings& settings, int64_t layer, int64_t fallback);

Rotary read_layer_rotary(Builder& model, const AttentionConfig& config);

/// x += norm(attention(x))
Block attention_block(Builder& model, const AttentionConfig& config);

Activation read_activation(const Settings& settings);
MlpConfig read_mlp_config(Builder& model);
PostNorm read_mlp_post_norm(Builder& model, float keep = 1);

}  // namespace bitmill::gemma
