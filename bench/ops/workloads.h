// Turns the words of a case into ops.
#pragma once

#include <vector>

#include "bench/ops/stage.h"
#include "bench/ops/words.h"

namespace bitmill::bench {

/// Equal pieces of work on different memory, so that none finds its data in a cache.
struct Workload {
  std::vector<std::vector<Op>> launches;
  double bytes = 0;  // that one launch must move
  double flops = 0;
};

/// Ends the life of the stage's previous workload.
Workload build_workload(Stage& stage, Words words);

}  // namespace bitmill::bench
