// The gated MLP in two ops, and the mixture of experts in four, or six with a shared expert that is unlike the others.
#include <array>

#include "base/error.h"
#include "base/sizes.h"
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
  const std::string mlx_module = module.empty() ? "experts.switch_glu" : module + "switch_mlp";
  const Name stacked{fmt::format("ffn_{}_exps.weight", name), fmt::format("{}.{}_proj.weight", mlx_module, name)};
  Name fused = role == kDown ? Name{"", module + "experts.down_proj"}
                             : Name{"ffn_gate_up_exps.weight", module + "experts.gate_up_proj"};
  if (!model.has(fused)) fused.hf += ".weight";  // as it must be called to have scales
  if (!model.has(fused) && role != kDown) fused.hf = mlx_module + ".gate_up_proj.weight";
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

/// The shared expert's matrix.
Matrix read_shared(Builder& model, const RouterConfig& config, Role role) {
  const Name name{fmt::format("ffn_{}_shexp.weight", kRoleNames[role]),
                  fmt::format("{}shared_expert.{}_proj.weight", config.module, kRoleNames[role])};
  const int64_t width = config.shared_width;
  return model.tensor(name, role == kDown ? std::vector{model.hidden(), width} : std::vector{width, model.hidden()})
      .matrix;
}

/// For each role, a matrix for each expert.
using ExpertMatrices = std::array<std::vector<Matrix>, 3>;

/// MLPs of one shape and format.
class ExpertStack {
 public:
  ExpertStack(Builder& model, const ExpertMatrices& matrices, Activation activation)
      : unit_(model, matrices[kGate], matrices[kUp], activation),
        count_(std::ssize(matrices[kDown])),
        down_(model.weights(dense_name(kDown), {.parts = matrices[kDown], .experts = count_})) {}

  /// Emits gate and up, and returns the op that finishes the job.
  Matmul begin(Graph& g, const Tensor& x, const RmsScale& norm, const Tensor& ids, const Tensor& mix,
               const Output& out) const {
    const Tensor inner = unit_.emit(g, x, norm, count_ > 1 ? ids : Tensor());
    return {.x = inner, .w = g[down_], .y = out.y, .accumulate = out.accumulate, .expert_ids = ids, .expert_mix = mix};
  }

 private:
  GatedUnit unit_;
  int64_t count_;
  WeightId down_;
};

/// The routed experts, then the shared one: in the same stack if it fits there, where it costs no op of its own.
std::vector<ExpertMatrices> read_stacks(Builder& model, const RouterConfig& config, int64_t width) {
  ExpertMatrices routed;
  for (const Role role : {kGate, kUp, kDown}) routed[role] = read_experts(model, config, width, role);
  if (config.shared_width == 0) return {routed};
  ExpertMatrices shared;
  bool fits = config.shared_width == width;
  for (const Role role : {kGate, kUp, kDown}) {
    shared[role] = {read_shared(model, config, role)};
    fits = fits && model.alike(shared[role][0], routed[role][0]);
  }
  if (!fits) return {routed, shared};
  for (const Role role : {kGate, kUp, kDown}) routed[role].push_back(shared[role][0]);
  return {routed};
}

/// A row for each expert, and one for the shared expert's gate. It is small, and a rounding error in it picks another
/// expert, so it is never quantized at load.
Linear read_router(Builder& model, const RouterConfig& config) {
  std::vector<Builder::Projection> parts{{{"ffn_gate_inp", config.module + config.name}, config.experts}};
  if (config.shared_width > 0) parts.push_back({{"ffn_gate_inp_shexp", config.module + "shared_expert_gate"}, 1});
  return model.linear(parts, model.hidden(), {.quantizable = false, .arrangement = Arrangement::joined});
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
  const int64_t shared = router.shared_width > 0 ? 1 : 0;
  if (used > router.experts || used + shared > 32 || router.experts + shared > 1024) {
    model.settings().refuse(used_key, fmt::format("is {} of {} experts; at most {} of {} can be routed", used,
                                                  router.experts, 32 - shared, 1024 - shared));
  }
  const Linear gate = read_router(model, router);
  const RmsWeight gate_norm = router.norm.weight ? router.norm : config.norm;
  std::vector<ExpertStack> stacks;
  for (const ExpertMatrices& matrices : read_stacks(model, router, config.width)) {
    stacks.emplace_back(model, matrices, config.activation);
  }
  const bool apart = stacks.size() > 1;
  Route choice{.renormalize = router.renormalize};
  if (shared > 0) choice.shared_id = apart ? 0 : static_cast<int32_t>(router.experts);

  return {[=, scales = router.expert_scales](Graph& g, const Tensor& x, const Output& out) {
    Route route = choice;
    route.logits = g.activation(x.rows, round_up(gate.outputs, 4)).col_range(0, gate.outputs);  // for wide loads
    route.ids = g.activation(x.rows, used + shared, DType::i32);
    route.mix = g.activation(x.rows, used + shared);
    route.scales = g[scales];
    g.add(Matmul{.x = x, .w = g[gate.weight], .y = route.logits, .norm = g[gate_norm], .bias = g[gate.bias]});
    g.add(route);
    const auto begin = [&](const ExpertStack& stack, int64_t first, int64_t slots, const Output& to) {
      return stack.begin(g, x, g[config.norm], route.ids.col_range(first, slots), route.mix.col_range(first, slots),
                         to);
    };
    if (!apart) return g.add(begin(stacks[0], 0, used + shared, out));
    const Matmul last = begin(stacks[1], used, 1, {out.y, true});  // x may be the output, so it is read first
    g.add(begin(stacks[0], 0, used, out));
    g.add(last);
  }};
}

}  // namespace bitmill
