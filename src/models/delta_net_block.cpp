// Gated DeltaNet in three ops: all four projections, the recurrence with its convolution and norm, and the output.
#include "base/error.h"
#include "models/projection.h"

namespace bitmill {
namespace {

int64_t checked_dim(const Settings& settings, std::string_view key, int64_t dim) {
  if (dim % 16 != 0 || dim > kMaxDeltaDim) {
    settings.refuse(key,
                    fmt::format("gives heads of {}; only multiples of 16 up to {} are supported", dim, kMaxDeltaDim),
                    ErrorKind::unsupported);
  }
  return dim;
}

DeltaShape read_shape(Builder& model) {
  const Settings& settings = model.settings();
  DeltaShape shape{.key_heads = model.count("ssm.group_count"),
                   .heads = model.count("ssm.time_step_rank"),
                   .key_dim = checked_dim(settings, "ssm.state_size", model.count("ssm.state_size")),
                   .taps = model.count("ssm.conv_kernel")};
  const int64_t width = model.count("ssm.inner_size", shape.heads * settings.count("linear_value_head_dim"));
  const char* key = settings.is_gguf() ? "ssm.inner_size" : "linear_value_head_dim";
  if (width % shape.heads != 0) settings.refuse(key, fmt::format("is {}, for {} heads", width, shape.heads));
  shape.value_dim = checked_dim(settings, key, width / shape.heads);
  if (shape.heads % shape.key_heads != 0) {
    settings.refuse("ssm.group_count",
                    fmt::format("is {}, which does not divide the {} value heads", shape.key_heads, shape.heads));
  }
  settings.support("ssm.conv_kernel", shape.taps >= 2 && shape.taps <= 8, "2 to 8");
  if (shape.key_dim != shape.value_dim)
    model.cannot_write(kGguf, "its linear_key_head_dim and linear_value_head_dim differ");
  return shape;
}

/// Queries, keys and values, then the gate, the strength and the decay. Files hold each of the two pairs as two
/// matrices, as one above the other, or, for Qwen3-Next, mixed into one group of rows for each key head.
std::vector<Projection> input_parts(Builder& model, const DeltaShape& s) {
  const int64_t group = s.heads / s.key_heads;
  std::vector<Projection> parts;
  const auto add_pair = [&](const Projection& a, const Projection& b, const std::string& stacked,
                            const std::string& mixed, const std::vector<int64_t>& sizes) {
    if (model.has(mixed + ".weight")) return parts.push_back({mixed, a.outputs + b.outputs, s.key_heads, sizes});
    model.split(stacked, {a, b}, model.hidden());
    parts.insert(parts.end(), {a, b});
  };
  add_pair({"attn_qkv", s.channels()}, {"attn_gate", s.heads * s.value_dim}, "attn_qkv_gate", "ssm_in",
           {s.key_dim, s.key_dim, group * s.value_dim, group * s.value_dim});
  add_pair({"ssm_beta", s.heads}, {"ssm_alpha", s.heads}, "ssm_beta_alpha", "ssm_ba", {group, group});
  return parts;
}

}  // namespace

Branch delta_net(Builder& model, const DeltaConfig& config) {
  const DeltaShape shape = read_shape(model);
  const int64_t width = shape.heads * shape.value_dim;
  const RmsWeight norm = config.input_norm ? model.norm("attn_norm", model.hidden()) : RmsWeight();
  const Linear input = model.linear(input_parts(model, shape), model.hidden(), /*joined=*/true);
  const VectorId filter =
      model.network().weights.add(model.floats("ssm_conv1d.weight", {shape.channels(), shape.taps}));
  const VectorId decay_rate = model.vector("ssm_a", shape.heads);
  const VectorId decay_bias = model.vector("ssm_dt.bias", shape.heads);
  const RmsWeight head_norm = model.norm("ssm_norm", shape.value_dim);
  const Linear output = model.linear({{"ssm_out", model.hidden()}}, width);
  const bool keys_tiled = model.is_rewritten(Change::dealt_rows, "ssm_a");
  const size_t state = model.network().states.size();
  model.network().states.push_back(shape.state_floats());

  const auto emit = [=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor projected = projected_by(g, x, input, norm);
    const Tensor mixed = g.activation(x.rows, width);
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
                   .batch = g.step().batch,
                   .gate_activation = config.gate});
    project_into(g, mixed, output, out);
  };
  return {emit, Reach::writes_cache};
}

}  // namespace bitmill
