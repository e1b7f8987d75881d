#include "io/adapter.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "io/checkpoint.h"

namespace bitmill {
namespace {

/// Variants that compute something else, and need not show in the tensors' names.
constexpr const char* kOtherMethods[] = {"use_dora",          "use_qalora",   "use_bdlora",  "alora_invocation_tokens",
                                         "layer_replication", "arrow_config", "kasa_config", "target_parameters"};
/// The other ways to start training also change the model's own weights.
constexpr std::string_view kPlainInitialisations[] = {"gaussian", "eva", "orthogonal"};

using Scale = std::function<double(const std::string& module, int64_t rank)>;

bool is_set(const OrderedJson& config, const char* key) {
  return config.contains(key) && config[key] != false && !config[key].empty();
}

/// PEFT takes a key as a regular expression for the end of a name. In the files that it writes they are plain names.
bool names_module(std::string key, const std::string& module, const std::string& source) {
  const bool whole = key.starts_with('^');
  if (key.find_first_of("^$*+?|()[]{}", whole ? 1 : 0) != std::string::npos) {
    fail(ErrorKind::unsupported, "{}: alpha_pattern has the expression {}; list the modules by name", source, key);
  }
  std::erase_if(key, [](char c) { return c == '^' || c == '\\'; });
  return module == key || (!whole && module.ends_with("." + key));
}

Scale read_peft_config(const std::filesystem::path& file) {
  const std::string source = file.string();
  const OrderedJson config = parse_ordered_json(read_text_file(file), source);
  if (const std::string type = config.value("peft_type", "LORA"); type != "LORA") {
    fail(ErrorKind::unsupported, "{}: peft_type is {}; only LORA is supported", source, type);
  }
  for (const char* key : kOtherMethods) {
    if (!is_set(config, key)) continue;
    fail(ErrorKind::unsupported, "{}: {} is not supported; merge the adapter into its model", source, key);
  }
  const OrderedJson start = config.value("init_lora_weights", OrderedJson());
  if (start.is_string() && std::ranges::count(kPlainInitialisations, start.get<std::string>()) == 0) {
    fail(ErrorKind::unsupported,
         "{}: with init_lora_weights {}, it fits only the weights that this left; save it as a plain LoRA", source,
         start.dump());
  }
  return [=](const std::string& module, int64_t rank) {
    const auto size = static_cast<double>(rank);
    const double divisor = is_set(config, "use_rslora") ? std::sqrt(size) : size;
    if (is_set(config, "alpha_pattern")) {
      for (const auto& entry : config["alpha_pattern"].items()) {
        if (names_module(entry.key(), module, source)) return entry.value().get<double>() / divisor;
      }
    }
    return config.value("lora_alpha", 8.0) / divisor;
  };
}

Scale read_gguf_settings(const GgufMetadata& metadata, Adapter& adapter) {
  adapter.architecture = metadata.string("general.architecture").value_or("");
  if (metadata.string("adapter.type") != "lora" || adapter.architecture.empty()) {
    fail(ErrorKind::bad_file, "{} is not a LoRA adapter: it lacks adapter.type or general.architecture",
         adapter.source);
  }
  if (metadata.contains("adapter.alora.invocation_tokens")) {
    fail(ErrorKind::unsupported, "{}: an activated LoRA (adapter.alora) is not supported", adapter.source);
  }
  return [alpha = metadata.real("adapter.lora.alpha").value_or(0)](const std::string& /*module*/, int64_t rank) {
    return alpha != 0 ? alpha / static_cast<double>(rank) : 1;
  };
}

LowRankUpdate read_update(const StoredTensor& a, const StoredTensor& b, double scale, const std::string& source) {
  LowRankUpdate update{a.shape[0], a.shape[1], b.shape[0], a.to_floats(), b.to_floats()};
  for (float& value : update.b) value = static_cast<float>(std::clamp(value * scale, -0x1p100, 0x1p100));
  const auto is_sane = [](float value) { return std::abs(value) < 0x1p50F; };
  if (!std::ranges::all_of(update.a, is_sane) || !std::ranges::all_of(update.b, is_sane)) {
    fail(ErrorKind::bad_file, "{}: {} or {} holds NaN, infinite or enormous values", source, a.name, b.name);
  }
  return update;
}

void read_updates(const Checkpoint& file, const Scale& scale, Adapter& adapter) {
  const bool is_gguf = file.kind() == CheckpointKind::gguf;
  const std::string a_suffix = is_gguf ? ".weight.lora_a" : ".lora_A.weight";
  const std::string b_suffix = is_gguf ? ".weight.lora_b" : ".lora_B.weight";
  int64_t unclaimed = 0;
  for (const MappedFile* mapped : file.files()) unclaimed += std::ssize(mapped->text());
  for (const StoredTensor& listed : file.tensors()) {
    unclaimed -= listed.bytes;
    if (unclaimed < 0) fail(ErrorKind::bad_file, "{} is corrupt: its tensors share their bytes", adapter.source);
    if (!listed.name.ends_with(a_suffix) && !listed.name.ends_with(b_suffix)) {
      fail(ErrorKind::unsupported, "{}: {} is not half of a low-rank update; merge the adapter into its model",
           adapter.source, listed.name);
    }
    std::string module = listed.name.substr(0, listed.name.size() - a_suffix.size());
    const StoredTensor& a = file.tensor(module + a_suffix);
    const StoredTensor& b = file.tensor(module + b_suffix);
    if (listed.name != a.name) continue;
    if (a.shape.size() != 2 || b.shape.size() != 2 || a.shape[0] != b.shape[1] || a.shape[0] < 1 ||
        a.shape[0] > kMaxAdapterRank) {
      fail(ErrorKind::unsupported, "{}: {} has halves of {} and {}; they must be two matrices of one rank, up to {}",
           adapter.source, module, a.shape_text(), b.shape_text(), kMaxAdapterRank);
    }
    if (!is_gguf && (!a.matrix.format->is_dense() || !b.matrix.format->is_dense())) {
      fail(ErrorKind::unsupported, "{}: {} is quantized; a PEFT adapter must be of floats", adapter.source, module);
    }
    if (constexpr std::string_view kWrapper = "base_model.model."; module.starts_with(kWrapper)) {
      module.erase(0, kWrapper.size());
    }
    adapter.updates[module] = read_update(a, b, scale(module, a.shape[0]), adapter.source);
  }
  if (adapter.updates.empty()) fail(ErrorKind::bad_file, "{} holds no adapter's weights", adapter.source);
}

}  // namespace

Adapter read_adapter(const std::filesystem::path& path) {
  Adapter adapter{path.string()};
  std::error_code ignored;
  const bool is_peft_folder = std::filesystem::exists(path / "adapter_config.json", ignored);
  const Checkpoint file(is_peft_folder ? path / "adapter_model.safetensors" : path);
  const std::filesystem::path config = file.folder() / "adapter_config.json";
  if (file.kind() != CheckpointKind::gguf && !std::filesystem::exists(config, ignored)) {
    fail(ErrorKind::bad_file, "{} is not an adapter: there is no adapter_config.json", adapter.source);
  }
  reading_json(config.string(), [&] {
    const Scale scale =
        file.kind() == CheckpointKind::gguf ? read_gguf_settings(file.metadata(), adapter) : read_peft_config(config);
    file.reading([&] { read_updates(file, scale, adapter); });
  });
  return adapter;
}

}  // namespace bitmill
