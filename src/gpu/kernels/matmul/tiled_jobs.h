// What the tiled matmul's kernel bakes in, and the jobs that its blocks go through.
#pragma once

#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/tiled.h"

namespace bitmill::gpu {

/// The weights of one format.
struct TiledPart {
  TileLayout layout;
  int outputs = 0;
  int first_output = 0;
  bool has_row_scales = false;

  auto operator<=>(const TiledPart&) const = default;
};

/// `bare` parts have an output for each row of weights, gated or not.
std::vector<TiledPart> tiled_parts(std::span<const Segment> segments, bool bare);

struct TiledProblem {
  std::vector<TiledPart> parts;
  PackFormat packed;
  WarpGrid grid;
  Footprint footprint = Footprint::whole;
  bool split = false;
  bool grouped = false;
  bool read_once = false;     // as a rule no other job wants the same weights, so L2 should not keep them
  bool starts_early = false;  // knows which weights to fetch before the previous kernel has ended
  Epilogue epilogue;

  auto operator<=>(const TiledProblem&) const = default;

  [[nodiscard]] int k_tiles() const { return packed.padded_cols() / packed.tile_cols; }
  [[nodiscard]] int row_tiles(const TiledPart& part) const { return ceil_div(part.outputs, epilogue.outputs_a_tile()); }
  [[nodiscard]] int row_blocks(const TiledPart& part) const { return ceil_div(row_tiles(part), grid.job_tiles()); }
  [[nodiscard]] int row_blocks() const;
};

struct Job {
  int width;  // of the block of tokens
  U32 first_place;
  U32 tokens;
  U32 expert;
  U32 split;
  U32 first_turn;  // along K, where a turn is `grid.depth` tiles
  U32 end_turn;
  U32 part;
  U32 first_row_tile;  // within the part
};

/// Records a loop over the block's jobs; with experts, one for each width.
void for_each_job(KernelBuilder& k, const TiledProblem& p, const std::function<void(const Job&)>& body);

/// Records `body` once for each part, with its index, as the branch that its jobs take.
void in_part_of(KernelBuilder& k, const TiledProblem& p, const Job& job, const std::function<void(int)>& body);

/// What `value` returns for the index of the job's part.
template <class Value>
auto of_part(const TiledProblem& p, const Job& job, const Value& value) {
  auto chosen = value(0);
  for (int i = 1; i < std::ssize(p.parts); ++i) chosen = select(job.part == i, value(i), chosen);
  return chosen;
}

}  // namespace bitmill::gpu
