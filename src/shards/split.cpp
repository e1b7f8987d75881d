#include "shards/split.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace bitmill::shards {
namespace {

using Axis = WeightSplit::Axis;

constexpr int64_t kRowUnit = 16;
constexpr int64_t kColumnUnit = 32;

/// The first matmul of a block is split by rows and the last by columns, so that the ranks meet once for each block.
Axis axis_of(const WeightInfo& weight, const Layout& layout) {
  const std::string& role = weight.role;
  if (role == "attn_output" || role == "ssm_out" || role.starts_with("ffn_down")) return Axis::columns;
  // Latent attention's other matrices cannot be cut, but can lie whole with their layer's cache.
  if (layout.by_layers && role.starts_with("attn_")) return Axis::rows;
  const bool expands =
      role.starts_with("ffn_up") || (role.starts_with("ffn_gate") && !role.starts_with("ffn_gate_inp"));
  return expands || role == "attn_q" || role == "attn_qkv" || role == "ssm_in" || role == "output" ? Axis::rows
                                                                                                   : Axis::none;
}

int64_t column_unit(const WeightInfo& weight) {
  int64_t unit = kColumnUnit;
  for (const Matrix& part : weight.shapes.parts) unit = std::lcm<int64_t>(unit, part.format->block);
  return unit;
}

/// Runs of layers, whose bytes are in proportion to the ranks' memory. What is in no layer counts towards rank 0's.
std::map<int64_t, int> owners_of_layers(const Network& network, const Layout& layout) {
  std::map<int64_t, double> bytes;
  double total = 0;
  for (const WeightInfo& weight : network.weights.list()) {
    if (axis_of(weight, layout) == Axis::none) continue;
    bytes[weight.layer] += static_cast<double>(weight.bytes);
    total += static_cast<double>(weight.bytes);
  }
  std::vector<int64_t> ends(layout.free_bytes.size());
  std::partial_sum(layout.free_bytes.begin(), layout.free_bytes.end(), ends.begin());
  std::map<int64_t, int> owners;
  double before = 0;
  for (const auto& [layer, size] : bytes) {
    const auto middle = static_cast<int64_t>((before + size / 2) / total * static_cast<double>(ends.back()));
    owners[layer] = layer < 0 ? 0 : static_cast<int>(std::ranges::lower_bound(ends, middle) - ends.begin());
    before += size;
  }
  return owners;
}

Matrix column_range(const Matrix& whole, int64_t first, int64_t count, Slice& slice) {
  Matrix part = whole;
  part.cols = count;
  std::byte* next = slice.copies.emplace_back(std::make_unique_for_overwrite<std::byte[]>(part.bytes())).get();
  for (int s = 0; s < kMaxStreams; ++s) {
    if (part.row_bytes(s) == 0) continue;
    part.streams[s] = next;
    const std::byte* from = whole.streams[s] + whole.format->row_bytes(s, first);
    for (int64_t row = 0; row < whole.rows; ++row)
      next = std::copy_n(from + row * whole.row_bytes(s), part.row_bytes(s), next);
  }
  return part;
}

}  // namespace

Bounds even_bounds(int64_t total, int ranks) { return WeightSplit().bounds(total, ranks); }
Bounds all_with(int owner, int64_t total, int ranks) { return WeightSplit{.owner = owner}.bounds(total, ranks); }

std::optional<int> sole_owner(const Bounds& bounds) {
  const auto end = std::ranges::upper_bound(bounds, 0);
  return *end == bounds.back() ? std::optional(static_cast<int>(end - bounds.begin()) - 1) : std::nullopt;
}

Bounds WeightSplit::bounds(int64_t total, int ranks) const {
  const int64_t units = (total + unit - 1) / unit;
  Bounds all{0};
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t share =
        owner ? (rank == *owner ? units : 0) : units / ranks + ((rank + turn) % ranks < units % ranks ? 1 : 0);
    all.push_back(std::min(all.back() + share * unit, total));
  }
  return all;
}

Layout choose_layout(const Network& network, const std::vector<std::string>& cards, std::vector<int64_t> free_bytes,
                     bool deterministic) {
  const int64_t ranks = std::ssize(cards);
  const auto [least, most] = std::ranges::minmax(free_bytes);
  const bool are_alike = std::ranges::count(cards, cards[0]) == ranks && least >= most - most / 4;
  const bool heads_divide =
      std::ranges::all_of(network.caches, [&](const CacheShape& c) { return c.heads % ranks == 0; });
  return {!are_alike || !heads_divide || (deterministic && ranks > 2), std::move(free_bytes)};
}

std::vector<WeightSplit> split_weights(const Network& network, const Layout& layout) {
  const std::vector<WeightInfo> weights = network.weights.list();
  const std::map<int64_t, int> owners = owners_of_layers(network, layout);
  // Gate and up are cut where down can be, between two of its blocks.
  std::map<int64_t, int64_t> inner_units;
  for (const WeightInfo& weight : weights) {
    int64_t& unit = inner_units.try_emplace(weight.layer, kColumnUnit).first->second;
    if (weight.role.starts_with("ffn_down")) unit = std::lcm(unit, column_unit(weight));
  }
  std::vector<WeightSplit> splits;
  for (const WeightInfo& weight : weights) {
    WeightSplit& split = splits.emplace_back(WeightSplit{.axis = axis_of(weight, layout), .turn = weight.layer + 1});
    if (split.axis == Axis::none) continue;
    if (layout.by_layers) split.owner = owners.at(weight.layer);
    split.unit = weight.role.starts_with("ffn_") ? inner_units[weight.layer]
                 : split.axis == Axis::rows      ? kRowUnit
                                                 : column_unit(weight);
  }
  return splits;
}

std::string describe(const Network& network, const Layout& layout, const std::string& devices) {
  const int ranks = static_cast<int>(layout.free_bytes.size());
  const std::vector<WeightInfo> weights = network.weights.list();
  const std::vector<WeightSplit> splits = split_weights(network, layout);
  std::vector<std::string> sizes;
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t bytes = network.weights.vector_bytes();
    for (size_t i = 0; i < weights.size(); ++i) {
      const Slice own = slice(weights[i].shapes, splits[i], rank, ranks, false);
      for (const Matrix& part : own.source.parts) bytes += part.bytes();
    }
    sizes.push_back(memory_text(bytes));
  }
  return fmt::format("{} hold {} of weights, split {}", devices, fmt::format("{}", fmt::join(sizes, " + ")),
                     layout.by_layers ? "by layers" : "within each layer");
}

Slice slice(const WeightSource& whole, const WeightSplit& split, int rank, int ranks, bool bytes) {
  Slice own{{.experts = whole.experts, .gated = whole.gated}};
  for (const Matrix& part : whole.parts) {
    const Bounds bounds = split.bounds(split.axis == Axis::rows ? part.rows : part.cols, ranks);
    const int64_t count = bounds[rank + 1] - bounds[rank];
    if (split.axis == Axis::none || count == bounds.back()) {
      own.source.parts.push_back(part);
    } else if (count > 0 && split.axis == Axis::rows) {
      own.source.parts.emplace_back(bytes ? part.row_range(bounds[rank], count) : part).rows = count;
    } else if (count > 0) {
      own.source.parts.emplace_back(bytes ? column_range(part, bounds[rank], count, own) : part).cols = count;
    }
  }
  return own;
}

}  // namespace bitmill::shards
