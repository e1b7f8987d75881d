// The base frequencies, and the ways in which checkpoints scale them for longer contexts.
#include "models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// The scaling settings, which config.json has under `rope_scaling`, or since transformers 5 under `rope_parameters`.
/// Only the latter can scale sliding layers.
class Scaling {
 public:
  Scaling(const Settings& settings, RotaryLayers layers)
      : settings_(&settings),
        sliding_(layers == RotaryLayers::sliding),
        parameters_(parameters_of(layers)),
        section_(!sliding_ && settings.has({"", "rope_scaling"}) ? "rope_scaling." : parameters_) {}

  [[nodiscard]] bool sliding() const { return sliding_; }
  [[nodiscard]] Name key(const std::string& gguf, const std::string& hf) const {
    return {gguf.empty() || sliding_ ? "" : "rope.scaling." + gguf, section_ + hf};
  }
  [[nodiscard]] std::optional<double> real(const std::string& gguf, const std::string& hf) const {
    return settings_->real(key(gguf, hf));
  }
  [[nodiscard]] double factor() const {
    const std::optional<double> value = real("factor", "factor");
    if (!value) settings_->refuse(key("factor", "factor"), "is missing");
    return *value;
  }
  [[nodiscard]] double original_context(int64_t fallback) const {
    const Name name = key("original_context_length", "original_max_position_embeddings");
    return static_cast<double>(settings_->count(name, fallback));
  }
  [[nodiscard]] Name kind_key() const {
    return settings_->has(key("type", "rope_type")) ? key("type", "rope_type") : key("type", "type");
  }
  /// A setting that older configs keep at the top level.
  [[nodiscard]] std::optional<double> moved(const std::string& gguf, const std::string& hf) const {
    for (const std::string& section : {section_, std::string(), parameters_}) {
      if (const auto value = settings_->real({gguf, section + hf})) return value;
    }
    return {};
  }

  [[nodiscard]] std::optional<double> base() const {
    if (!sliding_) return moved("rope.freq_base", "rope_theta");
    const std::optional<double> value = real("", "rope_theta");
    return value ? value : settings_->real({"rope.freq_base_swa", "rope_local_base_freq"});
  }

 private:
  static std::string parameters_of(RotaryLayers layers) {
    if (layers == RotaryLayers::all) return "rope_parameters.";
    return layers == RotaryLayers::global ? "rope_parameters.full_attention." : "rope_parameters.sliding_attention.";
  }

  const Settings* settings_;
  bool sliding_;
  std::string parameters_;
  std::string section_;
};

/// Divides the slow frequencies by the factor, keeps the fast ones, and blends by wavelength in between.
void scale_llama3(const Scaling& scaling, std::vector<double>& frequencies) {
  const double factor = scaling.factor();
  const double low = scaling.real("", "low_freq_factor").value_or(1);
  const double high = scaling.real("", "high_freq_factor").value_or(4);
  const double context = scaling.original_context(8192);
  for (double& frequency : frequencies) {
    const double turns = context * frequency / kTurn;
    const double kept = std::clamp((turns - low) / std::max(high - low, 1e-9), 0.0, 1.0);
    frequency = std::lerp(frequency / factor, frequency, kept);
  }
}

/// The same idea, blended by the pair's index. Returns the magnitude.
double scale_yarn(Builder& model, const Scaling& scaling, double base, std::vector<double>& frequencies) {
  const double factor = scaling.factor();
  int64_t& context = model.network().context;
  const double original = scaling.original_context(context);
  context = std::max(context, static_cast<int64_t>(std::min(original * factor, 0x1p30)));

  const double dims = 2.0 * static_cast<double>(frequencies.size());
  const auto pair_with = [&](double turns) {
    return dims * std::log(original / (turns * kTurn)) / (2 * std::log(base));
  };
  double first = pair_with(scaling.real("yarn_beta_fast", "beta_fast").value_or(32));
  double last = pair_with(scaling.real("yarn_beta_slow", "beta_slow").value_or(1));
  if (model.settings().boolean(scaling.key("", "truncate")).value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dims - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double scaled = std::clamp((static_cast<double>(i) - first) / std::max(last - first, 1e-3), 0.0, 1.0);
    frequencies[i] = std::lerp(frequencies[i], frequencies[i] / factor, scaled);
  }

  if (const auto given = scaling.real("yarn_attn_factor", "attention_factor")) return *given;
  const auto magnitude = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const auto weight = scaling.real("", "mscale");
  const auto all_dims_weight = scaling.real("", "mscale_all_dim");
  return weight && all_dims_weight ? magnitude(*weight) / magnitude(*all_dims_weight) : magnitude(1);
}

int64_t rotated_pairs(const Settings& settings, const Scaling& scaling, int64_t head_dim, double default_share) {
  const Name key{scaling.sliding() ? "rope.dimension_count_swa" : "rope.dimension_count", "partial_rotary_factor"};
  const double share = std::min(scaling.moved("", key.hf).value_or(default_share), 2.0);
  const int64_t dims = settings.count({key.gguf, ""}, std::max<int64_t>(1, share * static_cast<double>(head_dim)));
  if (dims % 2 != 0 || dims > head_dim) {
    settings.refuse(key, fmt::format("would rotate {} elements of a head of {}", dims, head_dim));
  }
  return dims / 2;
}

/// Pairs and frequencies are those of the whole head, but only a share of the pairs turn.
void scale_proportional(const Scaling& scaling, std::vector<double>& frequencies) {
  const double factor = scaling.real("", "factor").value_or(1);
  const double turning =
      scaling.moved("", "partial_rotary_factor").value_or(1) * static_cast<double>(frequencies.size());
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = static_cast<double>(i + 1) <= turning ? frequencies[i] / factor : 0;
  }
}

}  // namespace

Rotary read_rotary(Builder& model, int64_t head_dim, double default_base, RotaryLayers layers, double default_share) {
  const Settings& settings = model.settings();
  const Scaling scaling(settings, layers);
  const std::string kind = settings.string(scaling.kind_key()).value_or("");
  const double base = scaling.base().value_or(default_base);
  const int64_t pairs =
      kind == "proportional" ? head_dim / 2 : rotated_pairs(settings, scaling, head_dim, default_share);
  std::vector<double> frequencies(pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    frequencies[i] = std::pow(base, -static_cast<double>(i) / static_cast<double>(pairs));
  }
  // GGUF keeps llama3 and proportional scaling only as their result.
  if (const Name name{"/rope_freqs.weight", ""}; settings.is_gguf() && !scaling.sliding() && model.has(name)) {
    const std::vector<float> divisors = model.tensor(name, {pairs}).to_floats();
    for (int64_t i = 0; i < pairs; ++i) frequencies[i] /= divisors[i];
  }

  double magnitude = 1;
  if (kind == "linear" || (kind.empty() && settings.is_gguf())) {
    const double old_factor = settings.real({"rope.scale_linear", ""}).value_or(1);
    const double factor = kind.empty() ? scaling.real("factor", "").value_or(old_factor) : scaling.factor();
    for (double& frequency : frequencies) frequency /= factor;
  } else if (kind == "llama3") {
    scale_llama3(scaling, frequencies);
  } else if (kind == "proportional") {
    scale_proportional(scaling, frequencies);
  } else if (kind == "yarn") {
    magnitude = scale_yarn(model, scaling, base, frequencies);
  } else if (!kind.empty() && kind != "default" && kind != "none") {
    settings.refuse(scaling.kind_key(),
                    fmt::format("is '{}'; only linear, llama3, proportional and yarn are supported", kind),
                    ErrorKind::unsupported);
  }
  magnitude *= settings.real({"rope.scaling.attn_factor", ""}).value_or(1);
  model.network().inventory.rotaries.push_back(
      {scaling.sliding(), kind, scaling.key("", "").hf, base, frequencies, magnitude});

  return {.frequencies = model.network().weights.add(std::vector<float>(frequencies.begin(), frequencies.end())),
          .adjacent = settings.boolean({"", "rope_traditional"}).value_or(false),
          .magnitude = static_cast<float>(magnitude)};
}

}  // namespace bitmill
