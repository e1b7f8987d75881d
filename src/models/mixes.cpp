#include "models/mixes.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "models/builder.h"
#include "models/mtp_head.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

// clang-format off
constexpr Mix kMixes[] = {
    {"Q2_K", 10, "Q2_K"},
    {"Q3_K_S", 11, "Q3_K"}, {"Q3_K_M", 12, "Q3_K"}, {"Q3_K_L", 13, "Q3_K"},
    {"IQ3_S", 26, "IQ3_S"}, {"IQ3_M", 27, "IQ3_S"}, {"IQ4_XS", 30, "IQ4_XS"}, {"IQ4_NL", 25, "IQ4_NL"},
    {"Q4_0", 2, "Q4_0"}, {"Q4_1", 3, "Q4_1"}, {"Q4_K_S", 14, "Q4_K"}, {"Q4_K_M", 15, "Q4_K"},
    {"Q5_0", 8, "Q5_0"}, {"Q5_1", 9, "Q5_1"}, {"Q5_K_S", 16, "Q5_K"}, {"Q5_K_M", 17, "Q5_K"},
    {"Q6_K", 18, "Q6_K"}, {"Q8_0", 7, "Q8_0"},
    {"F16", 1, "F16"}, {"BF16", 32, "BF16"}, {"F32", 0, "F32"},
};

/// Parts of names, for any architecture.
constexpr std::string_view kAlwaysFloat[] = {
    "_norm.weight", "position_embd", "token_types.", "attn_rel_b.", "ffn_gate_inp.", "ffn_router_", "engram_gate.",
    "per_layer_model_proj", "altup", "laurel", "indexer.", "hc_",
    "conv1d", "shortconv.conv.", "conv2d_spatial.", "conv_dw", "cca_conv_grp",
    "time_mix_first.", "time_mix_lerp", "time_mix_decay_w", "time_mix_w0.", "time_mix_w1.", "time_mix_w2.",
    "time_mix_v0.", "time_mix_v1.", "time_mix_v2.", "time_mix_a0.", "time_mix_a1.", "time_mix_a2.",
    "time_mix_g1.", "time_mix_g2.",
    "pos_embd", ".rel_pos", ".patch_embd", ".patch_merger", "sam.neck.", "sam.net_", "codebook", "code_embd",
};
// clang-format on

enum Role { kOther, kValue, kKey, kAttentionOutput, kDown };

constexpr std::pair<std::string_view, Role> kRoles[] = {
    {"attn_v.weight", kValue},    {"attn_qkv.weight", kValue}, {"attn_qkv_gate.weight", kValue},
    {"attn_kv_b.weight", kValue}, {"attn_k.weight", kKey},     {"attn_output.weight", kAttentionOutput},
    {"ffn_down", kDown}};

struct MixedTensor {
  std::string name;
  int64_t rows = 0;
  int64_t cols = 0;
};

/// What the choices depend on.
struct MixContext {
  int64_t layers = 0;
  int64_t queries_per_kv_head = 0;
  int64_t experts = 0;
  bool has_importance = false;
  std::vector<MixedTensor> tensors;
};

/// A tensor is number `index` of `count` with its role.
struct Place {
  int64_t index;
  int64_t count;
  const MixContext& model;
};

bool always(const Place&) { return true; }
template <int N>
bool first(const Place& p) {
  return p.index < N;
}
template <int N>
bool first_part(const Place& p) {
  return p.index < p.count / N;
}
/// The first and last eighths, and every third layer between them.
bool favoured(const Place& p) {
  return first_part<8>(p) || p.index >= 7 * p.count / 8 || (p.index - p.count / 8) % 3 == 2;
}
/// These three make K and V so small a share of the model that more bits cost little.
bool few_kv_heads(const Place& p) { return p.model.queries_per_kv_head >= 4; }
bool seventy_billion(const Place& p) { return p.model.layers == 80 && p.model.queries_per_kv_head > 1; }
bool eight_experts(const Place& p) { return p.model.experts == 8; }
bool favoured_of_eight_experts(const Place& p) { return favoured(p) && eight_experts(p); }
template <bool HasImportance>
bool first_eighth_if(const Place& p) {
  return first_part<8>(p) && p.model.has_importance == HasImportance;
}

struct Rule {
  Role role;
  std::string_view mixes;  // empty: all
  bool (*applies)(const Place&);
  std::string_view format;
};

/// The last that applies wins.
constexpr Rule kRules[] = {
    {kValue, "Q2_K", always, "Q3_K"},
    {kValue, "Q2_K", few_kv_heads, "Q4_K"},
    {kValue, "Q3_K_M", always, "Q4_K"},
    {kValue, "Q3_K_M", first<2>, "Q5_K"},
    {kValue, "Q3_K_L", always, "Q5_K"},
    {kValue, "IQ3_S", few_kv_heads, "Q4_K"},
    {kValue, "IQ3_M", always, "Q4_K"},
    {kValue, "IQ4_XS IQ4_NL", few_kv_heads, "Q5_K"},
    {kValue, "Q4_K_S", first<4>, "Q5_K"},
    {kValue, "Q2_K Q3_K_S Q3_K_M IQ3_S IQ3_M Q4_K_S Q4_K_M", seventy_billion, "Q5_K"},
    {kValue, "Q4_K_M Q5_K_M", favoured, "Q6_K"},
    {kValue, "", eight_experts, "Q8_0"},
    {kKey, "", eight_experts, "Q8_0"},
    {kAttentionOutput, "Q2_K", always, "Q3_K"},
    {kAttentionOutput, "Q3_K_M IQ3_M", always, "Q4_K"},
    {kAttentionOutput, "Q3_K_L", always, "Q5_K"},
    {kAttentionOutput, "Q3_K_L", eight_experts, "Q3_K"},
    {kAttentionOutput, "Q2_K Q3_K_S Q3_K_M IQ3_S IQ3_M IQ4_XS IQ4_NL Q4_K_S Q4_K_M", eight_experts, "Q5_K"},
    {kDown, "Q2_K", always, "Q3_K"},
    {kDown, "Q3_K_M", always, "Q4_K"},
    {kDown, "Q3_K_M", first_part<16>, "Q5_K"},
    {kDown, "Q3_K_L", always, "Q5_K"},
    {kDown, "IQ3_M", first_part<8>, "Q4_K"},
    {kDown, "IQ3_M", favoured_of_eight_experts, "Q4_K"},
    {kDown, "IQ4_XS IQ4_NL", first_eighth_if<false>, "Q5_K"},
    {kDown, "Q4_0", first_eighth_if<true>, "Q4_1"},
    {kDown, "Q5_0", first_eighth_if<true>, "Q5_1"},
    {kDown, "Q4_K_S", first_part<8>, "Q5_K"},
    {kDown, "Q4_K_M Q5_K_M", favoured, "Q6_K"},
};

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

Role role_of(const MixedTensor& tensor) {
  for (const auto& [part, role] : kRoles) {
    if (holds(tensor.name, part)) return role;
  }
  return kOther;
}

template <class Count>
MixContext context_from(const Count& count) {
  const int64_t queries = count("attention.head_count");
  const int64_t kv = count("attention.head_count_kv");
  return {count("block_count"), kv > 0 ? queries / kv : 1, count("expert_count")};
}

/// A GGUF file may be of any architecture. A folder's tensors get their GGUF names from its family.
MixContext context_of(const Checkpoint& checkpoint) {
  if (checkpoint.kind() != CheckpointKind::gguf) {
    Builder model(checkpoint, {});
    MixContext context = context_from([&](const char* key) { return model.inventory().count(key); });
    std::vector<Inventory::Tensor> tensors = mtp_head_tensors(checkpoint);
    context.layers += tensors.empty() ? 0 : 1;
    tensors.insert(tensors.end(), model.inventory().tensors.begin(), model.inventory().tensors.end());
    for (const Inventory::Tensor& tensor : tensors) {
      const int64_t rows = tensor.parts[0].rows * std::ssize(tensor.parts);
      context.tensors.push_back({tensor.gguf_name(), rows, tensor.shape.back()});
    }
    return context;
  }
  const GgufMetadata& metadata = checkpoint.metadata();
  MixContext context = context_from([&](const char* key) {
    const auto values =
        metadata.integers(fmt::format("{}.{}", metadata.string("general.architecture").value_or(""), key));
    return values.empty() ? 0 : std::clamp<int64_t>(values[0], 0, INT32_MAX);
  });
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (tensor.matrix.format != nullptr)
      context.tensors.push_back({tensor.name, tensor.matrix.rows, tensor.matrix.cols});
  }
  return context;
}

/// For rows that do not hold whole blocks.
const Format* fitting(std::string_view name, int64_t cols) {
  if ((name == "Q2_K" || name == "Q3_K") && cols % find_format(name)->block != 0) name = "Q4_0";
  const Format* format = fitting_format(*find_format(name), cols);
  return format != nullptr ? format : find_format("F16");
}

}  // namespace

const Mix* find_mix(std::string_view name) {
  for (const Mix& mix : kMixes) {
    if (lowercase(mix.name) == lowercase(name) || lowercase(mix.name) == lowercase(name) + "_m") return &mix;
  }
  return nullptr;
}

std::string mix_names() {
  std::string names;
  for (const Mix& mix : kMixes) names.append(names.empty() ? "" : ", ").append(mix.name);
  return names;
}

bool stays_float(std::string_view name, int64_t rows) {
  return rows <= 1 || !name.ends_with("weight") ||
         std::ranges::any_of(kAlwaysFloat, [&](std::string_view part) { return holds(name, part); });
}

int64_t layer_of(std::string_view gguf_name) {
  int64_t layer = -1;
  if (gguf_name.starts_with("blk.")) std::from_chars(gguf_name.data() + 4, gguf_name.data() + gguf_name.size(), layer);
  return layer;
}

MixPlan plan_mix(const Mix& mix, const Checkpoint& checkpoint, bool has_importance) {
  MixContext context = context_of(checkpoint);
  context.has_importance = has_importance;
  std::vector<MixedTensor>& tensors = context.tensors;
  std::ranges::sort(tensors, {},
                    [](const MixedTensor& t) { return std::pair(layer_of(t.name), std::string_view(t.name)); });
  const bool tied = std::ranges::count(tensors, "output.weight", &MixedTensor::name) == 0;
  const int64_t values = std::ranges::count(tensors, kValue, role_of);
  const Format& main = *find_format(mix.main);
  int64_t earlier_values = 0;
  MixPlan plan;
  for (const MixedTensor& tensor : tensors) {
    if (stays_float(tensor.name, tensor.rows)) continue;
    const Role role = role_of(tensor);
    // Layers without attention of their own have no V, so V is counted among its like.
    const Place place = role == kValue ? Place{earlier_values++, values, context}
                                       : Place{layer_of(tensor.name), context.layers, context};
    std::string_view name = mix.main;
    for (const Rule& rule : kRules) {
      const bool covers = rule.mixes.empty() || holds(rule.mixes, mix.name);
      if (rule.role == role && covers && rule.applies(place)) name = rule.format;
    }
    const bool is_table = tensor.name == "token_embd.weight" || tensor.name == "per_layer_token_embd.weight";
    if (tensor.name == "output.weight" || (tied && is_table)) name = mix.main == "Q8_0" ? "Q8_0" : "Q6_K";
    plan[tensor.name] = main.is_dense() ? &main : fitting(name, tensor.cols);
  }
  return plan;
}

}  // namespace bitmill
