// The mixture of experts in four ops, or six with a shared expert that is unlike the others.
#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <span>

#include "base/error.h"
#include "base/sizes.h"
#include "io/adapter.h"
#include "models/mlp.h"
#include "models/projection.h"

namespace bitmill {
namespace {

struct MlpRole {
  const char* name;
  MlpProjection MlpWeights::* projection;
};

std::span<const MlpRole> roles_of(const MlpConfig& config) {
  static constexpr std::array<MlpRole, 3> kRoles{
      {{"ffn_gate", &MlpWeights::gate}, {"ffn_up", &MlpWeights::up}, {"ffn_down", &MlpWeights::down}}};
  return std::span(kRoles).subspan(config.gated ? 0 : 1);
}

std::vector<int64_t> matrix_shape(const MlpRole& role, int64_t outer, int64_t inner) {
  return role.projection == &MlpWeights::down ? std::vector{outer, inner} : std::vector{inner, outer};
}

/// Files hold experts stacked, stacked with gate and up fused, or one by one.
MlpWeights read_routed(Builder& model, const MlpConfig& config, int64_t experts, int64_t outer) {
  if (model.is_rewritten(Change::alternating_rows, "ffn_gate_up_exps")) {
    model.split_alternating("ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}, {experts, config.width, outer});
  } else {
    model.split("ffn_gate_up_exps", {{"ffn_gate_exps", config.width}, {"ffn_up_exps", config.width}}, outer, experts);
  }
  MlpWeights weights;
  for (const MlpRole& role : roles_of(config)) {
    const std::string name = role.name;
    const std::vector<int64_t> shape = matrix_shape(role, outer, config.width);
    model.gather(name + ".#", name + "_exps", {experts, shape[0], shape[1]});
    weights.*role.projection = {model.matrices(name + "_exps", {experts, shape[0], shape[1]}),
                                model.expert_biases(name + "_exps", experts, shape[0])};
  }
  return weights;
}

MlpWeights read_shared(Builder& model, const MlpConfig& config) {
  MlpWeights weights;
  for (const MlpRole& role : roles_of(config)) {
    const std::string name = std::string(role.name) + "_shexp";
    const std::vector<int64_t> shape = matrix_shape(role, model.hidden(), config.width);
    weights.*role.projection = {model.matrices(name, shape), model.bias({{name, shape[0]}})};
  }
  return weights;
}

/// A stack takes no adapter.
bool adapts_shared_experts(const Builder& model) {
  for (const Adapter& adapter : model.options().adapters) {
    for (const auto& [name, update] : adapter.updates) {
      if (name.ends_with("_shexp") || name.find(".shared_expert") != std::string::npos) return true;
    }
  }
  return false;
}

/// Adds the shared expert to the stack if it fits there, where it costs no op of its own.
bool join_stack(const MlpConfig& config, MlpWeights& stack, const MlpWeights& shared) {
  const bool fits = std::ranges::all_of(roles_of(config), [&](const MlpRole& role) {
    const MlpProjection& one = shared.*role.projection;
    const MlpProjection& many = stack.*role.projection;
    return !one.bias && !many.bias && one.matrices[0].is_like(many.matrices[0]);
  });
  if (!fits) return false;
  for (const MlpRole& role : roles_of(config)) {
    (stack.*role.projection).matrices.push_back((shared.*role.projection).matrices[0]);
  }
  return true;
}

void check_counts(const Settings& settings, const RouterConfig& router, int64_t experts, int64_t used) {
  const int64_t shared = router.shared_width > 0 ? 1 : 0;
  if (used > experts || used + shared > 32 || experts + shared > 1024) {
    settings.refuse("expert_used_count", fmt::format("is {} of {} experts; at most {} of {} can be routed", used,
                                                     experts, 32 - shared, 1024 - shared));
  }
  if (router.groups == 1) return;
  if (router.groups > 32 || !std::has_single_bit<uint64_t>(router.groups) || experts % router.groups != 0 ||
      experts < 2 * router.groups) {
    settings.refuse("expert_group_count",
                    fmt::format("is {}; only powers of two up to 32 that cut the {} experts evenly, into twos or "
                                "more, are supported",
                                router.groups, experts),
                    ErrorKind::unsupported);
  }
  if (router.chosen_groups > router.groups || router.chosen_groups * (experts / router.groups) < used) {
    settings.refuse("expert_group_used_count", fmt::format("is {} of {} groups, which cannot give {} experts",
                                                           router.chosen_groups, router.groups, used));
  }
}

class ExpertBlock {
 public:
  ExpertBlock(Builder& model, const MlpConfig& config, const RouterConfig& router)
      : norm_(config.norm),
        router_(router),
        experts_(model.count("expert_count")),
        used_(model.count("expert_used_count")) {
    check_counts(model.settings(), router, experts_, used_);
    std::vector<Projection> scores{{"ffn_gate_inp", experts_}};
    if (router.shared_width > 0 && router.shared_gated) scores.push_back({"ffn_gate_inp_shexp", 1});
    scores_ = model.linear(scores, model.hidden(), /*joined=*/true);

    const int64_t latent = router.latent_width;
    if (latent > 0) {
      to_latent_ = model.linear({{"ffn_latent_down", latent}}, model.hidden());
      from_latent_ = model.linear({{"ffn_latent_up", model.hidden()}}, latent);
    }
    MlpWeights stack = read_routed(model, config, experts_, latent > 0 ? latent : model.hidden());
    if (router.shared_width > 0) {
      MlpConfig own = config;
      own.width = router.shared_width;
      const MlpWeights weights = read_shared(model, own);
      const bool may_join = latent == 0 && own.width == config.width && !adapts_shared_experts(model);
      if (!may_join || !join_stack(config, stack, weights)) shared_.emplace(model, own, weights, "_shexp");
    }
    routed_.emplace(model, config, stack, "_exps");
  }

  void operator()(Graph& g, const Tensor& x, const Destination& out) const {
    const Route route = emit_route(g, x);
    if (!shared_) return emit_routed(g, x, route.ids, route.mix, out);
    // x may be the output, so it is read first.
    const Matmul last = route.has_shared()
                            ? shared_->begin(g, x, g[norm_], {out.y, true}, route.ids.col_range(used_, 1),
                                             route.mix.col_range(used_, 1))
                            : shared_->begin(g, x, g[norm_], {out.y, true});
    emit_routed(g, x, route.ids.col_range(0, used_), route.mix.col_range(0, used_), out);
    g.add(last);
  }

 private:
  Route emit_route(Graph& g, const Tensor& x) const {
    // A shared expert needs a slot if it is in the stack or has a weight.
    const bool has_slot = router_.shared_width > 0 && (!shared_ || router_.shared_gated);
    const int64_t slots = used_ + (has_slot ? 1 : 0);
    const Tensor padded = g.activation(x.rows, round_up(scores_.outputs, 4));  // for wide loads
    const Route route{.logits = padded.col_range(0, scores_.outputs),
                      .ids = g.activation(x.rows, slots, DType::i32),
                      .mix = g.activation(x.rows, slots),
                      .sigmoid = router_.sigmoid,
                      .renormalize = router_.renormalize,
                      .scales = g[router_.expert_scales],
                      .shared_id = has_slot ? static_cast<int32_t>(shared_ ? 0 : experts_) : -1,
                      .shared_gated = router_.shared_gated,
                      .choice_bias = g[router_.choice_bias],
                      .groups = router_.groups,
                      .chosen_groups = router_.chosen_groups,
                      .scale = router_.scale,
                      .epsilon = router_.epsilon};
    const RmsWeight norm = router_.norm.weight ? router_.norm : norm_;
    project_into(g, x, scores_, {route.logits}, norm);
    if (const float cap = router_.soft_cap; cap > 0) {
      const Tensor logits = padded.col_range(0, experts_);
      g.add(
          Elementwise{.a = logits, .y = logits, .activation = Activation::tanh, .scale = cap, .input_scale = 1 / cap});
    }
    g.add(route);
    return route;
  }

  void emit_routed(Graph& g, const Tensor& x, const Tensor& ids, const Tensor& mix, const Destination& out) const {
    if (router_.latent_width == 0) return g.add(routed_->begin(g, x, g[norm_], out, ids, mix));
    const Tensor latent = projected_by(g, x, to_latent_, norm_);
    g.add(routed_->begin(g, latent, {}, {latent}, ids, mix));
    project_into(g, latent, from_latent_, out);
  }

  RmsWeight norm_;
  RouterConfig router_;
  int64_t experts_;
  int64_t used_;
  Linear scores_;
  Linear to_latent_;
  Linear from_latent_;
  std::optional<Mlp> routed_;
  std::optional<Mlp> shared_;  // unless it is in the stack
};

}  // namespace

bool is_dense_layer(Builder& model, int64_t layer) {
  const std::vector<double> listed = model.settings().numbers("mlp_only_layers");
  if (listed.empty()) model.state("mlp_only_layers", listed);  // mlx-lm has no default for it
  const bool dense = (layer + 1) % model.count("decoder_sparse_step") != 0 || std::ranges::count(listed, layer) > 0;
  if (dense) model.cannot_write(kGguf, "some of its layers have no experts (mlp_only_layers, decoder_sparse_step)");
  return dense;
}

RouterConfig read_sigmoid_router(Builder& model) {
  const Settings& settings = model.settings();
  constexpr const char* kSigmoidInGguf = "2";
  const std::string scoring = settings.text("expert_gating_func");
  if (!scoring.empty() && scoring != "sigmoid" && scoring != kSigmoidInGguf) {
    settings.refuse("expert_gating_func", fmt::format("is '{}'; this family's scores must be sigmoids", scoring),
                    ErrorKind::unsupported);
  }
  RouterConfig router{.renormalize = model.flag("expert_weights_norm"),
                      .shared_gated = false,
                      .sigmoid = true,
                      .scale = static_cast<float>(model.real("expert_weights_scale")),
                      .epsilon = 1e-20F};
  if (model.has("exp_probs_b.bias")) {
    router.choice_bias = model.vector("exp_probs_b.bias", settings.count("expert_count"));
  }
  const int64_t groups = settings.count_or_zero("expert_group_count");
  if (groups > 1 && model.count("expert_group_used_count") != model.count("expert_group_count")) {
    router.groups = groups;
    router.chosen_groups = settings.count("expert_group_used_count");
  }
  return router;
}

Branch expert_mlp(Builder& model, const MlpConfig& config, const RouterConfig& router) {
  ExpertBlock block(model, config, router);
  if (!model.inventory().settings.contains("feed_forward_length")) {  // unused, but other programs require it
    const int64_t given = model.settings().count_or_zero("feed_forward_length");
    model.state("feed_forward_length", given > 0 ? given : config.width);
  }
  return {block};
}

}  // namespace bitmill
