// Gemma 3's tower: SigLIP's encoder over the image stretched to a square, then a mean over patches and a projection.
#include <cmath>

#include "models/vision/blocks.h"

namespace bitmill {
namespace {

int64_t read_merge(TowerReader& reader) {
  if (reader.is_gguf()) return reader.count("projector.scale_factor", 64);
  const int64_t patches = reader.count("image_size") / reader.count("patch_size");
  const int64_t side = std::llround(std::sqrt(reader.count("tokens")));
  if (side * side != reader.count("tokens") || side > patches || patches % side != 0) {
    reader.refuse("tokens", "must be a square that divides the patches");
  }
  return patches / side;
}

void describe(TowerReader& reader) {
  Tower& tower = reader.tower();
  if (reader.flag("pan_and_scan")) reader.refuse("pan_and_scan", "is not supported");
  read_patches(reader, read_merge(reader));
  read_square_view(reader);
  tower.frame = [size = tower.largest_view](Extent) {
    return whole_view(size, "\n\n<start_of_image>", "<end_of_image>\n\n");
  };
  tower.placeholder = "<start_of_image>";
  tower.row_token = "<image_soft_token>";

  read_siglip_encoder(reader);
  std::vector<float> gains = reader.floats("mm.soft_emb_norm.weight", tower.hidden);
  for (float& gain : gains) gain += reader.is_gguf() ? 0 : 1;
  const RmsWeight norm{tower.weights.add(gains), static_cast<float>(reader.real("attention.layer_norm_epsilon"))};
  const std::vector<int64_t>& shape = reader.shape_of("mm.input_projection.weight");  // [inputs, outputs]
  tower.output_width = shape.empty() ? 1 : std::max<int64_t>(shape.back(), 1);
  const Matrix stored = reader.matrix("mm.input_projection.weight", tower.hidden, tower.output_width);
  const WeightId head =
      reader.weights("mm.input_projection", {.parts = {{stored, stored.format, /*transposed=*/true}}});
  reader.add([=, merge = tower.merge](Graph& g, const Tensor& x, const Tensor& y) {
    g.add(Matmul{.x = mean_of_squares(g, x, merge), .w = g[head], .y = y, .norm = g[norm]});
  });
}

}  // namespace

TowerFamily gemma3_tower() {
  // clang-format off
  return {
      .projector = "gemma3", .architectures = "gemma3", .model_types = "gemma3", .describe = describe,
      .settings = {
          {"tokens", "mm_tokens_per_image", 256}, {"projector.scale_factor", "", 4},
          {"resample", "processor.resample", 2}, {"pan_and_scan", "processor.do_pan_and_scan"}},
      .roots = "{model.,}vision_tower.{vision_model.,}",
      .tensors = with_clip_tensors({
          {"mm.soft_emb_norm", "/{model.,}multi_modal_projector.mm_soft_emb_norm"},
          {"mm.input_projection.weight", "/{model.,}multi_modal_projector.mm_input_projection_weight"}})};
  // clang-format on
}

}  // namespace bitmill
