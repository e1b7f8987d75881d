// MXFP4 as transformers stores it, for gpt-oss's experts.
#pragma once

#include <vector>

#include "io/stored_tensor.h"

namespace bitmill {

/// Makes each pair of NAME_blocks and NAME_scales one tensor, NAME.weight, and moves the scales to `parts`. The bytes
/// are those of MLX's mxfp4. A pair that does not fit together gets a refusal, not an error.
void join_mxfp4_blocks(std::vector<StoredTensor>& tensors, std::vector<StoredTensor>& parts);

}  // namespace bitmill
