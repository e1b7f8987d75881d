// The codebooks that the table of formats refers to.
#pragma once

#include "quant/format.h"

namespace bitmill {

/// In `bits`, the digits of an entry are the bits of its index. In `ternary`, they are its digits in balanced ternary,
/// each plus one.
enum class CodebookName { iq1, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, bits, ternary };

const Codebook& codebook_named(CodebookName name);

}  // namespace bitmill
