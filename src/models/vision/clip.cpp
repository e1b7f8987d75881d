// The towers of CLIP and SigLIP, which give one vector for an image. Their texts' side is families/clip.cpp.
#include <algorithm>
#include <functional>

#include "models/vision/blocks.h"

namespace bitmill {
namespace {

/// The first row of each of `views`.
Tensor first_rows(const Tensor& x, int64_t views) {
  return {x.data, x.dtype, views, x.cols, x.rows / views * x.stride};
}

/// The image is stretched to a given size, or else its short side is given. The view is the square in the middle.
void read_centre_view(TowerReader& reader) {
  const Extent view = reader.tower().largest_view;
  const auto side = [&](const char* name) {
    const int64_t given = reader.numbers(name).empty() ? view.width : reader.count(name, 2 * view.width);
    if (given < view.width) reader.refuse(name, "is less than the tower's image_size");
    return given;
  };
  const bool stretches = !reader.numbers("height").empty();
  const Extent stretched{side("width"), side("height")};
  reader.tower().frame = [=, shortest = side("shortest")](Extent image) {
    const int64_t least = std::min(image.width, image.height);
    const Extent size = stretches ? stretched : Extent{shortest * image.width / least, shortest * image.height / least};
    const Region middle{(size.width - view.width) / 2, (size.height - view.height) / 2, view};
    return Framing{{size}, {{.region = middle, .size = view}}};
  };
}

void describe_clip(TowerReader& reader) {
  Tower& tower = reader.tower();
  read_patches(reader);
  tower.class_row = read_square_view(reader, 1);
  std::ranges::transform(tower.class_row, reader.floats("v.class_embd", tower.hidden), tower.class_row.begin(),
                         std::plus());
  read_centre_view(reader);

  reader.add(read_layer_norm(reader, "v.pre_ln", tower.hidden).in_place());
  read_siglip_encoder(reader);
  const Linear head = reader.linear("projection", reader.outputs_of("projection"), tower.hidden);
  reader.add([=](Graph& g, const Tensor& x, const Tensor& y) { project(g, head, first_rows(x, y.rows), y); });
  tower.output_width = head.outputs;
  tower.pools = true;
}

/// A learned probe attends to the patches, and an MLP follows. Every row asks the same, and the first is kept.
void read_probe(TowerReader& reader) {
  const int64_t hidden = reader.hidden();
  const PaddedAttention attention = read_view_attention(reader);
  const VectorId probe = reader.vector("probe", hidden);
  const WeightPart whole = reader.part("probe_qkv", 3 * hidden, hidden);
  const WeightId query = reader.weights("probe_qkv", {.parts = {whole.rows(0, hidden)}});
  const WeightId key_and_value = reader.weights("probe_qkv", {.parts = {whole.rows(hidden, 2 * hidden)}});
  const VectorId bias = reader.vector("probe_bias", 3 * hidden);
  const Linear output = reader.linear("probe_out", hidden, hidden);
  const Branch mlp = read_plain_mlp(reader, "probe_ffn");
  const Block last = read_layer_norm(reader, "probe_ln", hidden).before(mlp);
  reader.add([=](Graph& g, const Tensor& x, const Tensor& y) {
    const Tensor asked = g.activation(1, hidden);
    const Tensor qkv = g.activation(x.rows, 3 * hidden);
    g.add(Matmul{.x = g[probe], .w = g[query], .y = asked, .bias = g[bias].col_range(0, hidden)});
    g.add(Elementwise{.a = asked, .y = qkv.col_range(0, hidden)});
    g.add(Matmul{.x = x,
                 .w = g[key_and_value],
                 .y = qkv.col_range(hidden, 2 * hidden),
                 .bias = g[bias].col_range(hidden, 2 * hidden)});
    project(g, output, first_rows(attention.emit(g, qkv), y.rows), y);
    last.emit(g, y);
  });
}

void describe_siglip(TowerReader& reader) {
  read_patches(reader);
  read_square_view(reader);
  read_siglip_encoder(reader);
  read_probe(reader);
  reader.tower().output_width = reader.hidden();
  reader.tower().pools = true;
}

}  // namespace

// clang-format off
TowerFamily clip_tower() {
  return {
      .model_types = "clip", .describe = describe_clip,
      .settings = {
          {"patch_size", "vision_config.patch_size", 32}, {"activation", "vision_config.hidden_act", "quick_gelu"},
          {"attention.layer_norm_epsilon", "vision_config.layer_norm_eps", 1e-5},
          {"image_mean", "processor.image_mean", std::vector{0.48145466, 0.4578275, 0.40821073}},
          {"image_std", "processor.image_std", std::vector{0.26862954, 0.26130258, 0.27577711}},
          {"shortest", "processor.size{.shortest_edge,}"},
          {"width", "processor.size.width"}, {"height", "processor.size.height"}},
      .roots = "vision_model.",
      .tensors = with_clip_tensors({
          {"v.class_embd", "embeddings.class_embedding"}, {"v.pre_ln", "pre_layrnorm"},
          {"projection", "/visual_projection"}})};
}

TowerFamily siglip_tower() {
  return {
      .model_types = "siglip", .describe = describe_siglip, .roots = "vision_model.",
      .tensors = with_clip_tensors({
          {"probe", "head.probe"}, {"probe_qkv", "head.attention.in_proj_weight"},
          {"probe_bias", "head.attention.in_proj_bias"}, {"probe_out", "head.attention.out_proj"},
          {"probe_ln", "head.layernorm"}, {"probe_ffn_up", "head.mlp.fc1"}, {"probe_ffn_down", "head.mlp.fc2"}})};
}
// clang-format on

}  // namespace bitmill
