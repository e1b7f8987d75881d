// How the streaming kernels deal out a matmul: a block owns whole rows of tiles of one segment, so that weights of
// several formats take one launch and no sum crosses blocks.
#pragma once

#include <span>
#include <string>

#include "gpu/kernels/tiles/weights.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// A segment, and the blocks that work on it.
struct Part {
  TileLayout layout;
  int outputs = 0;
  int first_output = 0;
  int row_tiles = 0;
  int blocks = 0;
  int stages = 0;  // of each warp's ring
  bool has_row_scales = false;

  auto operator<=>(const Part&) const = default;
  /// Of any one block: a few dozen at most, since their partial sums are kept in shared memory.
  [[nodiscard]] int most_rows() const { return ceil_div(row_tiles, blocks); }
};

/// The argument that points to a part's tiles.
inline std::string name_of_part(size_t index) { return "w" + std::to_string(index); }

/// The blocks add up to a multiple of `sm_count`. Each segment counts as `copies` of itself, one above another.
/// Sets the arguments that `OwnPart` reads.
std::vector<Part> make_parts(std::span<const Segment> segments, int copies, int sm_count, Args& args);

/// How many stages of its ring a kernel for several rows fills before the previous kernel has ended. Narrow codes take
/// longer to decode than to fetch, so more would gain nothing, and only hold up that kernel's loads behind them.
inline int most_early_stages(const TileLayout& layout) { return layout.format().code.bits() < 8 ? 2 : 8; }

int total_blocks(const std::vector<Part>& parts);

/// A block's share.
struct OwnPart {
  const Part& part;
  Bytes tiles;  // of the whole segment
  F32 scale;
  U32 first_row;
  U32 row_count;
  Ptr<float> row_scales;
};

/// Records `body` once for each part, as the branch that its blocks take.
void in_own_part(KernelBuilder& k, const std::vector<Part>& parts, const std::function<void(const OwnPart&)>& body);

}  // namespace bitmill::gpu
