// compressed-tensors' stacks of experts, such as `experts.gate_up_proj_packed`, as the layers that they stand for.
#pragma once

#include <vector>

#include "io/stored_tensor.h"

namespace bitmill::packed {

/// Moves each stack's arrays to `parts`, and puts views of them in their place, named as in
/// `experts.0.gate_proj.weight_packed`. So each expert keeps its own global scale.
void split_stacks(std::vector<StoredTensor>& tensors, std::vector<StoredTensor>& parts);

}  // namespace bitmill::packed
