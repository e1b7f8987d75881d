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

RmsWeight read_norm(Builder& model) { return model.norm({"ffn_norm", "post_attention_layernorm"}, model.hidden()); }

/// activation(gate(x)) * up(x): one matmul where the two can be fused, else one each and a product.
class GatedUnit {
 public:
  /// `gates` and `ups` hold one matrix for each expert.
  GatedUnit(Builder& model, const std::vector<Matrix>& gates, const std::vector<Matrix>& ups)
      : width_(gates[0].rows),
        gate_bias_(model.bias({{dense_name(kGate), width_}})),
        up_bias_(model.bias({{dense_name(kUp), width_}})) {
    const Name key{"", "hidden_act"};
    if (const std::string name = model.settings().string(key).value_or("silu"); name != "silu" && name != "swish") {
      model.settings().refuse(key, fmt::format("is '{}'; only silu is supported", name), ErrorKind::unsupported);
    }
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
      g.add(Matmul{.x = x, .w = g[gate_], .y = y, .norm = norm, .activation = kActivation, .expert_ids = expert_ids});
      return y;
    }
    const Tensor up = g.activation(rows, width_);
    g.add(Matmul{.x = x, .w = g[gate_], .y = y, .norm = norm, .bias = g[gate_bias_], .expert_ids = expert_ids});
    g.add(Matmul{.x = x, .w = g[*up_], .y = up, .norm = norm, .bias = g[up_bias_], .expert_ids = expert_ids});
    g.add(Elementwise{.a = y, .b = up, .y = y, .activation = kActivation});
    return y;
  }

 private:
  static constexpr Activation kActivation = Activation::silu;

  int64_t width_;
  VectorId gate_bias_;
  VectorId up_bias_;
  WeightId gate_;
  std::optional<WeightId> up_;  // absent if `gate_` holds both
};

/// One matrix for each expert, however the checkpoint stores them: stacked, stacked with gate and up fused, or singly.
std::vector<Matrix> read_experts(Builder& model, const ExpertConfig& config, const std::string& module, Role role) {
  const int64_t rows = role == kDown ? model.hidden() : config.width;
  const int64_t cols = role == kDown ? config.width : model.hidden();
  const char* name = kRoleNames[role];
  const Name stacked{fmt::format("ffn_{}_exps.weight", name),
                     fmt::format("{}.switch_mlp.{}_proj.weight", module, name)};
  const Name fused = role == kDown ? Name{"", module + ".experts.down_proj"}
                                   : Name{"ffn_gate_up_exps.weight", module + ".experts.gate_up_proj"};
  const auto single = [&](int64_t e) {
    Name mixtral{"", fmt::format("{}.experts.{}.{}.weight", module, e, kMixtralNames[role])};
    if (model.has(mixtral)) return mixtral;
    return Name{fmt::format("ffn_{}.{}.weight", name, e), fmt::format("{}.experts.{}.{}_proj.weight", module, e, name)};
  };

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
  return matrices;
}

}  // namespace

Block mlp_block(Builder& model) {
  const int64_t width = model.settings().count({"feed_forward_length", "intermediate_size"});
  const auto read = [&](Role role) {
    return model.tensor(dense_name(role) + ".weight", {width, model.hidden()}).matrix;
  };
  const RmsWeight norm = read_norm(model);
  const Matrix gate = read(kGate);
  const GatedUnit unit(model, {gate}, {read(kUp)});
  const Linear down = model.linear({{dense_name(kDown), model.hidden()}}, width);

  return {[=](Graph& g, const Tensor& x) {
    const Tensor inner = unit.emit(g, x, g[norm]);
    g.add(Matmul{.x = inner, .w = g[down.weight], .y = x, .bias = g[down.bias], .accumulate = true});
  }};
}

Block expert_block(Builder& model, const ExpertConfig& config) {
  const Name used_key{"expert_used_count", "num_experts_per_tok"};
  const int64_t used = model.settings().count(used_key);
  if (used > config.experts || used > 32 || config.experts > 1024) {
    model.settings().refuse(used_key,
                            fmt::format("is {} of {} experts; at most 32 of 1024 can be routed", used, config.experts));
  }
  // transformers 5 calls every expert block "mlp".
  const std::string module = model.has({"", config.module + ".gate.weight"}) ? config.module : "mlp";
  const RmsWeight norm = read_norm(model);
  // The router is small and a rounding error in it picks another expert, so it is never quantized at load.
  const Linear router = model.linear({{{"ffn_gate_inp", module + ".gate"}, config.experts}}, model.hidden(), false);
  const std::vector<Matrix> gates = read_experts(model, config, module, kGate);
  const GatedUnit unit(model, gates, read_experts(model, config, module, kUp));
  const WeightId down = model.weights(dense_name(kDown),
                                      {.parts = read_experts(model, config, module, kDown), .experts = config.experts});

  return {[=, renormalize = config.renormalize](Graph& g, const Tensor& x) {
    const Tensor scores = g.activation(x.rows, router.outputs);
    const Tensor ids = g.activation(x.rows, used, DType::i32);
    const Tensor mix = g.activation(x.rows, used);
    g.add(Matmul{.x = x, .w = g[router.weight], .y = scores, .norm = g[norm], .bias = g[router.bias]});
    g.add(Route{.logits = scores, .ids = ids, .mix = mix, .renormalize = renormalize});
    const Tensor inner = unit.emit(g, x, g[norm], ids);
    g.add(Matmul{.x = inner, .w = g[down], .y = x, .accumulate = true, .expert_ids = ids, .expert_mix = mix});
  }};
}

}  // namespace bitmill
