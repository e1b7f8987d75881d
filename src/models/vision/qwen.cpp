// The tower of Qwen3-VL and Qwen3.5: the image at about its own size, with positions both learned and rotary, and an
// MLP over each square of patches. In Qwen3-VL, further such MLPs read the stream after some layers (DeepStack).
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/vision/blocks.h"

namespace bitmill {
namespace {

// Checkpoints allow 16,384, but attention over four times as many patches would take 16 times as long.
constexpr int64_t kMostTokens = 4096;

/// Sides that are multiples of `step`, and an area between `least` and `most`.
Extent fitted(Extent image, int64_t step, int64_t least, int64_t most) {
  const auto sides = [&](const auto& rounded) {
    const auto side = [&](int64_t given) { return static_cast<int64_t>(rounded(static_cast<double>(given))) * step; };
    return Extent{side(image.width), side(image.height)};
  };
  const auto unit = static_cast<double>(step);
  const auto area = static_cast<double>(image.area());
  const Extent nearest = sides([&](double side) { return std::nearbyint(side / unit); });  // halves go to even
  if (nearest.area() > most) {
    const double factor = std::sqrt(area / static_cast<double>(most));
    return sides([&](double side) { return std::max(std::floor(side / factor / unit), 1.0); });
  }
  if (nearest.area() >= least) return nearest;
  const double factor = std::sqrt(static_cast<double>(least) / area);
  return sides([&](double side) { return std::ceil(side * factor / unit); });
}

void read_framing(TowerReader& reader) {
  Tower& tower = reader.tower();
  const int64_t step = tower.patch * tower.merge;
  const int64_t most = std::min(reader.count("image_max_pixels", int64_t{1} << 40), kMostTokens * step * step);
  const int64_t least = std::min(reader.count("image_min_pixels", int64_t{1} << 40), most);
  tower.frame = [=](Extent image) {
    return whole_view(fitted(image, step, least, most), "<|vision_start|>", "<|vision_end|>");
  };
  tower.largest_view = {step, ceil_div(most, step * step) * step};
  tower.placeholder = "<|vision_start|><|image_pad|><|vision_end|>";
  tower.row_token = "<|image_pad|>";
  tower.grid_positions = true;
}

/// The square table is stretched over the image's patches, corner to corner.
void read_positions(TowerReader& reader) {
  const Matrix stored = reader.matrix("v.position_embd.weight", {}, reader.hidden());
  const auto side = static_cast<int64_t>(std::sqrt(static_cast<double>(stored.rows)));
  reader.tower().embed_position = [side, table = reader.floats(stored)](Extent grid, int64_t column, int64_t row,
                                                                        std::span<float> out) {
    const auto place = [&](int64_t index, int64_t count) {
      return static_cast<float>(index * (side - 1)) / static_cast<float>(std::max<int64_t>(count - 1, 1));
    };
    const float x = place(column, grid.width);
    const float y = place(row, grid.height);
    const auto entry = [&](int64_t right, int64_t down) {
      return &table[(std::min(static_cast<int64_t>(y) + down, side - 1) * side +
                     std::min(static_cast<int64_t>(x) + right, side - 1)) *
                    out.size()];
    };
    const float across = x - std::floor(x);
    const float below = y - std::floor(y);
    const float *top_left = entry(0, 0), *top_right = entry(1, 0), *low_left = entry(0, 1), *low_right = entry(1, 1);
    for (size_t i = 0; i < out.size(); ++i) {
      const float top = top_left[i] + across * (top_right[i] - top_left[i]);
      out[i] = top + below * (low_left[i] + across * (low_right[i] - low_left[i]) - top);
    }
  };
}

/// Writes part `index` of each row of the output. Its LayerNorm is over `normalized` values: a patch, or a square.
void read_merger(TowerReader& reader, const std::vector<std::string>& names, int64_t normalized, int64_t index) {
  Tower& tower = reader.tower();
  const int64_t merged = tower.hidden * tower.merge * tower.merge;
  const LayerNorm norm = read_layer_norm(reader, names[0], normalized);
  const Linear up = reader.linear(names[1].c_str(), merged, merged);
  const Linear down = reader.linear(names[2].c_str(), reader.outputs_of("mm.2"), merged);
  reader.add([=, mlp = plain_mlp(up, Activation::gelu_erf, down)](Graph& g, const Tensor& x, const Tensor& y) {
    const Tensor input = g.activation(y.rows, merged);
    norm.emit(g, in_rows_of(x, normalized), in_rows_of(input, normalized));
    mlp.emit(g, input, {y.col_range(index * down.outputs, down.outputs)});
  });
  tower.output_width += down.outputs;
}

void describe(TowerReader& reader) {
  const Tower& tower = reader.tower();
  read_patches(reader, reader.count("spatial_merge_size", 16));
  read_framing(reader);
  read_positions(reader);
  PaddedAttention attention = read_view_attention(reader);
  attention.turn_by_two_axes(reader.tower().weights, reader.real("rope_theta"), /*second_first=*/false);
  // GGUF has a flag for each layer and names a merger by its layer; a folder lists the layers and counts the mergers.
  const std::vector<double> stacked = reader.numbers("is_deepstack_layers");
  int64_t mergers = 0;
  reader.for_each_layer([&](int64_t layer) {
    read_encoder_layer(reader, attention);
    const int64_t listed = std::ranges::find(stacked, static_cast<double>(layer)) - stacked.begin();
    const std::string name = fmt::format("v.deepstack.{}.", reader.is_gguf() ? layer : listed);
    if (!reader.has(name + "norm.weight")) return;
    const Names parts = reader.is_gguf() ? "{norm,fc1,fc2}" : "{norm,linear_fc1,linear_fc2}";
    read_merger(reader, expand(name + std::string(parts)), tower.hidden * tower.merge * tower.merge, ++mergers);
  });
  read_merger(reader, {"v.post_ln", "mm.0", "mm.2"}, tower.hidden, 0);
}

}  // namespace

TowerFamily qwen_tower() {
  // clang-format off
  return {
      .projector = "qwen3vl_merger", .architectures = "qwen3{vl,5}{,moe}", .model_types = "qwen3_{vl,5}{,_moe}",
      .describe = describe,
      .settings = {
          {"embedding_length", "vision_config.hidden_size", 1152}, {"block_count", "vision_config.depth", 27},
          {"attention.head_count", "vision_config.num_heads", 16},
          {"spatial_merge_size", "vision_config.spatial_merge_size", 2},
          {"rope_theta", "vision_config.rope_parameters.rope_theta", 1e4},
          {"is_deepstack_layers", "vision_config.deepstack_visual_indexes", std::vector{8.0, 16.0, 24.0}},
          {"image_min_pixels", "processor.{min_pixels,size.shortest_edge}", 256 * 256},
          {"image_max_pixels", "processor.{max_pixels,size.longest_edge}", 4096 * 4096}},
      .roots = "{model.visual,visual,vision_tower}.",
      .tensors = {
          {"v.patch_embd", "patch_embed.proj"}, {"v.position_embd", "pos_embed"},
          {"v.blk.#.ln1", "blocks.#.norm1"}, {"v.blk.#.ln2", "blocks.#.norm2"},
          {"v.blk.#.attn_qkv", "blocks.#.attn.qkv"}, {"v.blk.#.attn_out", "blocks.#.attn.proj"},
          {"v.blk.#.ffn_up", "blocks.#.mlp.linear_fc1"}, {"v.blk.#.ffn_down", "blocks.#.mlp.linear_fc2"},
          {"v.post_ln", "merger.norm"}, {"mm.0", "merger.linear_fc1"}, {"mm.2", "merger.linear_fc2"},
          {"v.deepstack", "deepstack_merger_list"}}};
  // clang-format on
}

}  // namespace bitmill
