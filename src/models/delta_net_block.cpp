// Gated DeltaNet in three ops: all four projections, the recurrence with its convolution and norm, and the output.
#include <cmath>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

int64_t checked_dim(const Settings& settings, const Name& key, int64_t dim) {
  if (dim % 16 != 0 || dim > kMaxDeltaDim) {
    settings.refuse(key,
                    fmt::format("gives heads of {}; only multiples of 16 up to {} are supported", dim, kMaxDeltaDim),
                    ErrorKind::unsupported);
  }
  return dim;
}

DeltaShape read_shape(const Settings& settings) {
  const Name key_heads{"ssm.group_count", "linear_num_key_heads"};
  const Name key_dim{"ssm.state_size", "linear_key_head_dim"};
  const Name value_dim{"ssm.inner_size", "linear_value_head_dim"};  // GGUF has that of all heads together
  const Name taps{"ssm.conv_kernel", "linear_conv_kernel_dim"};
  DeltaShape shape{.key_heads = settings.count(key_heads, 16),
                   .heads = settings.count({"ssm.time_step_rank", "linear_num_value_heads"}, 32),
                   .key_dim = checked_dim(settings, key_dim, settings.count(key_dim, 128)),
                   .taps = settings.count(taps, 4)};
  const int64_t together = settings.is_gguf() ? shape.heads : 1;
  const int64_t width = settings.count(value_dim, 128);
  if (width % together != 0) settings.refuse(value_dim, fmt::format("is {}, for {} heads", width, together));
  shape.value_dim = checked_dim(settings, value_dim, width / together);
  if (shape.heads % shape.key_heads != 0) {
    settings.refuse(key_heads,
                    fmt::format("is {}, which does not divide the {} value heads", shape.key_heads, shape.heads));
  }
  if (shape.taps < 2 || shape.taps > 8) {
    settings.refuse(taps, fmt::format("is {}; only 2 to 8 are supported", shape.taps), ErrorKind::unsupported);
  }
  return shape;
}

/// Queries, keys and values, then the gate, the strength and the decay. Files hold each of the two pairs as two
/// matrices, as one above the other, or, for Qwen3-Next, mixed into one group of rows for each key head.
std::vector<Builder::Projection> input_parts(const Builder& model, const DeltaShape& s) {
  const int64_t group = s.heads / s.key_heads;
  const int64_t gate_width = s.heads * s.value_dim;
  std::vector<Builder::Projection> parts;
  const auto add_pair = [&](const Builder::Projection& a, const Builder::Projection& b, const Name& stacked,
                            const Name& mixed, const std::vector<int64_t>& sizes) {
    if (model.has(mixed + ".weight")) {
      parts.push_back({mixed, a.outputs + b.outputs, {s.key_heads, sizes}});
    } else if (model.has(stacked + ".weight")) {
      parts.push_back({stacked, a.outputs + b.outputs});
    } else {
      parts.insert(parts.end(), {a, b});
    }
  };
  add_pair({{"attn_qkv", "linear_attn.in_proj_qkv"}, s.channels()},
           {{"attn_gate", "linear_attn.in_proj_z"}, gate_width}, {"attn_qkv_gate", ""},
           {"ssm_in", "linear_attn.in_proj_qkvz"}, {s.key_dim, s.key_dim, group * s.value_dim, group * s.value_dim});
  add_pair({{"ssm_beta", "linear_attn.in_proj_b"}, s.heads}, {{"ssm_alpha", "linear_attn.in_proj_a"}, s.heads},
           {"ssm_beta_alpha", ""}, {"ssm_ba", "linear_attn.in_proj_ba"}, {group, group});
  return parts;
}

/// The three kinds of file differ only in an axis of size 1.
VectorId read_filter(Builder& model, const DeltaShape& s) {
  const Name name{"ssm_conv1d.weight", "linear_attn.conv1d.weight"};
  std::vector<int64_t> shape{s.channels(), s.taps};
  if (!model.settings().is_gguf()) {
    shape.insert(has_mlx_convolutions(model.checkpoint()) ? shape.end() : shape.end() - 1, 1);
  }
  return model.network().weights.add(model.tensor(name, shape).to_floats());
}

VectorId read_decay_rate(Builder& model, int64_t heads) {
  std::vector<float> rates = model.tensor({"ssm_a", "linear_attn.A_log"}, {heads}).to_floats();
  for (float& rate : rates) rate = model.settings().is_gguf() ? rate : -std::exp(rate);
  return model.network().weights.add(rates);
}

}  // namespace

bool has_mlx_convolutions(const Checkpoint& checkpoint) {
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (tensor.name.ends_with("linear_attn.conv1d.weight")) return tensor.matrix.cols == 1;
  }
  return false;
}

Branch delta_net(Builder& model, bool keys_tiled) {
  if (read_activation(model.settings(), "hidden_act", Activation::silu) != Activation::silu) {
    model.settings().refuse({"", "hidden_act"}, "must be silu for Gated DeltaNet", ErrorKind::unsupported);
  }
  const DeltaShape shape = read_shape(model.settings());
  const int64_t width = shape.heads * shape.value_dim;
  const RmsWeight norm = model.norm({"attn_norm", "input_layernorm"}, model.hidden());
  const Linear input = model.linear(input_parts(model, shape), model.hidden(), {.arrangement = Arrangement::joined});
  const VectorId filter = read_filter(model, shape);
  const VectorId decay_rate = read_decay_rate(model, shape.heads);
  const VectorId decay_bias = model.vector({"ssm_dt.bias", "linear_attn.dt_bias"}, shape.heads);
  // Read as a plain vector: this is the one norm that no kind of file offsets.
  const RmsWeight head_norm{model.vector({"ssm_norm.weight", "linear_attn.norm.weight"}, shape.value_dim), norm.eps};
  const Linear output = model.linear({{{"ssm_out", "linear_attn.out_proj"}, model.hidden()}}, width);
  const size_t state = model.network().states.size();
  model.network().states.push_back(shape.state_floats());

  const auto emit = [=](Graph& g, const Tensor& x, const Output& out) {
    const Tensor projected = g.activation(x.rows, input.outputs);
    const Tensor mixed = g.activation(x.rows, width);
    g.add(Matmul{.x = x, .w = g[input.weight], .y = projected, .norm = g[norm], .bias = g[input.bias]});
    g.add(DeltaNet{.qkv = projected.col_range(0, shape.channels()),
                   .gate = projected.col_range(shape.channels(), width),
                   .strength = projected.col_range(shape.channels() + width, shape.heads),
                   .decay = projected.col_range(shape.channels() + width + shape.heads, shape.heads),
                   .y = mixed,
                   .shape = shape,
                   .filter = in_rows_of(g[filter], shape.taps),
                   .decay_rate = g[decay_rate],
                   .decay_bias = g[decay_bias],
                   .norm = g[head_norm],
                   .keys_tiled = keys_tiled,
                   .states = g.step().states[state],
                   .batch = g.step().batch});
    g.add(Matmul{.x = mixed, .w = g[output.weight], .y = out.y, .bias = g[output.bias], .accumulate = out.accumulate});
  };
  return {emit, Reach::writes_cache};
}

}  // namespace bitmill
