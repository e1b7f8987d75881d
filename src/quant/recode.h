// Moves weights into another format without rounding: those that no kernel reads as they lie, and the experts of a
// stack whose integers differ.
#pragma once

#include "quant/encode.h"

namespace bitmill {

/// The format itself, or its `runs_as`.
const Format& runnable(const Format& format);

/// Whether it is one of those that GPTQ, AWQ and compressed-tensors' integers become.
bool is_integers(const Format& format);

/// One that holds the weights of both, or null. Only the integer formats have one if they differ.
const Format* common_format(const Format& a, const Format& b);

/// Whether `recode` takes the one to the other, which is another format.
bool recodes_to(const Format& from, const Format& to);
/// A row must hold whole blocks.
OwnedMatrix recode(const Matrix& source, const Format& to, int threads);

}  // namespace bitmill
