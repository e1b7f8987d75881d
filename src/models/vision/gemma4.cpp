// Gemma 4's tower: layers like those of its text, over the image at its own aspect ratio, then a mean over patches and
// a projection. The small models clamp what goes into each matrix, and what comes out. The unified model has no
// layers: it projects large patches as they are.
#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>

#include "models/vision/blocks.h"

namespace bitmill {
namespace {

/// The largest size at about that aspect ratio with at most `tokens` squares of `step` pixels.
Extent fitted(Extent image, int64_t step, int64_t tokens) {
  const double factor = std::sqrt(static_cast<double>(tokens * step * step) / static_cast<double>(image.area()));
  const auto squares = [&](int64_t side) {
    return static_cast<int64_t>(factor * static_cast<double>(side) / static_cast<double>(step));
  };
  Extent grid{squares(image.width), squares(image.height)};
  if (grid.height == 0) grid = {std::clamp<int64_t>(image.width / image.height, 1, tokens), 1};
  if (grid.width == 0) grid = {1, std::clamp<int64_t>(image.height / image.width, 1, tokens)};
  return {grid.width * step, grid.height * step};
}

/// The table of positions has a row for each column of patches, and one for each row: in two halves, or `in_turn`.
void read_framing(TowerReader& reader, bool in_turn) {
  Tower& tower = reader.tower();
  const int64_t step = tower.patch * tower.merge;
  const int64_t tokens = reader.count("tokens", 4096);
  tower.frame = [=](Extent image) { return whole_view(fitted(image, step, tokens), "<|image>", "<image|>"); };
  tower.largest_view = {step, tokens * step};
  tower.placeholder = "<|image|>";
  tower.row_token = "<pad>";  // whose inputs for each layer they get

  const Matrix table = reader.matrix("v.position_embd.weight", {}, tower.hidden);
  const int64_t longest = tokens * tower.merge;  // the table is far longer
  if (longest > table.rows / 2) reader.refuse("tokens", "allows more patches in a row than there are positions");
  std::vector<float> pairs;
  for (int64_t i = 0; i < 2 * longest; ++i) {
    const int64_t stored = in_turn ? i : i / 2 + i % 2 * (table.rows / 2);
    std::ranges::copy(reader.floats(table.row_range(stored, 1)), std::back_inserter(pairs));
  }
  tower.embed_position = [pairs = std::move(pairs)](Extent /*grid*/, int64_t column, int64_t row,
                                                    std::span<float> out) {
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = pairs[2 * column * out.size() + i] + pairs[(2 * row + 1) * out.size() + i];
  };
}

class ClampedLinear {
 public:
  /// The matrix's rows may come in another order, as `pieces` has them.
  ClampedLinear(TowerReader& reader, const std::string& name, std::vector<WeightPart> pieces)
      : weight_(reader.weights(name, {.parts = std::move(pieces), .joined = true})),
        input_(read_clamp(reader, name + ".input")),
        output_(read_clamp(reader, name + ".output")) {}
  ClampedLinear(TowerReader& reader, const std::string& name, int64_t outputs, int64_t inputs)
      : ClampedLinear(reader, name, {reader.part(name, outputs, inputs)}) {}

  void emit(Graph& g, const Tensor& x, const Tensor& y) const {
    g.scoped([&] {
      const Tensor input = input_ ? g.activation(x.rows, x.cols) : x;
      if (input_) g.add(clamp(*input_, x, input));
      g.add(Matmul{.x = input, .w = g[weight_], .y = y});
      if (output_) g.add(clamp(*output_, y, y));
    });
  }

 private:
  using Bounds = std::pair<float, float>;

  static std::optional<Bounds> read_clamp(TowerReader& reader, const std::string& name) {
    if (!reader.has(name + "_min")) return std::nullopt;
    return Bounds(reader.floats(name + "_min", 1)[0], reader.floats(name + "_max", 1)[0]);
  }
  static Elementwise clamp(Bounds bounds, const Tensor& from, const Tensor& to) {
    return {.a = from, .y = to, .lowest = bounds.first, .highest = bounds.second};
  }

  WeightId weight_;
  std::optional<Bounds> input_;
  std::optional<Bounds> output_;
};

/// Q or K, with its norm. Each half of a stored head turns within itself. With the second and third quarters swapped,
/// the pairs are half a head apart, as attention has them.
std::pair<ClampedLinear, VectorId> read_turned(TowerReader& reader, const std::string& name, int64_t dim) {
  const WeightPart whole = reader.part(name, reader.hidden(), reader.hidden());
  std::vector<WeightPart> pieces;
  for (int64_t head = 0; head < reader.hidden(); head += dim) {
    for (const int64_t quarter : {0, 2, 1, 3}) pieces.push_back(whole.rows(head + quarter * dim / 4, dim / 4));
  }
  std::vector<float> gains = reader.floats(name + "_norm.weight", dim);
  std::swap_ranges(&gains[dim / 4], &gains[dim / 2], &gains[dim / 2]);
  return {{reader, name, std::move(pieces)}, reader.tower().weights.add(gains)};
}

Branch read_attention(TowerReader& reader, const PaddedAttention& attention, float eps) {
  const int64_t hidden = reader.hidden();
  const int64_t dim = attention.head_dim();
  const std::array inputs{read_turned(reader, "v.blk.#.attn_q", dim), read_turned(reader, "v.blk.#.attn_k", dim),
                          std::pair(ClampedLinear(reader, "v.blk.#.attn_v", hidden, hidden), VectorId())};
  const ClampedLinear output(reader, "v.blk.#.attn_out", hidden, hidden);
  return {[=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor qkv = g.activation(x.rows, 3 * hidden);
    const Tensor one = g.activation(x.rows, hidden);
    for (int64_t first = 0; const auto& [linear, gains] : inputs) {
      linear.emit(g, x, one);
      g.add(Norm{.x = in_rows_of(one, dim), .y = in_rows_of(one, dim), .weight = g[gains], .eps = eps});
      g.add(Elementwise{.a = one, .y = qkv.col_range(first, hidden)});
      first += hidden;
    }
    output.emit(g, attention.emit(g, qkv, /*scale=*/1), out.y);
  }};
}

Branch read_mlp(TowerReader& reader) {
  const int64_t width = reader.outputs_of("v.blk.#.ffn_up");
  const ClampedLinear gate(reader, "v.blk.#.ffn_gate", width, reader.hidden());
  const ClampedLinear up(reader, "v.blk.#.ffn_up", width, reader.hidden());
  const ClampedLinear down(reader, "v.blk.#.ffn_down", reader.hidden(), width);
  return {[=, activation = reader.activation()](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor gated = g.activation(x.rows, width);
    const Tensor inner = g.activation(x.rows, width);
    gate.emit(g, x, gated);
    up.emit(g, x, inner);
    g.add(Elementwise{.a = gated, .b = inner, .y = inner, .activation = activation});
    down.emit(g, inner, out.y);
  }};
}

/// x += after(branch(before(x))), where both are RMSNorms.
void add_between_norms(TowerReader& reader, const char* before, const Branch& branch, const char* after, float eps) {
  const VectorId first = reader.vector(before, reader.hidden());
  const VectorId second = reader.vector(after, reader.hidden());
  reader.add(Block{[=](Graph& g, const Tensor& x) {
    const Tensor input = g.activation(x.rows, x.cols);
    const Tensor result = g.activation(x.rows, x.cols);
    g.add(Norm{.x = x, .y = input, .weight = g[first], .eps = eps});
    branch.emit(g, input, {result});
    g.add(Norm{.x = result, .y = result, .weight = g[second], .eps = eps});
    g.add(Elementwise{.a = x, .c = result, .y = x});
  }});
}

void describe(TowerReader& reader) {
  Tower& tower = reader.tower();
  read_patches(reader, reader.count("projector.scale_factor", 16));
  for (float& gain : tower.gain) gain *= 2;
  for (float& offset : tower.offset) offset = 2 * offset - 1;
  read_framing(reader, /*in_turn=*/false);
  const auto eps = static_cast<float>(reader.real("attention.layer_norm_epsilon"));
  PaddedAttention attention = read_view_attention(reader);
  attention.turn_by_two_axes(tower.weights, reader.real("rope_theta"), /*second_first=*/true);
  reader.for_each_layer([&](int64_t) {
    add_between_norms(reader, "v.blk.#.ln1.weight", read_attention(reader, attention, eps),
                      "v.blk.#.attn_post_norm.weight", eps);
    add_between_norms(reader, "v.blk.#.ln2.weight", read_mlp(reader), "v.blk.#.ffn_post_norm.weight", eps);
  });

  const bool standardizes = reader.has("v.std_bias");
  const VectorId bias = standardizes ? reader.vector("v.std_bias", tower.hidden) : VectorId();
  const VectorId scale = standardizes ? reader.vector("v.std_scale", tower.hidden) : VectorId();
  const Linear head = reader.linear("mm.input_projection", reader.outputs_of("mm.input_projection"), tower.hidden);
  reader.add([=, merge = tower.merge](Graph& g, const Tensor& x, const Tensor& y) {
    const Tensor pooled = mean_of_squares(g, x, merge, std::sqrt(static_cast<float>(x.cols)));
    if (standardizes) {
      g.add(Elementwise{.a = g[bias], .c = pooled, .y = pooled, .scale = -1});
      g.add(Elementwise{.a = pooled, .b = g[scale], .y = pooled});
    }
    g.add(Norm{.x = pooled, .y = pooled, .eps = eps});
    project(g, head, pooled, y);
  });
  tower.output_width = head.outputs;
}

void describe_unified(TowerReader& reader) {
  Tower& tower = reader.tower();
  tower.patch = reader.count("patch_size", 64) * reader.count("projector.scale_factor", 4);
  tower.channels_first = reader.is_gguf();
  read_pixel_scale(reader);
  read_framing(reader, /*in_turn=*/!reader.is_gguf());
  const auto layer_norm = [&](const std::string& name, int64_t width) {
    const VectorId weight = reader.vector(name + ".weight", width);
    return LayerNorm(weight, reader.vector(name + ".bias", width), 1e-5F);
  };
  const int64_t pixels = tower.patch * tower.patch * Pixels::kChannels;
  const LayerNorm before = layer_norm("v.patch_norm.1", pixels);
  const Linear dense = reader.linear("v.patch_embd", tower.hidden, pixels);
  const LayerNorm after = layer_norm("v.patch_norm.2", tower.hidden);
  const LayerNorm last = layer_norm("v.patch_norm.3", tower.hidden);
  const Linear head = reader.linear("mm.input_projection", reader.outputs_of("mm.input_projection"), tower.hidden);
  const auto eps = static_cast<float>(reader.real("attention.layer_norm_epsilon"));
  reader.add([=](Graph& g, const Tensor& x, const Tensor& y) {
    const Tensor embedded = g.activation(x.rows, x.cols);
    before.emit(g, g.step().inputs, g.step().inputs);
    project(g, dense, g.step().inputs, embedded);
    after.emit(g, embedded, embedded);
    g.add(Elementwise{.a = x, .c = embedded, .y = x});
    last.emit(g, x, x);
    g.add(Norm{.x = x, .y = x, .eps = eps});
    project(g, head, x, y);
  });
  tower.output_width = head.outputs;
}

}  // namespace

TowerFamily gemma4_tower() {
  // clang-format off
  return {
      .projector = "gemma4v", .architectures = "gemma4", .model_types = "gemma4", .describe = describe,
      .settings = {
          {"block_count", "vision_config.num_hidden_layers", 16}, {"tokens", "processor.max_soft_tokens", 280},
          {"attention.layer_norm_epsilon", "vision_config.rms_norm_eps", 1e-6},
          {"projector.scale_factor", "vision_config.pooling_kernel_size", 3},
          {"rope_theta", "vision_config.rope_parameters.rope_theta", 100.0},
          {"normalize", "processor.do_normalize", false}},
      .roots = "{model.,}vision_tower.",
      .tensors = {
          {"v.patch_embd", "patch_embedder.input_proj"},
          {"v.position_embd.weight", "patch_embedder.position_embedding_table"},
          {"v.blk.#.ln1", "encoder.layers.#.input_layernorm"},
          {"v.blk.#.attn_post_norm", "encoder.layers.#.post_attention_layernorm"},
          {"v.blk.#.ln2", "encoder.layers.#.pre_feedforward_layernorm"},
          {"v.blk.#.ffn_post_norm", "encoder.layers.#.post_feedforward_layernorm"},
          {"v.blk.#.attn_q", "encoder.layers.#.self_attn.q_proj{.linear,}"},
          {"v.blk.#.attn_k", "encoder.layers.#.self_attn.k_proj{.linear,}"},
          {"v.blk.#.attn_v", "encoder.layers.#.self_attn.v_proj{.linear,}"},
          {"v.blk.#.attn_out", "encoder.layers.#.self_attn.o_proj{.linear,}"},
          {"v.blk.#.attn_q_norm", "encoder.layers.#.self_attn.q_norm"},
          {"v.blk.#.attn_k_norm", "encoder.layers.#.self_attn.k_norm"},
          {"v.blk.#.ffn_gate", "encoder.layers.#.mlp.gate_proj{.linear,}"},
          {"v.blk.#.ffn_up", "encoder.layers.#.mlp.up_proj{.linear,}"},
          {"v.blk.#.ffn_down", "encoder.layers.#.mlp.down_proj{.linear,}"},
          {"v.std_bias", "std_bias"}, {"v.std_scale", "std_scale"},
          {"mm.input_projection", "/{model.,}embed_vision.embedding_projection"}}};
  // clang-format on
}

TowerFamily gemma4_unified_tower() {
  // clang-format off
  TowerFamily family{
      .projector = "gemma4uv", .architectures = "gemma4", .model_types = "gemma4_unified", .describe = describe_unified,
      .settings = gemma4_tower().settings, .roots = "{model.,}{vision_embedder,embed_vision}.",
      .tensors = {
          {"v.patch_embd", "patch_dense"}, {"v.position_embd.weight", "pos_embedding"},
          {"v.patch_norm.1", "patch_ln1"}, {"v.patch_norm.2", "patch_ln2"}, {"v.patch_norm.3", "pos_norm"},
          {"mm.input_projection", "{multimodal_embedder.,}embedding_projection"}}};
  // clang-format on
  family.settings.push_back({"embedding_length", "vision_config.mm_embed_dim", 3840});
  return family;
}

}  // namespace bitmill
