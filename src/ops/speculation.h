// The ops that let a step follow one with guesses before the host knows how many were right.
#pragma once

#include "bitmill/tensor.h"

namespace bitmill {

/// For each of S sequences, the number of its leading guesses that equal its draws. A guess that is among the
/// sequence's `ends` is never accepted, since nothing follows it.
struct Accept {
  Tensor draws;     // i32 [S, G]: what the model drew in the place of each guess
  Tensor guesses;   // i32 [G, S]
  Tensor ends;      // i32 [S, any]; optional
  Tensor assumed;   // i32 [1, S]: for benchmarks, so many leading guesses count as equal, and no more; optional
  Tensor accepted;  // i32 [1, S]
};

/// Each row of `patches` is a target, a selector and then some values. It sets `words[target]` to the value whose
/// number is `choices[selector]`. The targets differ. Any of the three out of range faults the device.
struct Patch {
  Tensor patches;  // i32 [any, 2 + values]
  Tensor choices;  // i32 [1, any]
  Tensor words;    // i32 [1, any]
};

}  // namespace bitmill
