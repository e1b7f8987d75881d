#include "io/mxfp4_blocks.h"

#include <fmt/format.h>

#include <map>
#include <set>
#include <string>
#include <string_view>

namespace bitmill {

void join_mxfp4_blocks(std::vector<StoredTensor>& tensors, std::vector<StoredTensor>& parts) {
  constexpr std::string_view kBlocks = "_blocks";
  const Format& format = *find_format("mlx-mxfp4");
  std::map<std::string, const StoredTensor*> all_scales;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name.ends_with("_scales")) all_scales[tensor.name] = &tensor;
  }
  std::set<std::string> joined;
  for (StoredTensor& blocks : tensors) {
    if (blocks.type != "U8" || !blocks.name.ends_with(kBlocks)) continue;
    std::string stem = blocks.name.substr(0, blocks.name.size() - kBlocks.size());
    const auto found = all_scales.find(stem + "_scales");
    if (stem.ends_with(kBlocks)) stem.resize(stem.size() - kBlocks.size());  // some versions save the suffix twice
    blocks.name = stem + ".weight";
    if (found == all_scales.end()) {
      blocks.refusal = fmt::format("is in blocks of MXFP4, but {}_scales is missing", stem);
      continue;
    }
    const StoredTensor& scales = *found->second;
    std::vector<int64_t> expected = scales.shape;
    expected.push_back(format.block_bytes[0]);
    if (scales.type != "U8" || scales.shape.size() < 2 || blocks.shape != expected) {
      blocks.refusal = fmt::format("is in blocks of MXFP4, whose shape {} does not match their scales, {} {}",
                                   blocks.shape_text(), scales.type, scales.shape_text());
      continue;
    }
    blocks.shape = scales.shape;
    blocks.shape.back() *= format.block;
    blocks.type = format.name;
    blocks.refusal.clear();
    blocks.matrix = {
        &format, scales.matrix.rows, blocks.shape.back(), {blocks.matrix.streams[0], scales.matrix.streams[0]}};
    blocks.bytes = blocks.matrix.bytes();
    joined.insert(scales.name);
    parts.push_back(scales);
  }
  std::erase_if(tensors, [&](const StoredTensor& tensor) { return joined.contains(tensor.name); });
}

}  // namespace bitmill
