// From the tensors that a family read to those of the output: their names, and how the two kinds of file differ.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"
#include "convert/mixes.h"
#include "convert/outputs.h"
#include "quant/encode.h"

namespace bitmill::convert {
namespace {

using Found = Inventory::Tensor;

/// Each once, and with Q, K and V apart, which is the one form that every reader knows.
std::vector<Found> found_tensors(const Source& source) {
  std::vector<Found> all;
  std::set<std::pair<int64_t, std::string>> seen;
  for (const Found& tensor : source.inventory.tensors) {
    if (tensor.name.gguf.starts_with("/rope_freqs") || !seen.emplace(tensor.layer, tensor.name.hf).second) continue;
    if (!tensor.name.hf.starts_with("self_attn.qkv_proj.")) {
      all.push_back(tensor);
      continue;
    }
    const bool is_bias = tensor.shape.size() == 1;
    const auto& heads = source.inventory.attentions[source.family.kind == Kind::qwen_hybrid ? 0 : tensor.layer];
    const int64_t kv = heads.kv * heads.dim;
    Matrix whole = tensor.parts[0];
    if (is_bias) std::swap(whole.rows, whole.cols);
    int64_t first = 0;
    for (const auto& [role, rows] : {std::pair{'q', whole.rows - 2 * kv}, {'k', kv}, {'v', kv}}) {
      Found& part = all.emplace_back(tensor);
      part.name = Name{fmt::format("attn_{}", role), fmt::format("self_attn.{}_proj", role)};
      for (std::string* name : {&part.name.gguf, &part.name.hf}) *name += is_bias ? ".bias" : ".weight";
      part.shape[0] = rows;
      part.parts = {whole.row_range(std::exchange(first, first + rows), rows)};
      if (is_bias) std::swap(part.parts[0].rows, part.parts[0].cols);
    }
  }
  return all;
}

void reorder_first_axis(PlannedTensor& tensor, std::vector<int64_t> order) {
  (tensor.shape.size() == 1 ? tensor.column_order : tensor.row_order) = std::move(order);
}

/// Llama's GGUF files rotate neighbours, and its other files the two halves of a head. Reordering Q and K evens it out.
void pair_rotated_rows(const Source& source, PlannedTensor& tensor, bool to_gguf) {
  const int64_t dim = source.inventory.attentions[0].dim;
  const int64_t pairs = std::ssize(source.rotary(false)->frequencies);
  std::vector<int64_t> order(tensor.shape[0]);
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    const int64_t i = row % dim;
    const int64_t apart = i < 2 * pairs ? row - i + i % 2 * pairs + i / 2 : row;
    order[to_gguf ? row : apart] = to_gguf ? apart : row;
  }
  reorder_first_axis(tensor, std::move(order));
}

/// Safetensors keep together the value heads that share a key head; GGUF deals them out in turn.
void deal_value_heads(const Source& source, const std::string& name, PlannedTensor& tensor) {
  const int64_t heads = source.length_of("ssm_a");
  const int64_t key_heads = source.settings.count({"", "linear_num_key_heads"}, 16);
  const auto order_of = [&](int64_t length, int64_t head_width) {  // the value heads come last
    std::vector<int64_t> order(length);
    std::iota(order.begin(), order.end(), 0);
    const int64_t first = length - heads * head_width;
    for (int64_t i = 0; i < heads * head_width; ++i) {
      const int64_t head = i / head_width;
      order[first + i] =
          first + (head % key_heads * (heads / key_heads) + head / key_heads) * head_width + i % head_width;
    }
    return order;
  };
  const int64_t dim = source.length_of("ssm_norm.weight");
  if (name == "ssm_out.weight") {
    tensor.column_order = order_of(tensor.cols(), dim);
  } else if (name == "attn_qkv.weight" || name == "attn_gate.weight" || name == "ssm_conv1d.weight") {
    reorder_first_axis(tensor, order_of(tensor.shape[0], dim));
  } else if (name == "ssm_alpha.weight" || name == "ssm_beta.weight" || name == "ssm_a" || name == "ssm_dt.bias") {
    reorder_first_axis(tensor, order_of(heads, 1));
  }
}

/// As [outputs, inputs], and a filter as [channels, taps]. `norm_offset` is what the output's reader adds to a norm.
PlannedTensor plan(const Source& source, const Found& found, float norm_offset) {
  PlannedTensor tensor{.shape = found.shape, .format = found.parts[0].format, .parts = found.parts};
  const std::string& name = found.name.gguf;
  if (source.family.kind == Kind::gpt2 && found.layer >= 0 && tensor.shape.size() == 2 &&
      source.find("attn_qkv.weight", found.layer)->shape[0] == source.network.hidden) {
    tensor.transposed = true;
    std::ranges::reverse(tensor.shape);
  }
  if (name == "ssm_conv1d.weight") {
    std::erase(tensor.shape, 1);
    std::tie(tensor.parts[0].rows, tensor.parts[0].cols) = std::pair(tensor.shape[0], tensor.shape[1]);
  }
  if (const float change = found.norm_offset.value_or(norm_offset) - norm_offset; change != 0) {
    tensor.adjust = [change](float weight) { return weight + change; };
  }
  const bool to_gguf = source.job.target.mix != nullptr;
  if (source.family.kind == Kind::llama && source.settings.is_gguf() != to_gguf &&
      (name.starts_with("attn_q.") || name.starts_with("attn_k."))) {
    pair_rotated_rows(source, tensor, to_gguf);
  }
  return tensor;
}

std::string gguf_name(const Found& found) {
  std::string name = (found.layer >= 0 ? fmt::format("blk.{}.", found.layer) : "") + found.name.gguf;
  for (const auto& [old, usual] : {std::pair{".gamma", ".weight"}, {".beta", ".bias"}}) {  // from TensorFlow
    if (name.ends_with(old)) name.replace(name.rfind('.'), std::string::npos, usual);
  }
  return name;
}

std::string mlx_name(const Source& source, const Found& found) {
  const std::string root = source.family.kind == Kind::qwen_hybrid ? "language_model." : "";
  if (found.name.gguf.starts_with("output.")) return root + "lm_head" + found.name.gguf.substr(6);
  std::string name = found.name.hf;
  if (source.family.model_types[0] == "mixtral" && name.starts_with("mlp.")) name.replace(0, 3, "block_sparse_moe");
  const std::string layer = found.layer >= 0 ? fmt::format("{}.{}.", source.inventory.layers_name, found.layer) : "";
  return root + "model." + layer + name;
}

}  // namespace

std::vector<PlannedTensor> gguf_tensors(const Source& source) {
  std::vector<PlannedTensor> tensors;
  for (const Found& found : found_tensors(source)) {
    PlannedTensor& tensor = tensors.emplace_back(plan(source, found, 0));
    const std::string& name = found.name.gguf;
    tensor.name = gguf_name(found);
    if (source.family.kind == Kind::qwen_hybrid) deal_value_heads(source, name, tensor);
    if (name == "ssm_a") tensor.adjust = [](float logarithm) { return -std::exp(logarithm); };
    if (name == "per_layer_token_embd.weight") tensor.shape[0] = tensor.parts[0].rows = source.network.vocab;
    // llama.cpp's operations other than matmul take only F32.
    if (stays_float(tensor.name, tensor.rows()) && name != "per_layer_model_proj.weight")
      tensor.format = find_format("F32");
  }
  return tensors;
}

std::vector<PlannedTensor> mlx_tensors(const Source& source) {
  // MLX computes in the type of the floats that it is given, so all have one. Gemma's activations overflow f16.
  const Format* floats = source.find("token_embd.weight")->parts[0].format;
  if (source.family.gguf.starts_with("gemma") && floats->name == "F16") floats = find_format("BF16");
  const Target& target = source.job.target;
  const Format& wanted = *find_mlx_affine_format(target.bits, target.group, floats->code.encoding);
  std::vector<PlannedTensor> tensors;
  for (const Found& found : found_tensors(source)) {
    PlannedTensor& tensor = tensors.emplace_back(plan(source, found, source.family.kind == Kind::gemma3 ? 1 : 0));
    const std::string& name = found.name.gguf;
    tensor.name = mlx_name(source, found);
    const Format* fitting = stays_float(name, tensor.rows()) ? nullptr : fitting_format(wanted, tensor.cols());
    tensor.format = fitting != nullptr ? fitting : name == "ssm_a" ? tensor.format : floats;
    if (name == "ssm_conv1d.weight") tensor.shape.push_back(1);
  }
  return tensors;
}

}  // namespace bitmill::convert
