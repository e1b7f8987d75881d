// SmolVLM and Idefics3: SigLIP's encoder over square tiles and then over the whole image, with squares of patches laid
// side by side and projected.
#include <algorithm>

#include "base/error.h"
#include "models/vision/blocks.h"

namespace bitmill {
namespace {

constexpr const char* kBoundary = "<fake_token_around_image>";

/// With the long side as given, and the short one cut to a whole number and then rounded up to a multiple of `step`.
Extent with_long_side(Extent image, int64_t longest, int64_t step) {
  const double aspect = static_cast<double>(image.width) / static_cast<double>(image.height);
  const auto rounded = [&](double side) { return std::max<int64_t>(round_up(static_cast<int64_t>(side), step), 1); };
  if (image.width >= image.height) return {longest, rounded(static_cast<double>(longest) / aspect)};
  return {rounded(static_cast<double>(longest) * aspect), longest};
}

Framing frame(Extent image, int64_t longest, int64_t side, bool splits) {
  const Extent tile{side, side};
  const Extent scaled = with_long_side(image, longest, 2);
  Extent tiled = splits ? with_long_side(scaled, round_up(std::max(scaled.width, scaled.height), side), side) : tile;
  tiled = {std::max(tiled.width, side), std::max(tiled.height, side)};
  Framing framing{.resizes = {scaled, tiled}, .after = kBoundary};
  const char* gap = "";
  for (int64_t row = 0; tiled != tile && row < tiled.height / side; ++row) {
    for (int64_t column = 0; column < tiled.width / side; ++column) {
      framing.views.push_back(
          {fmt::format("{}{}<row_{}_col_{}>", row > 0 && column == 0 ? "\n" : "", kBoundary, row + 1, column + 1),
           {column * side, row * side, tile},
           tile});
    }
    gap = "\n\n";
  }
  framing.views.push_back({fmt::format("{}{}<global-img>", gap, kBoundary), {0, 0, tiled}, tile});
  return framing;
}

void describe(TowerReader& reader) {
  Tower& tower = reader.tower();
  read_patches(reader, reader.count("projector.scale_factor", 16));
  read_square_view(reader);
  const int64_t side = tower.largest_view.width;
  const int64_t longest = reader.numbers("preproc_image_size").empty()
                              ? 4 * side
                              : reader.count("preproc_image_size", std::min<int64_t>(4096, 16 * side));
  tower.frame = [=, splits = reader.flag("splits")](Extent image) { return frame(image, longest, side, splits); };
  tower.placeholder = tower.row_token = "<image>";

  read_siglip_encoder(reader);
  const int64_t merged = tower.hidden * tower.merge * tower.merge;
  const Linear head = reader.linear("mm.model.fc", reader.outputs_of("mm.model.fc"), merged);
  reader.add([=](Graph& g, const Tensor& x, const Tensor& y) { project(g, head, in_rows_of(x, merged), y); });
  tower.output_width = head.outputs;
}

}  // namespace

TowerFamily smolvlm_tower() {
  // clang-format off
  return {
      .projector = "idefics3", .architectures = "llama", .model_types = "{idefics3,smolvlm}", .describe = describe,
      .settings = {
          {"embedding_length", "vision_config.hidden_size", 1152}, {"patch_size", "vision_config.patch_size", 32},
          {"attention.head_count", "vision_config.num_attention_heads", 16},
          {"projector.scale_factor", "scale_factor", 2}, {"resample", "processor.resample", 1},
          {"preproc_image_size", "processor.size.longest_edge"}, {"splits", "processor.do_image_splitting", true}},
      .roots = "{model.,}vision_model.",
      .tensors = with_clip_tensors({{"mm.model.fc", "/{model.,}connector.modality_projection.proj"}})};
  // clang-format on
}

}  // namespace bitmill
