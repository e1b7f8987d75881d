// The gated MLP in two ops, and the mixture of experts in four.
#include <array>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

enum Role : size_t { kGate, kUp, kDown };
constexpr std::array<const char*, 3> kRoleNames = {"gate", "up", "down"};
constexpr std::array<const char*, 3> kMixtralNames = {"w1", "w3", "w2"};

Name dense_name(Role role) {
  return {fmt::format("ffn_{}", kRoleNames[role]), fmt::format("mlp.{}_proj", kRoleNames[role])};
}

/// activation(gate(x)) * up(x): one matmul where the two can be fused, else one each and a product.
class GatedUnit {
 public:
  /// `gates` and `ups` hold one matrix for each expert.
  GatedUnit(Builder& model, const std::vector<Matrix>& gates, const std::vector<Matrix>& ups, Activation activation)
      : activation_(activation),
        width_(gates[0].rows),
        gate_bias_(model.bias({{dense_name(kGate), width_}})),
        up_bias_(model.bias({{dense_name(kUp), width_}})) {
    const int64_t experts = std::ssize(gates);
    if (gate_bias_ || up_bias_ || !model.alike(gates[0], ups[0])) {
      gate_ = model.weights(dense_name(kGate), {.parts = gates, .experts = experts});
      up_ = model.weights(dense_name(kUp), {.parts = ups, .experts = experts});
      return;
    }
    WeightSource both{.experts = experts, .gated = true};
    for (int64_t e = 0; e < experts; ++e) both.parts.insert(both.parts.end(), {gates[e], ups[e]});
    gate_ = model.weights(dense_name(kGate), std::move(both));
  }

  Tensor emit(Graph& g, const Tensor& x, const RmsScale& norm, const Tensor& expert_ids = {}) const {
    const int64_t rows = x.rows * (expert_ids ? expert_ids.cols : 1);
    const Tensor y = g.activation(rows, width_);
    if (!up_) {
      g.add(Matmul{.x = x, .w = g[gate_], .y = y, .norm = norm, .activation = activation_, .expert_ids = expert_ids});
      return y;
    }
    const Tensor up = g.activation(rows, width_);
    g.add(Matmul{.x = x, .w = g[gate_], .y = y, .norm = norm, .bias = g[gate_bias_], .expert_ids = expert_ids});
    g.add(Matmul{.x = x, .w = g[*up_], .y = up, .norm = norm, .bias = g[up_bias_], .expert_ids = expert_ids});
    g.add(Elementwise{.a = y, .b = up, .y = y, .activation = activation_});
    return y;
  }

 private:
  Activation activation_;
  int64_t width_;
  VectorId gate_bias_;
  VectorId up_bias_;
  WeightId gate_;
  std::optional<WeightId> up_;  // absent if `gate_` holds both
};

/// One matrix for each expert, however the checkpoint stores them: stacked, stacked with gate and up fused, or singly.
std::vector<Matrix> read_experts(Builder& model, const RouterConfig& config, int64_t width, Role role) {
  const std::string& module = config.module;
  const int64_t rows = role == kDown ? model.hidden() : width;
  const int64_t cols = role == kDown ? width : model.hidden();
  const char* name = kRoleNames[role];
  const Name stacked{
      fmt::format("ffn_{}_exps.weight", name),
      fmt::format("{}.{}_proj.weight", module.empty() ? "experts.switch_glu" : module + "switch_mlp", name)};
  const Name fused = role == kDown ? Name{"", module + "experts.down_proj"}
                                   : Name{"ffn_gate_up_exps.weight", module + "experts.gate_up_proj"};
  const auto single = [&](int64_t e) {
    Name mixtral{"", fmt::format("{}experts.{}.{}.weight", module, e, kMixtralNames[role])};
    if (model.has(mixtral)) return mixtral;
    return Name{fmt::format("ffn_{}.{}.weight", name, e), fmt::format("{}experts.{}.{}_proj.weight", module, e, name)};
  };

  const size_t recorded = model.network().inventory.tensors.size();
  std::vector<Matrix> matrices;
  for (int64_t e = 0; e < config.experts; ++e) {
    if (model.has(fused)) {
      const Matrix both = model.tensor(fused, {config.experts, role == kDown ? rows : 2 * rows, cols}).expert(e);
      matrices.push_back(both.row_range(role == kUp ? rows : 0, rows));
    } else if (model.has(single(0))) {
      matrices.push_back(model.tensor(single(e), {rows, cols}).matrix);
    } else {
      matrices.push_back(model.tensor(stacked, {config.experts, rows, cols}).expert(e));
    }
  }
  model.network().inventory.tensors.resize(recorded);  // one stack stands for all that the loop read
  model.record(stacked, {config.experts, rows, cols}, matrices);
  return matrices;
}

/// mix[t][j] *= scales[ids[t][j]]
void scale_by_expert(Graph& g, const Tensor& scales, const Tensor& ids, const Tensor& mix) {
  const Tensor chosen = g.activation(mix.rows, mix.cols);
  g.add(
      GatherRows{.x = in_rows_of(scales, 1), .ids = in_rows_of(ids, ids.rows * ids.cols), .y = in_rows_of(chosen, 1)});
  g.add(Elementwise{.a = mix, .b = chosen, .y = mix});
}

}  // namespace

Activation read_activation(const Settings& settings, const std::string& key, Activation fallback) {
  const std::string name = settings.string({"", key}).value_or("");
  if (name.empty()) return fallback;
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu") return Activation::gelu_erf;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  settings.refuse({"", key}, fmt::format("is '{}'; only silu and gelu are supported", name), ErrorKind::unsupported);
}

MlpConfig read_mlp_config(Builder& model, const Name& width_key) {
  return {.norm = model.norm({"ffn_norm", "post_attention_layernorm"}, model.hidden()),
          .width = model.settings().count(width_key),
          .activation = read_activation(model.settings(), "hidden_act", Activation::silu)};
}

Branch gated_mlp(Builder& model, const MlpConfig& config) {
  const auto read = [&](Role role) {
    return model.tensor(dense_name(role) + ".weight", {config.width, model.hidden()}).matrix;
  };
  const Matrix gate = read(kGate);
  const GatedUnit unit(model, {gate}, {read(kUp)}, config.activation);
  const Linear down = model.linear({{dense_name(kDown), model.hidden()}}, config.width);

  return {[=](Graph& g, const Tensor& x, const Output& out) {
    const Tensor inner = unit.emit(g, x, g[config.norm]);
    g.add(Matmul{.x = inner, .w = g[down.weight], .y = out.y, .bias = g[down.bias], .accumulate = out.accumulate});
  }};
}

Branch expert_mlp(Builder& model, const MlpConfig& config, const RouterConfig& router) {
  const Name used_key{"expert_used_count", router.used_key};
  const int64_t used = model.settings().count(used_key);
  if (used > router.experts || used > 32 || router.experts > 1024) {
    model.settings().refuse(used_key,
                            fmt::format("is {} of {} experts; at most 32 of 1024 can be routed", used, router.experts));
  }
  // The router is small and a rounding error in it picks another expert, so it is never quantized at load.
  const Linear gate = model.linear({{{"ffn_gate_inp", router.module + router.name}, router.experts}}, model.hidden(),
                                   {.quantizable = false});
  const RmsWeight gate_norm = router.norm.weight ? router.norm : config.norm;
  const auto read = [&](Role role) { return read_experts(model, router, config.width, role); };
  const std::vector<Matrix> gates = read(kGate);
  const GatedUnit unit(model, gates, read(kUp), config.activation);
  const WeightId down = model.weights(dense_name(kDown), {.parts = read(kDown), .experts = router.experts});

  return {[=, renormalize = router.renormalize, scales = router.expert_scales](Graph& g, const Tensor& x,
                                                                               const Output& out) {
    const Tensor scores = g.activation(x.rows, gate.outputs);
    const Tensor ids = g.activation(x.rows, used, DType::i32);
    const Tensor mix = g.activation(x.rows, used);
    g.add(Matmul{.x = x, .w = g[gate.weight], .y = scores, .norm = g[gate_norm], .bias = g[gate.bias]});
    g.add(Route{.logits = scores, .ids = ids, .mix = mix, .renormalize = renormalize});
    if (scales) scale_by_expert(g, g[scales], ids, mix);
    const Tensor inner = unit.emit(g, x, g[config.norm], ids);
    g.add(Matmul{
        .x = inner, .w = g[down], .y = out.y, .accumulate = out.accumulate, .expert_ids = ids, .expert_mix = mix});
  }};
}

}  // namespace bitmill
