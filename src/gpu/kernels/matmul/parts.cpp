#include "gpu/kernels/matmul/parts.h"

#include <algorithm>

namespace bitmill::gpu {
namespace {

constexpr int kMostRowTiles = 32;

}  // namespace

int total_blocks(const std::vector<Part>& parts) {
  int total = 0;
  for (const Part& part : parts) total += part.blocks;
  return total;
}

std::vector<Part> make_parts(std::span<const Segment> segments, int copies, int sm_count, Args& args) {
  std::vector<Part> parts;
  for (const Segment& segment : segments) {
    const std::string name = name_of_part(parts.size());
    args.pointer(name, segment.matrix.streams[0]).real(name + "_scale", segment.matrix.scale);
    args.pointer(name + "_row_scales", segment.row_scales);
    const int rows = static_cast<int>(segment.row_tiles()) * copies;
    parts.push_back({*segment.tiles, static_cast<int>(segment.outputs()), static_cast<int>(segment.first_output), rows,
                     ceil_div(rows, kMostRowTiles)});
  }
  // Each spare block goes to the part whose busiest block has the most bytes to read, if more blocks can help it.
  const auto load = [&](const Part& part) {
    return part.most_rows() == 1 ? 0 : part.most_rows() * segments[&part - parts.data()].row_tile_bytes();
  };
  for (int given = total_blocks(parts); given % sm_count != 0; ++given) {
    ++(parts.size() == 1 ? parts.begin() : std::ranges::max_element(parts, {}, load))->blocks;
  }
  return parts;
}

void in_own_part(KernelBuilder& k, const std::vector<Part>& parts, const std::function<void(const OwnPart&)>& body) {
  const auto run_from = [&](const auto& self, size_t index, int first_block) -> void {
    const Part& part = parts[index];
    const int end = first_block + part.blocks;
    const auto run = [&] {
      const std::string name = name_of_part(index);
      const U32 block = k.block_index() - first_block;
      const int each = part.row_tiles / part.blocks;
      const int with_one_more = part.row_tiles % part.blocks;
      body({part, k.global<uint8_t>(name).with(ir::Cache::once), k.scalar<float>(name + "_scale"),
            block * each + min(block, with_one_more), select(block < with_one_more, U32(each + 1), U32(each)),
            k.constant<float>(name + "_row_scales")});
    };
    k.when(index + 1 == parts.size() ? Bool(true) : k.block_index() < end, run, [&] { self(self, index + 1, end); });
  };
  run_from(run_from, 0, 0);
}

}  // namespace bitmill::gpu
