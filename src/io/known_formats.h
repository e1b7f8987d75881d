// Whether a model's weights can be decoded, from its outline alone.
#pragma once

#include "io/checkpoint.h"

namespace bitmill {

/// Throws `unsupported` for a `quant_method` that is not read, or a GGUF tensor in a block format that is not.
void require_known_formats(const Checkpoint& outline);

}  // namespace bitmill
