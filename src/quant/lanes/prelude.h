// The encoder gives each SIMD lane a block of its own, so it reads like scalar code and needs no shuffles.
//
// It is compiled once for each instruction set. As in the CPU back end, a pragma switches the set on after everything
// that is shared with other files has been included, which is this file's job. Then the set's file opens a namespace,
// defines `kLanes`, the vector types F, I and U, and `min`, `max` and `round` on F, and includes blocks.h.
// None fuses a multiply with an add, so all give the same bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "quant/encoder.h"
