// The base frequencies, and the ways in which checkpoints scale them for longer contexts.
#include "models/rotary.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// Divides the slow frequencies by the factor, keeps the fast ones, and blends by wavelength in between.
void scale_llama3(const Settings& settings, std::vector<double>& frequencies) {
  const double factor = settings.real("rope.scaling.factor");
  const double low = settings.real("rope_scaling.low_freq_factor");
  const double high = settings.real("rope_scaling.high_freq_factor");
  const auto context = static_cast<double>(settings.count("rope.scaling.original_context_length", 8192));
  for (double& frequency : frequencies) {
    const double turns = context * frequency / kTurn;
    const double kept = std::clamp((turns - low) / std::max(high - low, 1e-9), 0.0, 1.0);
    frequency = std::lerp(frequency / factor, frequency, kept);
  }
}

/// The same idea, blended by the pair's index, and with a magnitude.
void scale_yarn(const Settings& settings, Inventory::Rotary& rotary, int64_t& context) {
  const double factor = settings.real("rope.scaling.factor");
  const auto original =
      static_cast<double>(settings.count("rope.scaling.original_context_length", settings.count("context_length")));
  context = std::max(context, static_cast<int64_t>(std::min(original * factor, 0x1p30)));

  std::vector<double>& frequencies = rotary.frequencies;
  const double dims = 2.0 * static_cast<double>(frequencies.size());
  const auto pair_with = [&](double turns) {
    return dims * std::log(original / (turns * kTurn)) / (2 * std::log(rotary.base));
  };
  double first = pair_with(settings.real("rope.scaling.yarn_beta_fast"));
  double last = pair_with(settings.real("rope.scaling.yarn_beta_slow"));
  if (settings.flag("rope.scaling.yarn_truncate")) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dims - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double scaled = std::clamp((static_cast<double>(i) - first) / std::max(last - first, 1e-3), 0.0, 1.0);
    frequencies[i] = std::lerp(frequencies[i], frequencies[i] / factor, scaled);
  }

  const auto magnitude = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const double weight = settings.is_gguf() ? 1 : settings.number_or_zero("rope_scaling.mscale");
  const double all_dims_weight = settings.number_or_zero("rope.scaling.yarn_log_multiplier");
  rotary.magnitude = weight > 0 && all_dims_weight > 0 ? magnitude(weight) / magnitude(all_dims_weight) : magnitude(1);
  rotary.magnitude = settings.real("rope.scaling.yarn_attn_factor", rotary.magnitude);
}

/// Pairs and frequencies are those of the whole head, but only a share of the pairs turn.
void scale_proportional(const Settings& settings, std::vector<double>& frequencies) {
  const double factor = settings.real("rope.scaling.factor", 1);
  const double turning = settings.real("partial_rotary_factor") * static_cast<double>(frequencies.size());
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = static_cast<double>(i + 1) <= turning ? frequencies[i] / factor : 0;
  }
}

}  // namespace

Inventory::Rotary unscaled_rotary(const Settings& settings, int64_t head_dim, bool sliding) {
  const char* key = sliding ? "rope.dimension_count_swa" : "rope.dimension_count";
  const double share =
      settings.text("rope.scaling.type") == "proportional" ? 1 : std::min(settings.real("partial_rotary_factor"), 2.0);
  const int64_t dims = settings.count(key, std::max<int64_t>(1, share * static_cast<double>(head_dim)));
  if (dims % 2 != 0 || dims > head_dim) {
    settings.refuse(settings.is_gguf() ? key : "partial_rotary_factor",
                    fmt::format("would rotate {} elements of a head of {}", dims, head_dim));
  }
  Inventory::Rotary rotary{.head_dim = head_dim,
                           .base = settings.real(sliding ? "rope.freq_base_swa" : "rope.freq_base")};
  for (int64_t i = 0; i < dims; i += 2)
    rotary.frequencies.push_back(std::pow(rotary.base, -static_cast<double>(i) / static_cast<double>(dims)));
  return rotary;
}

Rotary add_rotary(Builder& model, const Inventory::Rotary& rotary) {
  const bool traditional = model.settings().flag("rope_traditional") && model.flag("rope_traditional");
  return {model.network().weights.add(std::vector<float>(rotary.frequencies.begin(), rotary.frequencies.end())),
          traditional || model.is_rewritten(Change::paired_rows, "attn_q"), static_cast<float>(rotary.magnitude)};
}

VectorId add_rotary_axes(WeightStore& weights, std::span<const int32_t> axes) {
  std::vector<float> words(axes.size());  // the store holds 32-bit words of any kind
  std::ranges::transform(axes, words.begin(), [](int32_t axis) { return std::bit_cast<float>(axis); });
  return weights.add(words);
}

void read_rotary_sections(Builder& model, Rotary& rotary, std::vector<int32_t> usual_sections) {
  std::vector<int32_t> sections = std::move(usual_sections);
  const std::vector<double> listed =
      model.settings().numbers(model.settings().is_gguf() ? "rope.dimension_sections" : "rope_scaling.mrope_section");
  for (size_t i = 0; i < listed.size() && i < sections.size(); ++i) {
    sections[i] = listed[i] > 0 ? static_cast<int32_t>(std::min(listed[i], 512.0)) : 0;
  }
  std::vector<int32_t> axes(rotary.frequencies.size);
  for (int32_t pair = 0; pair < std::ssize(axes); ++pair) axes[pair] = pair / 3 < sections[pair % 3] ? pair % 3 : 0;
  rotary.axes = add_rotary_axes(model.network().weights, axes);
  sections.push_back(0);  // llama.cpp has a fourth axis
  model.state("rope.dimension_sections", sections);
}

Rotary read_rotary(Builder& model, int64_t head_dim, bool sliding) {
  const Settings settings = sliding ? model.settings().of_sliding_layers() : model.settings();
  Inventory::Rotary rotary = unscaled_rotary(settings, head_dim, sliding);
  std::vector<double>& frequencies = rotary.frequencies;
  // GGUF keeps llama3 and proportional scaling only as their result.
  if (settings.is_gguf() && !sliding && model.has("/rope_freqs.weight")) {
    const std::vector<float> divisors = model.floats("/rope_freqs.weight", {std::ssize(frequencies)});
    for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] /= divisors[i];
  }

  const std::string kind = settings.text("rope.scaling.type");
  if (kind == "linear" || (kind.empty() && settings.is_gguf())) {
    const auto fallback = kind.empty() ? std::optional(settings.real("rope.scale_linear")) : std::nullopt;
    const double factor = settings.real("rope.scaling.factor", fallback);
    for (double& frequency : frequencies) frequency /= factor;
  }
  if (kind == "llama3") scale_llama3(settings, frequencies);
  if (kind == "proportional") scale_proportional(settings, frequencies);
  if (kind == "yarn") scale_yarn(settings, rotary, model.network().context);
  if (kind != "default" && kind != "none") rotary.kind = kind;
  rotary.magnitude *= model.settings().real("rope.scaling.attn_factor", 1);
  (sliding ? model.inventory().sliding_rotary : model.inventory().rotary) = rotary;
  return add_rotary(model, rotary);
}

}  // namespace bitmill
