#include "placement/placed_weights.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"

namespace bitmill {
namespace {

std::unique_ptr<Weights> leave_in_file(Device& cpu, const WeightInfo& weight, const WeightSource& source) {
  if (source.mapped) return cpu.borrow(source);
  if (const int64_t free = cpu.memory().free; weight.bytes > free - free / 8) {
    fail(ErrorKind::out_of_memory,
         "too little host memory: {} is available, and weights that are converted at load cannot run from the file; "
         "convert the model with `bitmill quantize`, or use a smaller one",
         memory_text(free));
  }
  return cpu.prepare(source);
}

}  // namespace

void load_placed(Network& network, const Checkpoint& checkpoint, Device& card, Device& cpu, Placement& placement,
                 LoadOptions options) {
  if (placement.has(Home::cached)) {  // one core is left to the thread that waits for the GPU
    card_of(card)->share_misses(
        options.threads > 0 ? std::min(options.threads, usable_cores()) : std::max(usable_cores() - 1, 1), {});
  }
  options.prepare = [&](WeightId id, const WeightInfo& weight, const WeightSource& source) {
    WeightHome& placed = placement.homes[id.index];
    if (placed.home == Home::device) return card.prepare(source);
    if (placed.home == Home::cpu) return cpu.prepare(source);
    try {
      if (placed.home == Home::cached) return card_of(card)->prepare_cached(source, placed.slots);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;
    }
    placed = {source.mapped ? Home::file : Home::cpu};
    return leave_in_file(cpu, weight, source);
  };
  network.weights.load(checkpoint, card, options);
}

}  // namespace bitmill
