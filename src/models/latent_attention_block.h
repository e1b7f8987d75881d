// DeepSeek's multi-head latent attention.
#pragma once

#include "models/blocks.h"

namespace bitmill {

struct LatentConfig {
  int64_t heads = 0;
  int64_t latent = 0;     // what a token caches, beside one rotary key for all heads
  int64_t plain_dim = 0;  // of a query head, before its rotary part
  int64_t rotary_dim = 0;
  int64_t value_dim = 0;
  Rotary rotary;
  float scale = 1;
  float eps = 0;  // of the norms on the two latents
};

/// Keys and values are never expanded. The matrix that would make a head's keys from the latent is applied to its query
/// instead, and the one for its values to its sum of latents.
Branch latent_attention(Builder& model, const LatentConfig& config);

}  // namespace bitmill
