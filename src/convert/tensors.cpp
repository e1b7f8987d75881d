// From the tensors that a family read to those of the output: their names, and the rewrites of the family's table.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "convert/outputs.h"
#include "models/mixes.h"
#include "models/reorder.h"
#include "quant/encode.h"

namespace bitmill::convert {
namespace {

/// Undoes the rewrites that only the source has, and makes those that only the output has.
PlannedTensor plan(const Source& source, const Inventory::Tensor& found) {
  const auto wanted = [&](Change change) { return source.family.rewrites_in(source.target, change, found.name); };
  const auto differs = [&](Change change) { return wanted(change) != source.model.is_rewritten(change, found.name); };
  PlannedTensor tensor{.shape = found.shape, .format = found.parts[0].format, .parts = found.parts};
  tensor.transposed = differs(Change::transposed);
  if (differs(Change::less_one)) {
    tensor.adjust = [addend = wanted(Change::less_one) ? -1.0F : 1.0F](float value) { return value + addend; };
  }
  if (differs(Change::log_of_negated)) {
    tensor.adjust = [to_log = wanted(Change::log_of_negated)](float v) { return to_log ? std::log(-v) : -std::exp(v); };
  }
  for (const Change change : {Change::paired_rows, Change::dealt_rows, Change::dealt_columns}) {
    if (!differs(change)) continue;
    const bool of_columns = change == Change::dealt_columns || found.shape.size() == 1;
    const int64_t length = of_columns ? found.shape.back() : found.shape[0];
    (of_columns ? tensor.column_order : tensor.row_order) =
        order_after(change, !wanted(change), source.inventory, length);
  }
  if (wanted(Change::trailing_axis)) tensor.shape.push_back(1);
  return tensor;
}

}  // namespace

std::vector<PlannedTensor> gguf_tensors(const Source& source) {
  const Format* f32 = find_format("F32");
  std::vector<PlannedTensor> tensors;
  for (const Inventory::Tensor& found : source.inventory.tensors) {
    PlannedTensor& tensor = tensors.emplace_back(plan(source, found));
    tensor.name = found.gguf_name();
    // llama.cpp wants a row for each token and no more, and its operations other than matmul take only F32.
    if (found.name.ends_with("token_embd.weight")) tensor.shape[0] = tensor.parts[0].rows = source.network.vocab;
    if (stays_float(tensor.name, tensor.rows()) && found.name != "per_layer_model_proj.weight") tensor.format = f32;
  }
  for (const auto& [name, values] : source.inventory.gguf_tensors) {
    const auto kept = std::make_shared<const std::vector<float>>(values);
    const Matrix row{f32, 1, std::ssize(values), {reinterpret_cast<const std::byte*>(kept->data())}};
    tensors.push_back({.name = name, .shape = {row.cols}, .format = f32, .parts = {row}, .values = kept});
  }
  return tensors;
}

std::vector<PlannedTensor> mlx_tensors(const Source& source) {
  // MLX computes in the type of the floats that it is given, so all have one: the embedding's.
  const Format* floats = source.inventory.tensors[0].parts[0].format;
  if (source.family.mlx.overflows_f16 && floats->name == "F16") floats = find_format("BF16");
  const Target& target = source.job.target;
  const Format& wanted = *find_mlx_affine_format(target.bits, target.group, floats->code.encoding);
  std::vector<PlannedTensor> tensors;
  for (const Inventory::Tensor& found : source.inventory.tensors) {
    const std::vector<std::string> names = source.family.hf_names(found.name);
    if (names.empty()) continue;  // config.json says it
    PlannedTensor& tensor = tensors.emplace_back(plan(source, found));
    const std::string layer =
        found.layer < 0 ? "" : fmt::format("{}.{}.", source.family.hf_names("blk")[0], found.layer);
    tensor.name =
        names[0].starts_with('/') ? names[0].substr(1) : std::string(source.family.mlx.root) + layer + names[0];
    const Format* fitting = stays_float(found.name, tensor.rows()) ? nullptr : fitting_format(wanted, tensor.cols());
    tensor.format = fitting != nullptr ? fitting : found.name == "ssm_a" ? tensor.format : floats;
  }
  return tensors;
}

}  // namespace bitmill::convert
