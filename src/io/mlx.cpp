#include "io/mlx.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "io/json_number.h"

namespace bitmill {
namespace {

struct Scheme {
  std::string mode;
  int64_t bits = 0;
  int64_t group = 0;
};

/// What is left out takes MLX's default, even in a layer's own entry: there, no mode means affine, not the global mode.
Scheme read_scheme(const Json& entry) {
  const auto given = [&](const char* key) { return entry.contains(key) && !entry[key].is_null(); };
  const auto number = [&](const char* key, int64_t fallback) {
    return given(key) ? whole_number(entry[key]) : fallback;
  };
  const std::string mode = given("mode") ? entry["mode"].get<std::string>() : "affine";
  const int64_t group = mode == "affine" ? 64 : mode == "nvfp4" ? 16 : 32;
  return {mode, number("bits", mode == "mxfp8" ? 8 : 4), number("group_size", group)};
}

/// Tensors and config entries of multimodal models nest these two prefixes in either order, or omit one.
std::string_view without_prefixes(std::string_view layer) {
  while (layer.starts_with("model.") || layer.starts_with("language_model.")) layer.remove_prefix(layer.find('.') + 1);
  return layer;
}

class Schemes {
 public:
  explicit Schemes(const Json& config) {
    const Json* section = find_section(config);
    if (section == nullptr && config.contains("text_config")) section = find_section(config["text_config"]);
    if (section == nullptr) return;
    reading_json("the quantization in config.json", [&] {
      global_ = read_scheme(*section);
      for (const auto& entry : section->items()) {
        if (entry.value().is_object()) layers_[std::string(without_prefixes(entry.key()))] = read_scheme(entry.value());
      }
    });
  }

  /// Null if the config does not say.
  [[nodiscard]] const Scheme* of(std::string_view layer) const {
    const auto own = layers_.find(without_prefixes(layer));
    return own != layers_.end() ? &own->second : global_ ? &*global_ : nullptr;
  }

 private:
  static const Json* find_section(const Json& config) {
    for (const char* key : {"quantization", "quantization_config"}) {
      if (config.contains(key) && config[key].is_object() && !config[key].contains("quant_method")) return &config[key];
    }
    return nullptr;
  }

  std::optional<Scheme> global_;
  std::map<std::string, Scheme, std::less<>> layers_;
};

struct Layer {
  StoredTensor& weight;
  const StoredTensor& scales;
  const StoredTensor* biases;

  [[nodiscard]] bool fits(const Format& format) const {
    const bool same_rows = !weight.shape.empty() && weight.shape.size() == scales.shape.size() &&
                           std::equal(weight.shape.begin(), weight.shape.end() - 1, scales.shape.begin());
    if (!same_rows || weight.matrix.cols * 4 != scales.matrix.cols * format.block_bytes[0]) return false;
    if (!format.min) return scales.type == "U8" && biases == nullptr;
    return scales.matrix.format != nullptr && scales.matrix.format->code.encoding == format.scale.encoding &&
           biases != nullptr && biases->type == scales.type && biases->shape == scales.shape;
  }

  [[nodiscard]] std::string arrays_text() const {
    const auto text = [](const StoredTensor& array) { return array.type + " " + array.shape_text(); };
    return fmt::format("weight {}, scales {}, biases {}", text(weight), text(scales),
                       biases != nullptr ? text(*biases) : "absent");
  }

  void adopt(const Format& format) const {
    weight.shape.back() = weight.matrix.cols = scales.matrix.cols * format.group;
    weight.type = format.name;
    weight.refusal.clear();
    weight.matrix.format = &format;
    weight.matrix.streams[1] = scales.matrix.streams[0];
    weight.matrix.streams[2] = biases != nullptr ? biases->matrix.streams[0] : nullptr;
    weight.bytes = weight.matrix.bytes();
  }
};

bool describes(const Scheme& scheme, const Format& format) {
  return format.code.bits() == scheme.bits && format.group == scheme.group &&
         (scheme.mode == "affine" ? static_cast<bool>(format.min) : format.name == "mlx-" + lowercase(scheme.mode));
}

/// Shapes alone give only bits x group, so without a scheme they must leave a single choice.
bool resolve(const Layer& layer, const Scheme* scheme) {
  bool known = false;
  std::vector<const Format*> choices;
  for (const Format& format : all_formats()) {
    if (!format.name.starts_with("mlx-") || (scheme != nullptr && !describes(*scheme, format))) continue;
    known = true;
    if (layer.fits(format)) choices.push_back(&format);
  }
  if (choices.size() == 1) {
    layer.adopt(*choices[0]);
  } else if (scheme == nullptr) {
    layer.weight.refusal =
        fmt::format("is quantized ({}), but no config.json gives its bits and group_size", layer.arrays_text());
  } else {
    layer.weight.refusal =
        fmt::format("is {} with {} bits in groups of {} by config.json, which {}", scheme->mode, scheme->bits,
                    scheme->group, known ? "does not match its arrays: " + layer.arrays_text() : "is not supported");
  }
  return choices.size() == 1;
}

}  // namespace

std::vector<StoredTensor> join_mlx_layers(std::vector<StoredTensor>& tensors, const Json& config) {
  constexpr std::string_view kWeight = "weight";
  const Schemes schemes(config);
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : tensors) by_name[tensor.name] = &tensor;
  const auto find = [&](const std::string& name) { return by_name.contains(name) ? by_name[name] : nullptr; };

  std::set<const StoredTensor*> joined;
  for (StoredTensor& weight : tensors) {
    if (weight.type != "U32" || !weight.name.ends_with(kWeight)) continue;
    const std::string prefix = weight.name.substr(0, weight.name.size() - kWeight.size());
    const StoredTensor* scales = find(prefix + "scales");
    const StoredTensor* biases = find(prefix + "biases");
    if (scales == nullptr) {
      weight.refusal = fmt::format("is packed in U32, but {}scales is missing", prefix);
    } else if (resolve({weight, *scales, biases}, schemes.of(trimmed(prefix, ".")))) {
      joined.insert({scales, biases});
    }
  }
  std::vector<StoredTensor> kept;
  std::vector<StoredTensor> parts;
  for (StoredTensor& tensor : tensors) (joined.contains(&tensor) ? parts : kept).push_back(std::move(tensor));
  tensors = std::move(kept);
  return parts;
}

}  // namespace bitmill
