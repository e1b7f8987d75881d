// Which rank holds which part of each weight. Every rank works this out alike, from the shapes and the cards.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/network.h"

namespace bitmill::shards {

/// Rank r has the range from element r up to element r + 1, which may be empty.
using Bounds = std::vector<int64_t>;

Bounds even_bounds(int64_t total, int ranks);
Bounds all_with(int owner, int64_t total, int ranks);
/// The rank that has it all, if one does.
std::optional<int> sole_owner(const Bounds& bounds);

/// The bounds apply to each expert alike, so that every rank has as much to do whichever experts are chosen.
struct WeightSplit {
  enum class Axis {
    none,     // every rank has it all
    rows,     // each rank computes some outputs
    columns,  // each rank multiplies some inputs, and the results add up
  };

  Axis axis = Axis::none;
  int64_t unit = 1;          // bounds are multiples of it
  int64_t turn = 0;          // of the first rank to get a spare unit
  std::optional<int> owner;  // of it all

  [[nodiscard]] Bounds bounds(int64_t total, int ranks) const;
};

struct Layout {
  bool by_layers = false;           // else each layer is split
  std::vector<int64_t> free_bytes;  // of each rank
};

/// Layers are split unless the cards differ, the heads do not divide, or the order of a sum over more than two ranks
/// could break `deterministic`.
Layout choose_layout(const Network& network, const std::vector<std::string>& cards, std::vector<int64_t> free_bytes,
                     bool deterministic);
/// In the order of `WeightStore::list`.
std::vector<WeightSplit> split_weights(const Network& network, const Layout& layout);
/// In one line, given the ranks' devices.
std::string describe(const Network& network, const Layout& layout, const std::string& devices);

/// A rank's part of a source. It has no parts if the rank has nothing.
struct Slice {
  WeightSource source;
  std::vector<std::unique_ptr<std::byte[]>> copies;
};
/// Without `bytes`, only the shapes are right.
Slice slice(const WeightSource& whole, const WeightSplit& split, int rank, int ranks, bool bytes = true);

}  // namespace bitmill::shards
