// Finds the file that holds a GGUF model's vision tower, which llama.cpp calls its projector, or "mmproj".
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint.h"

namespace bitmill {

/// Those of `names` that are projectors, the most preferred precision first.
std::vector<std::string> gguf_projectors(const std::vector<std::string>& names);

/// Of those beside the model that `suits` accepts, one made from the same model, or else the only model's. Throws
/// `invalid_argument` if that leaves a doubt.
std::optional<Checkpoint> find_projector(const Checkpoint& model, const std::function<bool(const Checkpoint&)>& suits);

}  // namespace bitmill
