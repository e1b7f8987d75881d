// A kernel made ready to execute: operands become offsets into a warp's register file, and branches get targets.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "gpu/checker/arithmetic.h"

namespace bitmill::gpu::checker {

/// What the inner loop reads of an instruction. With no function, it takes the slow way, through `Operands`.
struct Step {
  LaneFunction function = nullptr;
  uint32_t result = 0;
  std::array<uint32_t, 3> sources{};
};

struct Operands {
  std::vector<uint32_t> dst;
  std::vector<uint32_t> src;
  int partner = 0;                   // where an if or else ends, or where a loop began
  std::vector<int> wgmma_registers;  // those that this touches, numbered from 0
  LaneFunction function = nullptr;   // of a pure op that touches one
};

struct DecodedKernel {
  /// `kernel` has passed the verifier.
  explicit DecodedKernel(ir::Kernel kernel);

  ir::Kernel ir;
  std::vector<Step> steps;  // one for each instruction, and one more with no function
  std::vector<Operands> operands;
  std::vector<std::pair<uint32_t, ir::Value>> constants;  // and their offsets
  uint32_t register_words = 0;
  int wgmma_register_count = 0;
  int narrowest_shared_write = 16;  // in bytes
  bool has_async_copies = false;
};

}  // namespace bitmill::gpu::checker
