// Formats that no kernel reads as they lie are moved, without rounding, into the one that they run as.
#pragma once

#include "quant/encode.h"

namespace bitmill {

/// The format itself, or its `runs_as`.
const Format& runnable(const Format& format);

/// The same weights in `runnable(*source.format)`, which must be another format, with whole blocks in a row.
OwnedMatrix recode(const Matrix& source, int threads);

}  // namespace bitmill
