#include "models/vision/blocks.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr int64_t kChannels = Pixels::kChannels;

/// As [row, column, channel, output]. PyTorch and GGUF have an output's channels first, and MLX has them last.
std::vector<float> read_patch_kernel(TowerReader& reader) {
  const int64_t area = reader.tower().patch * reader.tower().patch;
  const int64_t hidden = reader.hidden();
  std::vector<float> kernel;
  for (const std::string name : {"v.patch_embd.weight", "v.patch_embd.weight.1"}) {  // GGUF has a tensor for each frame
    if (!kernel.empty() && !reader.has(name)) break;
    const std::vector<int64_t>& shape = reader.shape_of(name);
    const bool channels_first = shape.size() > 2 && shape.back() != kChannels;
    const int64_t frames = shape.size() == 5 ? std::max<int64_t>(shape[channels_first ? 2 : 1], 1) : 1;
    const std::vector<float> stored = reader.floats(reader.matrix(name, hidden, frames * area * kChannels));
    kernel.resize(area * kChannels * hidden);
    for (int64_t i = 0; i < std::ssize(stored); ++i) {
      const int64_t pixel = channels_first ? i % area : i / kChannels % area;
      const int64_t channel = (channels_first ? i / (frames * area) : i) % kChannels;
      kernel[(pixel * kChannels + channel) * hidden + i / (frames * area * kChannels)] += stored[i];
    }
  }
  return kernel;
}

}  // namespace

void read_pixel_scale(TowerReader& reader) {
  const auto by_channel = [&](const char* name, double absent) {
    std::vector<double> values = reader.flag("normalize") ? reader.numbers(name) : std::vector{absent};
    if (values.size() != 1 && values.size() != kChannels) reader.refuse(name, "must have one number, or three");
    values.resize(kChannels, double{values[0]});
    return values;
  };
  const std::vector<double> mean = by_channel("image_mean", 0);
  const std::vector<double> deviation = by_channel("image_std", 1);
  for (int64_t c = 0; c < kChannels; ++c) {
    if (!(deviation[c] > 1e-6 && std::abs(mean[c]) < 1e6)) reader.refuse("image_std", "or the mean is out of range");
    reader.tower().gain[c] = static_cast<float>(reader.real("rescale") / deviation[c]);
    reader.tower().offset[c] = static_cast<float>(-mean[c] / deviation[c]);
  }
  reader.tower().filter = static_cast<Resampling>(reader.count("resample", 3));
}

void read_patches(TowerReader& reader, int64_t merge) {
  Tower& tower = reader.tower();
  tower.patch = reader.count("patch_size", 128);
  tower.merge = merge;
  read_pixel_scale(reader);
  tower.patch_kernel = read_patch_kernel(reader);
  const Matrix kernel{find_format("F32"),
                      tower.patch * tower.patch * kChannels,
                      tower.hidden,
                      {reinterpret_cast<const std::byte*>(tower.patch_kernel.data())}};
  const WeightId weight = reader.weights("v.patch_embd", {.parts = {{kernel, kernel.format, /*transposed=*/true}}});
  const VectorId bias = reader.has("v.patch_embd.bias") ? reader.vector("v.patch_embd.bias", tower.hidden) : VectorId();
  reader.add(Block{[=](Graph& g, const Tensor& x) {
    g.add(Matmul{.x = g.step().inputs, .w = g[weight], .y = x, .bias = g[bias], .accumulate = true});
  }});
}

std::vector<float> read_square_view(TowerReader& reader, int64_t first) {
  Tower& tower = reader.tower();
  const int64_t side = reader.count("image_size", 4096);
  const int64_t patches = side / tower.patch;
  if (patches == 0 || patches % tower.merge != 0) reader.refuse("image_size", "must hold whole squares of patches");
  tower.largest_view = {side, side};
  tower.frame = [side](Extent) { return whole_view({side, side}); };
  const Matrix table = reader.matrix("v.position_embd.weight", first + patches * patches, tower.hidden);
  tower.embed_position = [rows = reader.floats(table.row_range(first, patches * patches))](
                             Extent grid, int64_t column, int64_t row, std::span<float> out) {
    std::copy_n(&rows[(row * grid.width + column) * out.size()], out.size(), out.begin());
  };
  return first > 0 ? reader.floats(table.row_range(0, first)) : std::vector<float>();
}

Framing whole_view(Extent size, std::string before, std::string after) {
  return {{size}, {{std::move(before), {0, 0, size}, size}}, std::move(after)};
}

LayerNorm read_layer_norm(TowerReader& reader, const std::string& name, int64_t width) {
  const VectorId weight = reader.vector(name + ".weight", width);
  return {weight, reader.vector(name + ".bias", width),
          static_cast<float>(reader.real("attention.layer_norm_epsilon"))};
}

PaddedAttention read_view_attention(TowerReader& reader) {
  const int64_t heads = reader.count("attention.head_count");
  if (!PaddedAttention::supports(reader.hidden(), heads)) {
    reader.refuse("attention.head_count", "must give heads whose size is a multiple of 4, up to 512");
  }
  const PaddedAttention attention(reader.tower().weights, reader.hidden(), heads, /*causal=*/false);
  reader.tower().cache = attention.cache();
  return attention;
}

Branch read_plain_mlp(TowerReader& reader, const std::string& name) {
  std::string up = name + "_up";
  std::string down = name + "_down";
  // Older projector files have the two names the wrong way round.
  if (reader.is_gguf() && reader.outputs_of(down) != reader.hidden()) std::swap(up, down);
  const Linear first = reader.linear(up.c_str(), reader.outputs_of(up), reader.hidden());
  return plain_mlp(first, reader.activation(), reader.linear(down.c_str(), reader.hidden(), first.outputs));
}

void read_encoder_layer(TowerReader& reader, const PaddedAttention& attention) {
  const int64_t hidden = reader.hidden();
  const Linear qkv = reader.has("v.blk.#.attn_qkv.weight")
                         ? reader.linear("v.blk.#.attn_qkv", 3 * hidden, hidden)
                         : reader.linear(expand("v.blk.#.attn_{q,k,v}"), hidden, hidden);
  const Branch mix = attention.between(qkv, reader.linear("v.blk.#.attn_out", hidden, hidden));
  reader.add(read_layer_norm(reader, "v.blk.#.ln1", hidden).before(mix));
  const Branch mlp = read_plain_mlp(reader, "v.blk.#.ffn");
  reader.add(read_layer_norm(reader, "v.blk.#.ln2", hidden).before(mlp));
}

void read_siglip_encoder(TowerReader& reader) {
  const PaddedAttention attention = read_view_attention(reader);
  reader.for_each_layer([&](int64_t) { read_encoder_layer(reader, attention); });
  reader.add(read_layer_norm(reader, "v.post_ln", reader.hidden()).in_place());
}

void project(Graph& graph, const Linear& linear, const Tensor& x, const Tensor& y) {
  graph.add(Matmul{.x = x, .w = graph[linear.weight], .y = y, .bias = graph[linear.bias]});
}

Tensor mean_of_squares(Graph& graph, const Tensor& x, int64_t merge, float gain) {
  const int64_t count = merge * merge;
  const Tensor squares = in_rows_of(x, count * x.cols);
  const Tensor mean = graph.activation(squares.rows, x.cols);
  for (int64_t i = 0; i < count; ++i) {
    graph.add(Elementwise{.a = squares.col_range(i * x.cols, x.cols),
                          .c = i > 0 ? mean : Tensor(),
                          .y = mean,
                          .scale = gain / static_cast<float>(count)});
  }
  return mean;
}

}  // namespace bitmill
