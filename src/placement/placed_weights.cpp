#include "placement/placed_weights.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

/// Then the CPU cannot read it where it lies in the file.
bool is_converted(const WeightRecipe& recipe, const Checkpoint& checkpoint) {
  return recipe.joined || recipe.storage || std::ranges::any_of(recipe.parts, [&](const WeightPart& part) {
           return part.format != part.matrix.format || part.transposed || part.alternate >= 0 ||
                  checkpoint.unpack(part.matrix.row_range(0, 1)).storage;
         });
}

/// Returns what is left for other weights.
int64_t take_for_converted(const Device& cpu, int64_t bytes) {
  const MemoryInfo host = cpu.memory();
  const int64_t left = host.free - host.free / 8 - bytes;
  if (left >= 0) return left;
  fail(ErrorKind::out_of_memory,
       "too little host memory: weights that are converted at load need {} and cannot run from the file, and {} is "
       "available of the {} that this machine or container has; convert the model with `bitmill quantize`, or use a "
       "smaller one",
       memory_text(bytes), memory_text(host.free), memory_text(host.total));
}

/// A host that cannot hold all of the CPU's weights keeps its memory for those that cannot stay in the file.
void favour_converted(const WeightStore& store, const Checkpoint& checkpoint, const Device& cpu, Placement& placement) {
  const std::vector<WeightInfo> weights = store.list();
  std::vector<size_t> others;
  int64_t converted = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (placement.homes[i].home == Home::device) continue;
    if (is_converted(store.recipe({i}), checkpoint)) {
      placement.homes[i] = {Home::cpu};
      converted += weights[i].bytes;
    } else if (placement.homes[i].home == Home::cpu) {
      others.push_back(i);
    }
  }
  int64_t left = take_for_converted(cpu, converted);
  for (const size_t i : others) {
    left -= weights[i].bytes;
    if (left < 0) placement.homes[i] = {Home::file};
  }
}

}  // namespace

void load_placed(Network& network, const Checkpoint& checkpoint, Device& card, Device& cpu, Placement& placement,
                 LoadOptions options) {
  if (placement.has(Home::file)) favour_converted(network.weights, checkpoint, cpu, placement);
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
    if (source.mapped) return cpu.borrow(source);
    take_for_converted(cpu, weight.bytes);
    return cpu.prepare(source);
  };
  network.weights.load(checkpoint, card, options);
}

}  // namespace bitmill
