#include "convert/source.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "models/blocks.h"

namespace bitmill::convert {
namespace {

const std::vector<Family>& families() {
  using enum Kind;
  static const std::vector<Family> table = {
      {llama, "llama", {"llama"}, "LlamaForCausalLM", true},
      {llama, "llama", {"mistral"}, "MistralForCausalLM"},
      {llama, "llama", {"mixtral"}, "MixtralForCausalLM", true},
      {qwen, "qwen2", {"qwen2"}, "Qwen2ForCausalLM", true},
      {qwen, "qwen3", {"qwen3"}, "Qwen3ForCausalLM", true},
      {qwen, "qwen3moe", {"qwen3_moe"}, "Qwen3MoeForCausalLM", true},
      {qwen_hybrid, "qwen35", {"qwen3_5", "qwen3_5_text"}, "Qwen3_5ForCausalLM"},
      {qwen_hybrid, "qwen35moe", {"qwen3_5_moe", "qwen3_5_moe_text"}, "Qwen3_5MoeForCausalLM"},
      {gemma3, "gemma3", {"gemma3_text", "gemma3"}, "Gemma3ForCausalLM", true},
      {gemma4, "gemma4", {"gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"}, "Gemma4ForCausalLM"},
      {gpt2, "gpt2", {"gpt2"}, "GPT2LMHeadModel", true},
      {bert, "bert", {"bert"}},
  };
  return table;
}

const char* kind_of(const Job& job) { return job.target.mix != nullptr ? "GGUF" : "MLX"; }

const Family& find_family(const Checkpoint& checkpoint, const Settings& settings, const Job& job) {
  // GGUF files call Mixtral "llama" too.
  const bool has_experts = settings.is_gguf() && settings.integer({"expert_count", ""}).value_or(0) > 0;
  std::set<std::string_view> known;
  for (const Family& family : families()) {
    if (job.target.mix == nullptr && (settings.is_gguf() ? !family.mlx_from_gguf : family.python_class.empty()))
      continue;
    for (const std::string_view name : settings.is_gguf() ? std::vector{family.gguf} : family.model_types) {
      if (name == settings.architecture() && !(has_experts && family.model_types[0] == "llama")) return family;
      known.insert(name);
    }
  }
  std::string names;
  for (const std::string_view name : known) names.append(names.empty() ? "" : ", ").append(name);
  fail(ErrorKind::unsupported, "{}: the architecture '{}' cannot be converted from {} to {}; these can: {}",
       checkpoint.path().string(), settings.architecture(), settings.is_gguf() ? "GGUF" : "safetensors", kind_of(job),
       names);
}

/// A layer's unknown tensor is an error. Outside the layers lie vision towers and heads for other tasks.
void note_unused_tensors(const Source& source) {
  std::set<const std::byte*> used;
  for (const Inventory::Tensor& tensor : source.inventory.tensors) {
    for (const Matrix& part : tensor.parts) used.insert(part.streams[0]);
  }
  std::vector<std::string_view> unused;
  for (const StoredTensor& tensor : source.checkpoint.tensors()) {
    const bool is_weight = tensor.name.ends_with(".weight") && !tensor.name.ends_with("lm_head.weight");
    if (is_weight && !used.contains(tensor.matrix.streams[0])) unused.push_back(tensor.name);
  }
  if (unused.empty()) return;
  source.job.note(fmt::format("left out what the text model does not use: {}{}", unused[0],
                              unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : ""));
}

}  // namespace

Source::Source(const Checkpoint& opened, const Job& asked)
    : checkpoint(opened),
      job(asked),
      settings(opened),
      family(find_family(opened, settings, asked)),
      network(describe_network(opened, nullptr)) {
  note_unused_tensors(*this);
}

const Inventory::Tensor* Source::find(std::string_view name, std::optional<int64_t> layer) const {
  for (const Inventory::Tensor& tensor : inventory.tensors) {
    if (tensor.layer == layer.value_or(tensor.layer) && tensor.name.gguf == name) return &tensor;
  }
  return nullptr;
}

int64_t Source::length_of(std::string_view name) const { return has(name) ? find(name)->shape[0] : 0; }

std::vector<int64_t> Source::mlp_widths() const {
  std::vector<int64_t> widths(inventory.layers);
  for (const Inventory::Tensor& tensor : inventory.tensors) {
    // Either way round, since GPT-2's are transposed.
    if (tensor.name.gguf == "ffn_up.weight") widths[tensor.layer] = tensor.shape[0] * tensor.shape[1] / network.hidden;
  }
  return widths;
}

int64_t Source::experts_used() const {
  return settings.count({"expert_used_count", family.kind == Kind::gemma4 ? "top_k_experts" : "num_experts_per_tok"});
}

double Source::layer_norm_eps() const {
  const bool is_bert = family.kind == Kind::bert;
  const Name key{"attention.layer_norm_epsilon", is_bert ? "layer_norm_eps" : "layer_norm_epsilon"};
  return settings.real(key).value_or(is_bert ? 1e-12 : 1e-5);
}

std::optional<std::string> Source::unusual_activation() const {
  const bool is_gemma = family.kind == Kind::gemma3 || family.kind == Kind::gemma4;
  const bool is_gpt2 = family.kind == Kind::gpt2;
  const char* key = is_gemma ? "hidden_activation" : is_gpt2 ? "activation_function" : "hidden_act";
  const Activation usual = family.kind == Kind::bert ? Activation::gelu_erf
                           : is_gemma || is_gpt2     ? Activation::gelu_tanh
                                                     : Activation::silu;
  if (read_activation(settings, key, usual) == usual) return {};
  return fmt::format("{} '{}'", key, *settings.string({"", key}));
}

const Inventory::Attention* Source::attention(bool sliding) const {
  const auto found =
      std::ranges::find(inventory.attentions, sliding, [](const auto& layer) { return layer.window > 0; });
  return found != inventory.attentions.end() ? &*found : nullptr;
}

const Inventory::Rotary* Source::rotary(bool sliding) const {
  const auto found = std::ranges::find(inventory.rotaries, sliding, &Inventory::Rotary::sliding);
  return found != inventory.rotaries.end() ? &*found : nullptr;
}

std::vector<bool> Source::local_layers() const {
  std::vector<bool> local(inventory.layers);
  for (int64_t i = 0; i < inventory.layers; ++i) {
    local[i] = family.kind == Kind::qwen_hybrid ? find("ssm_a", i) != nullptr : inventory.attentions[i].window > 0;
  }
  return local;
}

std::optional<int64_t> Source::global_period() const {
  const std::vector<bool> local = local_layers();
  const int64_t period = std::find(local.begin(), local.end(), false) - local.begin() + 1;
  for (int64_t i = 0; i < inventory.layers; ++i) {
    if (local[i] == ((i + 1) % period == 0)) return {};
  }
  return period;
}

bool Source::has_tokenizer_files() const {
  const auto names = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"};
  std::error_code ignored;
  return std::ranges::any_of(names, [&](const char* name) { return exists(checkpoint.folder() / name, ignored); });
}

void Source::refuse(const std::string& reason) const {
  fail(ErrorKind::unsupported, "{} cannot be written as {}: {}", checkpoint.path().string(), kind_of(job), reason);
}

std::vector<float> divisors_of(const Inventory::Rotary& rotary) {
  std::vector<float> divisors;
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  for (const double frequency : rotary.frequencies) {
    const double plain = std::pow(rotary.base, -static_cast<double>(divisors.size()) / pairs);
    divisors.push_back(static_cast<float>(frequency > 0 ? std::min(plain / frequency, 1e30) : 1e30));
  }
  return divisors;
}

}  // namespace bitmill::convert
