// A model's hyperparameters as GGUF keys. Much of a config has no key, since a GGUF architecture fixes it: a model that
// departs from those fixed choices is refused.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "convert/outputs.h"

namespace bitmill::convert {
namespace {

bool nearly(double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(b); }

/// Within its window, a model with one computes the same as a model without.
void state_context(Source& source) {
  int64_t context = source.network.context;
  const int64_t window = source.network.window();
  if (window > 0 && window < context && (source.family.setting("attention.sliding_window").flags & kFixedInGguf) != 0) {
    source.job.note(
        fmt::format("GGUF's {} has no sliding window, so the context is cut from {} to the window's {} tokens",
                    source.family.gguf, context, window));
    context = window;
  }
  source.model.state("context_length", context);
}

bool is_plain(const Inventory::Rotary& rotary) {
  return rotary.magnitude == 1 && std::ranges::all_of(divisors_of(rotary), [](float d) { return nearly(d, 1); });
}

void state_scaling(Builder& model, const Inventory::Rotary& rotary) {
  model.state("rope.scaling.type", rotary.kind);
  const double factor = model.real("rope.scaling.factor");
  if (rotary.kind != "yarn") return;
  for (const char* name : {"rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"}) model.real(name);
  model.flag("rope.scaling.yarn_truncate");
  model.count("rope.scaling.original_context_length", model.settings().count("context_length"));
  const double usual = 1 + 0.1 * std::log(std::max(factor, 1.0));
  if (!nearly(rotary.magnitude, usual)) model.state("rope.scaling.attn_factor", rotary.magnitude / usual);
}

void state_rotary(Source& source) {
  if (const auto& sliding = source.inventory.sliding_rotary) {
    if (!is_plain(*sliding)) source.refuse("there is no key for the RoPE scaling of its sliding layers");
    source.model.state("rope.freq_base_swa", sliding->base);
    source.model.state("rope.dimension_count_swa", 2 * std::ssize(sliding->frequencies));
  }
  const auto& rotary = source.inventory.rotary;
  if (!rotary) return;
  source.model.state("rope.freq_base", rotary->base);
  source.model.state("rope.dimension_count", 2 * std::ssize(rotary->frequencies));
  if (source.family.rope_tensor != RopeTensor::always) {
    if (is_plain(*rotary)) return;
    if (rotary->kind == "linear" || rotary->kind == "yarn") return state_scaling(source.model, *rotary);
  }
  if (source.family.rope_tensor == RopeTensor::never || rotary->magnitude != 1) {
    source.refuse(fmt::format("{} has no place for RoPE scaling of the kind '{}'", source.family.gguf, rotary->kind));
  }
  source.inventory.gguf_tensors["rope_freqs.weight"] = divisors_of(*rotary);
}

/// In the types that llama.cpp insists on.
void set(GgufKeys& keys, const std::string& key, const SettingValue& value) {
  const auto set_as = [&]<class T>(const T& held) {
    if constexpr (std::is_same_v<T, int64_t>) {
      keys.set(key, static_cast<uint32_t>(held));
    } else if constexpr (std::is_same_v<T, double>) {
      keys.set(key, static_cast<float>(held));
    } else if constexpr (std::is_same_v<T, std::vector<double>>) {
      keys.set(key, std::vector<float>(held.begin(), held.end()));
    } else if constexpr (!std::is_same_v<T, std::monostate>) {
      keys.set(key, held);
    }
  };
  std::visit(set_as, value);
}

}  // namespace

void add_settings(Source& source, GgufKeys& keys) {
  state_context(source);
  state_rotary(source);
  for (const Setting& row : source.family.settings) {
    const bool fixed = (row.flags & kFixedInGguf) != 0;
    const std::optional<SettingValue> value =
        (fixed ? row.fallback != SettingValue() : !row.gguf.empty()) ? source.stated(row) : std::nullopt;
    if (!value) continue;
    if (!fixed) {
      set(keys, source.family.gguf_key(row), *value);
    } else if (*value != row.fallback) {
      source.refuse("there is no key for " + setting_text(row, *value));
    }
  }
}

}  // namespace bitmill::convert
