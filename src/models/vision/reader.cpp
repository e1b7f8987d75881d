#include "models/vision/reader.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "models/graph.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

constexpr int64_t kMostLayers = 256;

const std::vector<Setting>& common_settings() {
  // clang-format off
  static const std::vector<Setting> rows = {
      {"embedding_length", "vision_config.hidden_size", 768}, {"block_count", "vision_config.num_hidden_layers", 12},
      {"attention.head_count", "vision_config.num_attention_heads", 12},
      {"attention.layer_norm_epsilon", "vision_config.layer_norm_eps", 1e-6},
      {"activation", "vision_config.hidden_{act,activation}", "gelu_pytorch_tanh"},
      {"image_size", "vision_config.image_size", 224}, {"patch_size", "vision_config.patch_size", 16},
      {"image_mean", "processor.image_mean", 0.5}, {"image_std", "processor.image_std", 0.5},
      {"normalize", "processor.do_normalize", true}, {"rescale", "processor.rescale_factor", 1.0 / 255},
      {"resample", "processor.resample", 3}};
  // clang-format on
  return rows;
}

/// Recent versions of transformers save the image processor's settings within the whole processor's.
Json with_processor(const Checkpoint& file) {
  Json config = file.config();
  if (file.kind() == CheckpointKind::gguf) return config;
  for (const auto& [name, key] :
       {std::pair{"preprocessor_config.json", ""}, {"processor_config.json", "/image_processor"}}) {
    if (std::error_code ignored; !exists(file.folder() / name, ignored)) continue;
    const Json all = read_json_file(file.folder() / name);
    if (const Json::json_pointer place(key); all.contains(place)) config["processor"] = all[place];
  }
  return config;
}

std::string gguf_key(const Setting& row) { return fmt::format("clip.vision.{}", row.gguf); }

}  // namespace

std::vector<TensorName> with_clip_tensors(std::vector<TensorName> own) {
  // clang-format off
  own.insert(own.end(), {
      {"v.patch_embd", "embeddings.patch_embedding"}, {"v.position_embd", "embeddings.position_embedding"},
      {"v.blk.#.ln1", "encoder.layers.#.layer_norm1"}, {"v.blk.#.ln2", "encoder.layers.#.layer_norm2"},
      {"v.blk.#.attn_q", "encoder.layers.#.self_attn.q_proj"}, {"v.blk.#.attn_k", "encoder.layers.#.self_attn.k_proj"},
      {"v.blk.#.attn_v", "encoder.layers.#.self_attn.v_proj"},
      {"v.blk.#.attn_out", "encoder.layers.#.self_attn.out_proj"},
      {"v.blk.#.ffn_up", "encoder.layers.#.mlp.fc1"}, {"v.blk.#.ffn_down", "encoder.layers.#.mlp.fc2"},
      {"v.post_ln", "post_layernorm"}});
  // clang-format on
  return own;
}

TowerReader::TowerReader(const Checkpoint& file, const TowerFamily& family, const Format* format)
    : file_(&file), family_(&family), format_(format), config_(std::make_shared<const Json>(with_processor(file))) {
  tower_.hidden = count("embedding_length");
}

void TowerReader::add(const Block& block) {
  add([emit = block.emit](Graph& g, const Tensor& x, const Tensor& /*y*/) { emit(g, x); });
}

void TowerReader::for_each_layer(const std::function<void(int64_t)>& describe) {
  const int64_t layers = count("block_count", kMostLayers);
  for (layer_ = 0; layer_ < layers; ++layer_) {
    describe(layer_);
    const std::string norm = stored_name("v.blk.#.ln1.weight");
    const std::string prefix = norm.substr(0, norm.rfind('.', norm.rfind('.') - 1) + 1);
    for (const StoredTensor& stored : file_->tensors()) {
      if (!stored.name.starts_with(prefix) || read_.contains(stored.name)) continue;
      fail(ErrorKind::unsupported, "{}: the tensor {} has no place in its vision tower as bitmill knows it",
           file_->path().string(), stored.name);
    }
  }
  layer_ = -1;
}

const Setting& TowerReader::setting(std::string_view name) const {
  for (const std::vector<Setting>* rows : {&family_->settings, &common_settings()}) {
    if (const auto row = std::ranges::find(*rows, name, &Setting::name); row != rows->end()) return *row;
  }
  broken_invariant("a tower's table has every setting that it asks for");
}

const Json* TowerReader::find_json(const Setting& row) const {
  for (std::string path : expand(row.hf)) {
    std::ranges::replace(path, '.', '/');
    const Json::json_pointer place("/" + path);
    if (config_->contains(place) && !(*config_)[place].is_null() && !(*config_)[place].is_object())
      return &(*config_)[place];
  }
  return nullptr;
}

std::vector<double> TowerReader::numbers(std::string_view name) const {
  const Setting& row = setting(name);
  if (file_->metadata().contains(gguf_key(row))) return file_->metadata().reals(gguf_key(row));
  if (const Json* found = find_json(row)) {
    std::vector<double> all;
    for (const Json& entry : *found) {  // a single value is its own only entry
      if (!entry.is_number() && !entry.is_boolean()) refuse(name, "must be a number");
      all.push_back(entry.is_boolean() ? static_cast<double>(entry.get<bool>()) : entry.get<double>());
    }
    return all;
  }
  if (const auto* list = std::get_if<std::vector<double>>(&row.fallback)) return *list;
  if (const auto* fraction = std::get_if<double>(&row.fallback)) return {*fraction};
  if (const auto* whole = std::get_if<int64_t>(&row.fallback)) return {static_cast<double>(*whole)};
  if (const auto* truth = std::get_if<bool>(&row.fallback)) return {static_cast<double>(*truth)};
  return {};
}

double TowerReader::real(std::string_view name) const {
  const std::vector<double> all = numbers(name);
  if (all.size() != 1 || !(all[0] > 0 && all[0] < 1e30)) refuse(name, "must be a positive number");
  return all[0];
}

int64_t TowerReader::count(std::string_view name, int64_t most) const {
  const double number = real(name);
  if (number != std::floor(number) || number > static_cast<double>(most)) {
    refuse(name, fmt::format("is {}, and must be a whole number from 1 to {}", number, most));
  }
  return static_cast<int64_t>(number);
}

bool TowerReader::flag(std::string_view name) const {
  return std::ranges::any_of(numbers(name), [](double value) { return value != 0; });
}

Activation TowerReader::activation() const {
  const Setting& row = setting("activation");
  const Json* found = find_json(row);
  const std::string name = found == nullptr     ? to_text(row.fallback)
                           : found->is_string() ? found->get<std::string>()
                                                : found->dump();
  if (name == "gelu") return Activation::gelu_erf;
  if (name == "quick_gelu") return Activation::gelu_sigmoid;
  if (!is_among(name, "gelu_{pytorch_tanh,new}"))
    refuse("activation", fmt::format("is '{}', which is not supported", name));
  return Activation::gelu_tanh;
}

void TowerReader::refuse(std::string_view name, const std::string& problem) const {
  const Setting& row = setting(name);
  fail(ErrorKind::bad_file, "{}: {} {}", file_->path().string(), is_gguf() ? gguf_key(row) : std::string(row.hf),
       problem);
}

/// The first of its names that the file has, or else the usual one.
std::string TowerReader::stored_name(const std::string& name) const {
  std::vector<std::string> names{name};
  const auto fits = [&](const TensorName& row) {
    return name == row.gguf || (name.starts_with(row.gguf) && name[row.gguf.size()] == '.');
  };
  if (const auto row = std::ranges::find_if(family_->tensors, fits); !is_gguf() && row != family_->tensors.end()) {
    const bool is_whole = row->hf.starts_with('/');
    names = expand(fmt::format("{}{}{}", is_whole ? "" : family_->roots, row->hf.substr(is_whole ? 1 : 0),
                               name.substr(row->gguf.size())));
  }
  for (std::string& own : names) {
    if (const size_t mark = own.find('#'); mark != std::string::npos) own.replace(mark, 1, std::to_string(layer_));
    if (file_->contains(own)) return own;
  }
  return names[0];
}

const std::vector<int64_t>& TowerReader::shape_of(const std::string& name) const {
  return file_->tensor(stored_name(name)).shape;
}

Matrix TowerReader::matrix(const std::string& name, std::optional<int64_t> rows, int64_t cols) {
  const StoredTensor& stored = file_->tensor(stored_name(name));
  Matrix all = stored.matrix;
  const int64_t size = all.rows * all.cols;
  const bool is_recut = all.cols != cols;  // as the axes of a convolution are
  if (size == 0 || size % cols != 0 || size / cols != rows.value_or(size / cols) ||
      (is_recut && (stored.shape.size() == 2 || !all.format->is_dense()))) {
    fail(ErrorKind::bad_file, "{}: the tensor {} has the shape {}, but the tower's settings call for [{}, {}]",
         file_->path().string(), stored.name, stored.shape_text(), rows ? std::to_string(*rows) : "any", cols);
  }
  read_.insert(stored.name);
  all.rows = size / cols;
  all.cols = cols;
  return all;
}

std::vector<float> TowerReader::floats(const Matrix& matrix) const {
  return StoredTensor{.matrix = file_->unpack(matrix).matrix}.to_floats();
}

int64_t TowerReader::outputs_of(const std::string& name) const {
  return std::max<int64_t>(file_->tensor(stored_name(name + ".weight")).matrix.rows, 1);
}

WeightPart TowerReader::part(const std::string& name, int64_t outputs, int64_t inputs) {
  const Matrix stored = matrix(has(name) ? name : name + ".weight", outputs, inputs);
  const Format* format = format_ != nullptr && stored.format->is_dense() ? fitting_format(*format_, inputs) : nullptr;
  return {stored, format != nullptr ? format : stored.format};
}

WeightId TowerReader::weights(const std::string& name, WeightRecipe recipe) {
  return tower_.weights.add(stored_name(name + ".weight"), -1, std::move(recipe));
}

Linear TowerReader::linear(const std::vector<std::string>& names, int64_t outputs, int64_t inputs) {
  WeightRecipe recipe;
  std::vector<float> biases;
  for (const std::string& name : names) {
    recipe.parts.push_back(part(name, outputs, inputs));
    if (has(names[0] + ".bias")) std::ranges::copy(floats(name + ".bias", outputs), std::back_inserter(biases));
  }
  return {weights(names[0], std::move(recipe)), tower_.weights.add(biases), outputs * std::ssize(names)};
}

}  // namespace bitmill
