// Whether a model's weights can be decoded, as far as its config and an outline tell.
#pragma once

#include "io/checkpoint.h"

namespace bitmill {

/// Throws `unsupported` for a way of quantizing that is not read, and for an outline's GGUF tensor in such a format.
void require_known_formats(const Checkpoint& checkpoint);

}  // namespace bitmill
