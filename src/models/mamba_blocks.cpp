// The blocks around a short convolution: Mamba 2 in four ops, and LFM2's gated convolution in three.
#include "base/error.h"
#include "models/conv_filter.h"
#include "models/projection.h"

namespace bitmill {
namespace {

MambaShape read_mamba_shape(Builder& model) {
  const Settings& settings = model.settings();
  MambaShape s{.heads = model.count("ssm.time_step_rank"),
               .groups = model.count("ssm.group_count"),
               .state_dim = model.count("ssm.state_size")};
  const char* key = settings.is_gguf() ? "ssm.inner_size" : "mamba_head_dim";
  const int64_t width = settings.is_gguf() ? settings.count(key) : s.heads * settings.count(key);
  s.head_dim = width / s.heads;
  if (s.heads % s.groups != 0) {
    settings.refuse("ssm.group_count", fmt::format("is {}, which does not divide the {} heads", s.groups, s.heads));
  }
  if (width % (16 * s.heads) != 0 || s.group_width() > kMaxMambaGroupWidth) {
    settings.refuse(key,
                    fmt::format("gives {} heads a width of {}; only heads in multiples of 16 and groups up to {} are "
                                "supported",
                                s.heads, width, kMaxMambaGroupWidth),
                    ErrorKind::unsupported);
  }
  settings.support("ssm.state_size", s.state_dim % 16 == 0 && s.state_dim <= kMaxMambaStateDim,
                   fmt::format("multiples of 16 up to {}", kMaxMambaStateDim));
  return s;
}

}  // namespace

Branch mamba2(Builder& model) {
  const MambaShape s = read_mamba_shape(model);
  const RmsWeight norm = model.norm("attn_norm", model.hidden());
  const Linear input = model.linear({{"ssm_in", s.width() + s.channels() + s.heads}}, model.hidden());
  const ConvFilter filter(model, "ssm_conv1d", s.channels(), "ssm.conv_kernel");
  const VectorId decay_rate = model.vector("ssm_a", s.heads);
  const VectorId step_bias = model.vector("ssm_dt.bias", s.heads);
  const VectorId skip = model.vector("ssm_d", s.heads);
  const std::vector norm_shape =
      model.settings().is_gguf() ? std::vector{s.groups, s.group_width()} : std::vector{s.width()};
  const RmsWeight group_norm{model.network().weights.add(model.floats("ssm_norm.weight", norm_shape)), norm.eps};
  const Linear output = model.linear({{"ssm_out", model.hidden()}}, s.width());
  const size_t state = model.network().states.size();
  model.network().states.push_back(s.state_floats());

  const auto emit = [=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor projected = projected_by(g, x, input, norm);
    const Tensor xbc =
        filter.emit(g, {.x = projected.col_range(s.width(), s.channels()), .activation = Activation::silu});
    const Tensor scanned = g.activation(x.rows, s.width());
    g.add(Mamba2{.xbc = xbc,
                 .gate = projected.col_range(0, s.width()),
                 .step = projected.col_range(s.width() + s.channels(), s.heads),
                 .y = scanned,
                 .shape = s,
                 .decay_rate = g[decay_rate],
                 .step_bias = g[step_bias],
                 .skip = g[skip],
                 .norm = g[group_norm],
                 .states = g.step().states[state],
                 .batch = g.step().batch});
    project_into(g, scanned, output, out);
  };
  return {emit, Reach::writes_cache};
}

Branch gated_convolution(Builder& model) {
  const int64_t width = model.hidden();
  const RmsWeight norm = model.norm("attn_norm", width);
  const Linear input = model.linear({{"shortconv.in_proj", 3 * width}}, width);
  const ConvFilter filter(model, "shortconv.conv", width, "shortconv.l_cache");
  const Linear output = model.linear({{"shortconv.out_proj", width}}, width);

  const auto emit = [=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor projected = projected_by(g, x, input, norm);
    const Tensor mixed = filter.emit(g, {.x = projected.col_range(2 * width, width),
                                         .input_gate = projected.col_range(0, width),
                                         .output_gate = projected.col_range(width, width)});
    project_into(g, mixed, output, out);
  };
  return {emit, Reach::writes_cache};
}

}  // namespace bitmill
