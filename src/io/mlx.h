// MLX's quantized layers: three arrays in the file, and their bits, group and mode in config.json.
#pragma once

#include <vector>

#include "io/json.h"
#include "io/stored_tensor.h"

namespace bitmill {

/// Turns each packed `weight` that has `scales` into a quantized tensor, and moves its `scales` and `biases` from
/// `tensors` to the result. A layer whose arrays disagree with the config gets a refusal, not an error: it may belong
/// to a part of the model that is never run.
std::vector<StoredTensor> join_mlx_layers(std::vector<StoredTensor>& tensors, const Json& config);

}  // namespace bitmill
