// The gated MLP in two ops, and the mixture of experts in four, or six with a shared expert that is unlike the others.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/sizes.h"
#include "models/blocks.h"

namespace bitmill {
namespace {

enum Role : size_t { kGate, kUp, kDown };
constexpr std::array<const char*, 3> kRoleNames = {"ffn_gate", "ffn_up", "ffn_down"};

/// One matrix for each expert.
using Experts = std::vector<WeightPart>;

/// activation(gate(x)) * up(x): one matmul where the two can be fused, else one each and a product.
class GatedUnit {
 public:
  GatedUnit(Builder& model, const Experts& gates, const Experts& ups, Activation activation)
      : activation_(activation),
        width_(gates[0].matrix.rows),
        gate_bias_(model.bias({{"ffn_gate", width_}})),
        up_bias_(model.bias({{"ffn_up", width_}})) {
    const int64_t experts = std::ssize(gates);
    if (gate_bias_ || up_bias_ || gates[0].format != ups[0].format) {
      gate_ = model.weights("ffn_gate", {.parts = gates, .experts = experts});
      up_ = model.weights("ffn_up", {.parts = ups, .experts = experts});
      return;
    }
    WeightRecipe both{.experts = experts, .gated = true};
    for (int64_t e = 0; e < experts; ++e) both.parts.insert(both.parts.end(), {gates[e], ups[e]});
    gate_ = model.weights("ffn_gate", std::move(both));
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

/// For each role.
using ExpertMatrices = std::array<Experts, 3>;

/// MLPs of one shape and format.
class ExpertStack {
 public:
  ExpertStack(Builder& model, const ExpertMatrices& matrices, Activation activation)
      : unit_(model, matrices[kGate], matrices[kUp], activation),
        count_(std::ssize(matrices[kDown])),
        down_(model.weights("ffn_down", {.parts = matrices[kDown], .experts = count_})) {}

  /// Emits gate and up, and returns the op that finishes the job.
  Matmul begin(Graph& g, const Tensor& x, const RmsScale& norm, const Tensor& ids, const Tensor& mix,
               const Destination& out) const {
    const Tensor inner = unit_.emit(g, x, norm, count_ > 1 ? ids : Tensor());
    return {.x = inner, .w = g[down_], .y = out.y, .accumulate = out.accumulate, .expert_ids = ids, .expert_mix = mix};
  }

 private:
  GatedUnit unit_;
  int64_t count_;
  WeightId down_;
};

/// The routed experts, then the shared one: in the same stack if it fits there, where it costs no op of its own. Files
/// hold experts stacked, stacked with gate and up fused, or one by one.
std::vector<ExpertMatrices> read_stacks(Builder& model, int64_t experts, int64_t width, int64_t shared_width) {
  model.split("ffn_gate_up_exps", {{"ffn_gate_exps", width}, {"ffn_up_exps", width}}, model.hidden(), experts);
  ExpertMatrices routed, shared;
  bool fits = shared_width == width;
  for (const Role role : {kGate, kUp, kDown}) {
    const std::string name = kRoleNames[role];
    const auto shape = [&](int64_t inner) {
      return role == kDown ? std::vector{model.hidden(), inner} : std::vector{inner, model.hidden()};
    };
    const std::vector stack{experts, shape(width)[0], shape(width)[1]};
    model.gather(name + ".#", name + "_exps", stack);
    routed[role] = model.matrices(name + "_exps", stack);
    if (shared_width > 0) shared[role] = model.matrices(name + "_shexp", shape(shared_width));
    fits = fits && shared[role][0].is_like(routed[role][0]);
  }
  if (shared_width > 0 && !fits) return {routed, shared};
  for (const Role role : {kGate, kUp, kDown})
    routed[role].insert(routed[role].end(), shared[role].begin(), shared[role].end());
  return {routed};
}

Activation activation_named(std::string_view name) {
  if (name == "silu" || name == "swish") return Activation::silu;
  return name == "gelu" ? Activation::gelu_erf : Activation::gelu_tanh;
}

}  // namespace

Activation read_activation(Builder& model) {
  const std::string name = model.settings().text("activation");
  const SettingValue& usual = model.settings().family().setting("activation").fallback;
  if (activation_named(name) != activation_named(to_text(usual))) model.state("activation", name);
  return activation_named(name);
}

MlpConfig read_mlp_config(Builder& model, const std::string& norm, std::string_view width) {
  return {model.norm(norm, model.hidden()), model.count(width), read_activation(model)};
}

Branch gated_mlp(Builder& model, const MlpConfig& config) {
  const WeightPart gate = model.matrices("ffn_gate", {config.width, model.hidden()})[0];
  return gated_mlp(model, config, gate, model.matrices("ffn_up", {config.width, model.hidden()})[0]);
}

Branch gated_mlp(Builder& model, const MlpConfig& config, const WeightPart& gate, const WeightPart& up) {
  const GatedUnit unit(model, {gate}, {up}, config.activation);
  const Linear down = model.linear({{"ffn_down", model.hidden()}}, config.width);
  return {[=](Graph& g, const Tensor& x, const Destination& out) {
    const Tensor inner = unit.emit(g, x, g[config.norm]);
    g.add(Matmul{.x = inner, .w = g[down.weight], .y = out.y, .bias = g[down.bias], .accumulate = out.accumulate});
  }};
}

bool is_dense_layer(Builder& model, int64_t layer) {
  const std::vector<double> listed = model.settings().numbers("mlp_only_layers");
  if (listed.empty()) model.state("mlp_only_layers", listed);  // mlx-lm has no default for it
  const bool dense = (layer + 1) % model.count("decoder_sparse_step") != 0 || std::ranges::count(listed, layer) > 0;
  if (dense) model.cannot_write(kGguf, "some of its layers have no experts (mlp_only_layers, decoder_sparse_step)");
  return dense;
}

Branch expert_mlp(Builder& model, const MlpConfig& config, const RouterConfig& router) {
  const int64_t experts = model.count("expert_count");
  const int64_t used = model.count("expert_used_count");
  const int64_t shared = router.shared_width > 0 ? 1 : 0;
  if (used > experts || used + shared > 32 || experts + shared > 1024) {
    model.settings().refuse("expert_used_count", fmt::format("is {} of {} experts; at most {} of {} can be routed",
                                                             used, experts, 32 - shared, 1024 - shared));
  }
  if (!model.inventory().settings.contains("feed_forward_length")) {  // unused, but other programs require it
    const int64_t given = model.settings().count_or_zero("feed_forward_length");
    model.state("feed_forward_length", given > 0 ? given : config.width);
  }
  std::vector<Projection> scores{{"ffn_gate_inp", experts}, {"ffn_gate_inp_shexp", 1}};
  scores.resize(1 + shared);
  const Linear gate = model.linear(scores, model.hidden(), /*joined=*/true);
  const RmsWeight gate_norm = router.norm.weight ? router.norm : config.norm;
  std::vector<ExpertStack> stacks;
  for (const ExpertMatrices& matrices : read_stacks(model, experts, config.width, router.shared_width)) {
    stacks.emplace_back(model, matrices, config.activation);
  }
  const bool apart = stacks.size() > 1;
  Route choice{.renormalize = router.renormalize};
  if (shared > 0) choice.shared_id = apart ? 0 : static_cast<int32_t>(experts);

  return {[=, scales = router.expert_scales](Graph& g, const Tensor& x, const Destination& out) {
    Route route = choice;
    route.logits = g.activation(x.rows, round_up(gate.outputs, 4)).col_range(0, gate.outputs);  // for wide loads
    route.ids = g.activation(x.rows, used + shared, DType::i32);
    route.mix = g.activation(x.rows, used + shared);
    route.scales = g[scales];
    g.add(Matmul{.x = x, .w = g[gate.weight], .y = route.logits, .norm = g[gate_norm], .bias = g[gate.bias]});
    g.add(route);
    const auto begin = [&](const ExpertStack& stack, int64_t first, int64_t slots, const Destination& to) {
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
