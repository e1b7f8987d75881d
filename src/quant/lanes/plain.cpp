// The encoder on four lanes, which is one register on every target of g++ and clang.
#include "quant/lanes/prelude.h"

namespace bitmill {
namespace plain_lanes {

constexpr int kLanes = 4;
using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));
using U = uint32_t __attribute__((vector_size(16)));

inline F min(F a, F b) { return a < b ? a : b; }
inline F max(F a, F b) { return a > b ? a : b; }
/// For |x| < 2^22. Adding the constant pushes the fraction out of the mantissa.
inline F round(F x) { return (x + 0x1.8p23F) - 0x1.8p23F; }

#include "quant/lanes/blocks.h"

}  // namespace plain_lanes

bool encode_blocks_plain(const BlockPlan& plan, const BlockRun& run) { return plain_lanes::encode_blocks(plan, run); }

}  // namespace bitmill
