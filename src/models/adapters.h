// LoRA adapters on a network's weights, which stay as they are. Every adapter's A becomes further rows of the matrix
// that it adapts, so the tuned matmuls compute it in the same pass. A `LowRank` op then adds B's share, row by row.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "models/weight_store.h"
#include "ops/low_rank.h"

namespace bitmill {

struct Adapter;
class Builder;
class Graph;
struct Matmul;

constexpr int64_t kMaxAdapters = 64;

/// What an adapted weight needs beside its matrices.
struct Adaptation {
  VectorId expansion;
  int64_t rank = 0;     // the largest of any adapter, rounded up
  int64_t outputs = 0;  // of the weight itself, with gate and up apart
  int64_t reduced = 0;  // the rows that follow those
  std::array<int32_t, kMaxLowRankParts> part_ends{};
  bool gated = false;
};

/// Throws, naming the matrix, unless every update of every adapter finds its place.
void apply_adapters(Builder& model, std::span<const Adapter> adapters);

/// The ops that take the place of a matmul with adapted weights.
void emit_adapted(Graph& graph, const Matmul& op, const Adaptation& adaptation);

}  // namespace bitmill
