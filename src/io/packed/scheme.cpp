#include "io/packed/scheme.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/error.h"
#include "base/strings.h"
#include "io/json_number.h"
#include "io/limits.h"

namespace bitmill::packed {
namespace {

constexpr int64_t kMostGroupings = 64;

class SchemeReader {
 public:
  explicit SchemeReader(const Json& section) : section_(section) {}

  Scheme read() {
    scheme_.is_declared = true;
    const std::string method = word(section_, "quant_method");
    if (method == "gptq") {
      const std::string format =
          allow("checkpoint_format", {"", "gptq", "gptq_v2"}) + allow("format", {"", "gptq", "gptq_v2"});
      scheme_.qweight = format.ends_with("v2") ? Qweight::gptq : Qweight::gptq_zero_less_one;
      scheme_.reorders_columns = is_set(section_, "desc_act") && !is_set(section_, "static_groups");
    } else if (method == "awq") {
      for (const char* key : {"version", "checkpoint_format", "format"}) allow(key, {"", "gemm"});
      scheme_.qweight = Qweight::awq;
    } else if (method == "auto-round") {
      read_auto_round();
    } else if (method == "compressed-tensors") {
      read_compressed_tensors();
    } else if (method == "fp8") {
      const std::string activations = word(section_, "activation_scheme");
      scheme_.e4m3_activations = activations == "dynamic" || activations == "static";
    } else if (method == "modelopt") {
      const std::string algorithm = word(section_, "quant_algo");
      scheme_.e4m3_activations = algorithm == "fp8" || algorithm == "fp8_per_channel_per_token";
    } else if (method != "mxfp4") {
      refuse(fmt::format("is quantized by {}, which is not supported", section_["quant_method"].dump()));
    }
    for (const char* key : {"transform_config", "rotation", "rotation_config", "spinquant_config", "hadamard_config"}) {
      if (is_set(section_, key))
        refuse(fmt::format("expects its input to be rotated ({}), which is not supported", key));
    }
    read_grouping(section_);
    read_block(section_, "weight_block_size");
    return scheme_;
  }

 private:
  static bool is_set(const Json& object, const char* key) {
    return object.contains(key) && !object[key].empty() && object[key] != false;
  }

  static std::string word(const Json& object, const char* key) {
    return is_set(object, key) ? lowercase(object[key].get<std::string>()) : "";
  }

  void refuse(std::string why) {
    if (scheme_.refusal.empty()) scheme_.refusal = std::move(why);
  }

  std::string allow(const char* key, std::initializer_list<std::string_view> known, const Json* object = nullptr) {
    std::string value = word(object != nullptr ? *object : section_, key);
    if (std::ranges::count(known, value) == 0) {
      refuse(fmt::format("is quantized by {} with the {} \"{}\", which is not supported",
                         section_["quant_method"].dump(), key, value));
    }
    return value;
  }

  void read_block(const Json& object, const char* key) {
    if (!is_set(object, key)) return;
    scheme_.block_rows = std::clamp<int64_t>(whole_number(object[key].at(0)), 1, limits::kElements);
    scheme_.block_cols = std::clamp<int64_t>(whole_number(object[key].at(1)), 1, limits::kElements);
  }

  void read_grouping(const Json& object) {
    const auto number = [&](const char* key) {
      const bool is_stated = is_set(object, key) && object[key].is_number();
      return is_stated ? std::clamp<int64_t>(whole_number(object[key]), 0, limits::kElements) : 0;
    };
    const Scheme::Grouping grouping{number("num_bits"), number("group_size")};
    if (std::ranges::count(scheme_.groupings, grouping) > 0) return;
    if (std::ssize(scheme_.groupings) < kMostGroupings) return scheme_.groupings.push_back(grouping);
    refuse(fmt::format("is quantized in more than {} kinds of groups", kMostGroupings));
  }

  void read_auto_round() {
    const std::string format =
        allow("packing_format", {"", "auto", "auto_round", "auto_round:gptqmodel", "auto_round:gptq",
                                 "auto_round:auto_gptq", "auto_round:awq", "auto_round:auto_awq",
                                 "auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"});
    const bool as_gptq = format.ends_with("gptq") || !format.starts_with("auto_round");
    scheme_.qweight = format.ends_with("awq") ? Qweight::awq : as_gptq ? Qweight::gptq_zero_less_one : Qweight::gptq;
    scheme_.e4m3_activations = format.starts_with("auto_round:fp8") && section_.value("act_bits", Json()) == 8;
    const auto allow_type_of = [&](const Json& object) {
      const std::string type = word(object, "data_type");
      // These have the arrays of MXFP4 or NVFP4, and another meaning.
      if (type.starts_with("mx_int") || type.starts_with("nvfp4_v2")) allow("data_type", {}, &object);
    };
    allow_type_of(section_);
    if (is_set(section_, "extra_config")) std::ranges::for_each(section_["extra_config"], allow_type_of);
  }

  void read_compressed_tensors() {
    const auto allow_format_of = [&](const Json& object) {
      allow("format",
            {"", "dense", "mixed-precision", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
             "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"},
            &object);
    };
    allow_format_of(section_);
    if (!is_set(section_, "config_groups")) return;
    const auto is_fp8 = [](const Json& group, const char* key) {
      return is_set(group, key) && word(group[key], "type") == "float" && is_set(group[key], "num_bits") &&
             group[key]["num_bits"] == 8;
    };
    scheme_.e4m3_activations = true;
    scheme_.reorders_columns = true;
    for (const Json& group : section_["config_groups"]) {
      if (is_fp8(group, "weights") && !is_fp8(group, "input_activations")) scheme_.e4m3_activations = false;
      allow_format_of(group);
      if (!is_set(group, "weights")) continue;
      read_block(group["weights"], "block_structure");
      read_grouping(group["weights"]);
      const Json order = group["weights"].value("actorder", Json());
      if (order != "group" && order != "dynamic" && order != true) scheme_.reorders_columns = false;
    }
  }

  const Json& section_;
  Scheme scheme_;
};

}  // namespace

Scheme read_scheme(const Json& config) {
  Scheme scheme;
  // mlx-lm keeps the section of the model that it converted, beside its own.
  if (config.contains("quantization")) return scheme;
  const Json& holder =
      config.contains("quantization_config") || !config.contains("text_config") ? config : config["text_config"];
  const auto section = holder.find("quantization_config");
  if (section == holder.end() || !section->contains("quant_method")) return scheme;
  reading_json("the quantization_config in config.json", [&] { scheme = SchemeReader(*section).read(); });
  return scheme;
}

}  // namespace bitmill::packed
