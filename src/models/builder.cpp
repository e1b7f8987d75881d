// Finds tensors, checks their shapes, and lists them in the network's weight store.
#include "models/builder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <numeric>

#include "base/error.h"
#include "quant/recode.h"

namespace bitmill {
namespace {

/// A multimodal model nests its text model, in either order.
constexpr const char* kRoots[] = {"language_model.model.",
                                  "model.language_model.",
                                  "model.text_model.",
                                  "text_model.",
                                  "language_model.",
                                  "language_model.backbone.",
                                  "backbone.",
                                  "transformer.",
                                  "bert.",
                                  "roberta.",
                                  "mpnet.",
                                  "",
                                  "model."};

struct Rows {
  int64_t first;
  int64_t count;
};

/// The stored rows in the order of the outputs.
std::vector<Rows> row_order(const Projection& part) {
  const int64_t stride = std::accumulate(part.sizes.begin(), part.sizes.end(), int64_t{0});
  std::vector<Rows> order;
  int64_t offset = 0;
  for (const int64_t size : part.sizes) {
    for (int64_t group = 0; group < part.groups; ++group) order.push_back({group * stride + offset, size});
    offset += size;
  }
  if (const int64_t rest = part.outputs - part.groups * stride; rest > 0) order.push_back({part.groups * stride, rest});
  return order;
}

std::vector<int64_t> without_ones(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

/// Gives back the pages as it goes, since only one of two equal matrices is loaded.
bool are_equal(const Checkpoint& checkpoint, const Matrix& a, const Matrix& b) {
  if (a.format != b.format || a.rows != b.rows || a.cols != b.cols || a.scale != b.scale) return false;
  if (a.column_order != b.column_order) return false;
  constexpr int64_t kStep = 1024;
  for (int64_t first = 0; first < a.rows && a.streams != b.streams; first += kStep) {
    const auto [left, left_copy] = checkpoint.unpack(a.row_range(first, std::min(kStep, a.rows - first)));
    const auto [right, right_copy] = checkpoint.unpack(b.row_range(first, left.rows));
    for (int s = 0; s < kMaxStreams; ++s) {
      const int64_t bytes = left.rows * left.row_bytes(s);
      if (bytes > 0 && std::memcmp(left.streams[s], right.streams[s], bytes) != 0) return false;
    }
    checkpoint.release(left);
    checkpoint.release(right);
  }
  return true;
}

}  // namespace

std::span<const char* const> model_roots() { return kRoots; }

Builder::Builder(const Checkpoint& checkpoint, const NetworkOptions& options, Reads reads)
    : checkpoint_(&checkpoint), options_(options), settings_(checkpoint) {
  require_supported(checkpoint);
  if (options.quantization.mix != nullptr) mix_ = plan_mix(*options.quantization.mix, checkpoint);
  const Family& family = settings_.family();
  if (!settings_.is_gguf()) {
    kind_ = family.converted_by_mlx != nullptr && family.converted_by_mlx(checkpoint) ? kMlx : kHf;
    for (const char* root : kRoots) {
      prefix_ = root;
      if (has("token_embd.weight") || (reads == Reads::sizes && has("fc.weight"))) break;  // EAGLE-3 may have only that
    }
  }
  const int64_t listed = settings_.length("layer_types");
  layers_ = settings_.count("block_count", listed > 0 ? std::optional(listed) : std::nullopt) -
            settings_.count_or_zero("nextn_predict_layers");
  if (layers_ < 1) settings_.refuse("nextn_predict_layers", "leaves no layer for the model itself");
  state("block_count", layers_);
  network_.hidden = count("embedding_length");
  network_.context = count("context_length");
  if (reads == Reads::sizes) return;
  // GGUF's own vocab_size is optional, and in some files counts the tokens instead of the rows.
  network_.vocab =
      settings_.is_gguf() ? rows_of("token_embd.weight") : count("vocab_size", rows_of("token_embd.weight"));
  state("vocab_size", network_.vocab);
  network_.embedding = linear({{"token_embd", network_.vocab}}, hidden()).weight;
  family.describe(*this);
  refuse_other_heads();
}

void Builder::for_each_layer(const std::function<void(int64_t)>& describe) {
  const Settings whole = settings_;
  const std::string root = prefix_;
  const std::string layers_name = stored_name("blk");
  for (layer_ = 0; layer_ < layers_; ++layer_) {
    prefix_ = fmt::format("{}.{}.", layers_name, layer_);
    settings_ = whole.of_layer(layer_);
    describe(layer_);
    refuse_unread_tensors();
    pieces_.clear();
  }
  layer_ = Inventory::kNoLayer;
  prefix_ = root;
  settings_ = whole;
}

// A folder has it under the name that the table gives "nextn", or else as one more layer. EAGLE-3's is alone.
std::string Builder::head_prefix() const {
  for (std::string prefix : {"midlayer.", "layers.0."}) {
    if (checkpoint_->contains(prefix + "hidden_norm.weight")) return prefix;
  }
  const std::vector<std::string> own = settings_.family().hf_names("nextn");
  return settings_.is_gguf() || own.empty() ? fmt::format("{}.{}.", stored_name("blk"), layers_) : own[0] + ".";
}

// mlx-lm drops a head when it converts a model, so what it would make of a head's norms is not defined.
bool Builder::has_head_layer() const {
  const std::string prefix = head_prefix();
  const auto is_inside = [&](const StoredTensor& stored) { return stored.name.starts_with(prefix); };
  return kind_ != kMlx && std::ranges::any_of(checkpoint_->tensors(), is_inside);
}

void Builder::in_head_layer(const std::function<void()>& describe) {
  prefix_ = head_prefix();
  layer_ = layers_;
  settings_ = settings_.of_layer(layer_);
  describe();
  refuse_unread_tensors();
}

void Builder::for_each_layer_of(const std::string& stack, int64_t count, const std::function<void()>& describe) {
  const std::string root = prefix_;
  const std::string name = stored_name(settings_.is_gguf() ? "blk" : stack);
  for (layer_ = layers_; layer_ < layers_ + count; ++layer_) {
    prefix_ = fmt::format("{}.{}.", name, settings_.is_gguf() ? layer_ : layer_ - layers_);
    describe();
    refuse_unread_tensors();
  }
  layer_ = Inventory::kNoLayer;
  prefix_ = root;
}

// A variant that adds a norm, a scale or a shared expert to a known family would otherwise run, and be silently wrong.
void Builder::refuse_unread_tensors() const {
  for (const StoredTensor& stored : checkpoint_->tensors()) {
    if (!stored.name.starts_with(prefix_) || read_.contains(stored.name)) continue;
    if (stored.name.ends_with("rotary_emb.inv_freq")) continue;  // follows from the config
    if (stored.name.ends_with("attn_k.k_scale") || stored.name.ends_with("attn_v.v_scale"))
      continue;  // of an FP8 cache
    fail(ErrorKind::unsupported, "{}: the tensor {} has no place in the {} architecture as bitmill knows it",
         checkpoint_->path().string(), stored.name, settings_.architecture());
  }
}

// Without the head that it was trained for, a model would still embed or write, and badly.
void Builder::refuse_other_heads() const {
  for (const std::string& name : expand("{score,score.0,classifier,classifier.out_proj,qa_outputs}.weight")) {
    if (!checkpoint_->contains(name) || read_.contains(name)) continue;
    fail(ErrorKind::unsupported, "{}: {} makes it a reranker or classifier, of a kind that is not supported",
         checkpoint_->path().string(), name);
  }
}

void Builder::state(std::string_view name, SettingValue value) {
  inventory_.settings[settings_.family().setting(name).name()][layer_] = std::move(value);
}

int64_t Builder::count(std::string_view name, std::optional<int64_t> fallback) {
  const int64_t value = settings_.count(name, fallback);
  state(name, value);
  return value;
}

double Builder::real(std::string_view name) {
  state(name, settings_.real(name));
  return settings_.real(name);
}

bool Builder::flag(std::string_view name) {
  state(name, settings_.flag(name));
  return settings_.flag(name);
}

/// The first of its names that the checkpoint has, or else the usual one.
std::string Builder::stored_name(const std::string& name, int64_t expert) const {
  std::vector<std::string> names = settings_.is_gguf() ? std::vector{name} : settings_.family().hf_names(name);
  for (std::string& own : names) {
    if (const size_t mark = own.find('#'); mark != std::string::npos) own.replace(mark, 1, std::to_string(expert));
    own.starts_with('/') ? own.erase(0, 1) : own.insert(0, prefix_);
    if (checkpoint_->contains(own)) return own;
  }
  return names.empty() ? prefix_ + name : names[0];
}

int64_t Builder::rows_of(const std::string& name) const { return checkpoint_->tensor(stored_name(name)).matrix.rows; }

bool Builder::is_rewritten(Change change, std::string_view name) const {
  return settings_.family().rewrites_in(kind_, change, name);
}

// Files disagree on axes of size 1, which move no value.
Builder::Found Builder::find_stored(const std::string& name, std::vector<int64_t> shape, int64_t expert) {
  const StoredTensor& stored = checkpoint_->tensor(stored_name(name, expert));
  const bool transposed = name.ends_with(".weight") && is_rewritten(Change::transposed, name);
  if (transposed) std::swap(shape.back(), shape[shape.size() - 2]);
  Matrix all = stored.matrix;
  if (without_ones(stored.shape) != without_ones(shape) || (all.cols != shape.back() && !all.format->is_dense())) {
    fail(ErrorKind::bad_file, "{}: the tensor {} has the shape {}, but the model's settings call for {}",
         checkpoint_->path().string(), stored.name, stored.shape_text(), StoredTensor{.shape = shape}.shape_text());
  }
  read_.insert(stored.name);
  all.cols = shape.back();
  const int64_t rows = shape.size() > 1 ? shape[shape.size() - 2] : 1;
  Found found{.stored_name = stored.name, .transposed = transposed};
  for (int64_t e = 0; e < (shape.size() == 3 ? shape[0] : 1); ++e) found.parts.push_back(all.row_range(e * rows, rows));
  const bool has_e4m3 = all.format->scale.encoding == Encoding::e4m3 || all.format->code.encoding == Encoding::e4m3;
  if (!settings_.is_gguf() || !has_e4m3 || !name.ends_with(".weight")) return found;

  // The tensor scales of NVFP4 and F8_E4M3 lie beside it. Those that the family has taken, it applies itself.
  const std::string stem = name.substr(0, name.rfind('.'));
  skip(stem + ".input_scale");  // for engines that round activations likewise
  const auto is_taken = [&](const auto& tensor) { return tensor.name == stem + ".scale" && tensor.layer == layer_; };
  if (!has(stem + ".scale") || std::ranges::any_of(inventory_.tensors, is_taken)) return found;
  const Matrix stored_scales = find_stored(stem + ".scale", {std::ssize(found.parts)}).parts[0];
  const std::vector<float> scales = StoredTensor{.matrix = stored_scales}.to_floats();
  for (size_t e = 0; e < scales.size(); ++e) found.parts[e].scale = scales[e];
  return found;
}

Builder::Found Builder::take(const std::string& name, const std::vector<int64_t>& shape) {
  Found found = pieces_.contains(name) ? pieces_[name] : find_stored(name, shape);
  inventory_.tensors.push_back({name, layer_, shape, found.parts});
  return found;
}

void Builder::split(const std::string& fused, const std::vector<Projection>& parts, int64_t inputs, int64_t experts) {
  int64_t outputs = 0;
  for (const Projection& part : parts) outputs += part.outputs;
  for (const bool is_bias : {false, true}) {
    const char* suffix = is_bias ? ".bias" : ".weight";
    if (!has(fused + suffix) || (is_bias && experts > 0)) continue;
    // A bias is cut as a column, and each piece is then a row again.
    const Found whole = find_stored(fused + suffix, {std::max<int64_t>(experts, 1), outputs, is_bias ? 1 : inputs});
    int64_t first = 0;
    for (const Projection& part : parts) {
      Found& piece = pieces_[part.name + suffix] = whole;
      if (whole.transposed) {
        invariant(2 * part.outputs == outputs, "a transposed matrix is only cut into halves");
        piece.alternate = &part == parts.data() ? 2 : 3;
        continue;
      }
      for (Matrix& matrix : piece.parts) {
        matrix = matrix.row_range(first, part.outputs);
        if (is_bias) std::swap(matrix.rows, matrix.cols);
      }
      first += part.outputs;
    }
  }
}

void Builder::split_alternating(const std::string& fused, const std::array<std::string, 2>& parts,
                                std::vector<int64_t> shape) {
  shape[1] *= 2;
  for (const char* suffix : {".weight", ".bias"}) {
    if (has(fused + suffix)) {
      Found whole = find_stored(fused + suffix, shape);
      for (whole.alternate = 0; whole.alternate < 2; ++whole.alternate)
        pieces_[parts[whole.alternate] + suffix] = whole;
    }
    shape.pop_back();
  }
}

void Builder::gather(const std::string& single, const std::string& stack, const std::vector<int64_t>& shape) {
  if (!has(single + ".weight")) return;
  Found& all = pieces_[stack + ".weight"] = {stored_name(single + ".weight")};
  for (int64_t e = 0; e < shape[0]; ++e)
    all.parts.push_back(find_stored(single + ".weight", {shape[1], shape[2]}, e).parts[0]);
}

std::vector<float> Builder::floats(const std::string& name, const std::vector<int64_t>& shape) {
  const Found found = take(name, shape);
  std::vector<float> values = StoredTensor{.matrix = checkpoint_->unpack(found.parts[0]).matrix}.to_floats();
  if (found.alternate >= 0) {
    for (size_t i = 0; i < values.size() / 2; ++i) values[i] = values[2 * i + found.alternate];
    values.resize(values.size() / 2);
  }
  if (is_rewritten(Change::less_one, name)) std::ranges::for_each(values, [](float& value) { value += 1; });
  if (is_rewritten(Change::log_of_negated, name))
    std::ranges::for_each(values, [](float& value) { value = -std::exp(value); });
  return values;
}

VectorId Builder::vector(const std::string& name, int64_t size, float gain) {
  std::vector<float> values = floats(name, {size});
  for (float& value : values) value *= gain;
  return network_.weights.add(values);
}

RmsWeight Builder::norm(const std::string& name, int64_t width, float gain) {
  return {vector(name + ".weight", width, gain), static_cast<float>(real("attention.layer_norm_rms_epsilon"))};
}

const Format* Builder::quantized_format(const Found& found) const {
  const Inventory::Tensor& tensor = inventory_.tensors.back();
  const auto& [format, mix] = options_.quantization;
  if (mix != nullptr) {
    const auto planned = mix_.find(settings_.is_gguf() ? found.stored_name : tensor.gguf_name());
    return planned != mix_.end() ? planned->second : nullptr;
  }
  if (format == nullptr || stays_float(tensor.name, found.parts[0].rows)) return nullptr;
  return fitting_format(*format, tensor.shape.back());
}

std::vector<WeightPart> Builder::matrices(const std::string& name, const std::vector<int64_t>& shape) {
  const Found found = take(name + ".weight", shape);
  const Format* format = inventory_.tensors.back().quantized = quantized_format(found);
  std::vector<WeightPart> parts;
  for (const Matrix& matrix : found.parts) {
    parts.push_back({matrix, format != nullptr && matrix.format->is_dense() ? format : &runnable(*matrix.format),
                     found.transposed, found.alternate});
  }
  const Format* common = parts[0].format;  // of a stack's experts
  for (const WeightPart& part : parts) {
    common = common_format(*common, *part.format);
    if (common != nullptr) continue;
    fail(ErrorKind::unsupported,
         "{}: {} is {}, and the same layer's expert {} is {}; experts may differ only as integers",
         checkpoint_->path().string(), found.stored_name, parts[0].format->name, &part - parts.data(),
         part.format->name);
  }
  for (WeightPart& part : parts) part.format = common;
  return parts;
}

Linear Builder::linear(const std::vector<Projection>& parts, int64_t inputs, bool joined) {
  WeightRecipe recipe{.joined = joined};
  int64_t outputs = 0;
  for (const Projection& part : parts) {
    const WeightPart whole = matrices(part.name, {part.outputs, inputs})[0];
    for (const Rows& rows : row_order(part))
      recipe.parts.push_back(part.groups > 0 ? whole.rows(rows.first, rows.count) : whole);
    recipe.joined |= part.groups > 0;
    outputs += part.outputs;
  }
  return {weights(parts[0].name, std::move(recipe)), bias(parts), outputs};
}

VectorId Builder::bias(const std::vector<Projection>& parts) {
  const auto has_bias = [&](const Projection& part) {
    return pieces_.contains(part.name + ".bias") || has(part.name + ".bias");
  };
  if (std::ranges::none_of(parts, has_bias)) return {};
  std::vector<float> all;
  for (const Projection& part : parts) {
    const auto values = has_bias(part) ? floats(part.name + ".bias", {part.outputs}) : std::vector<float>(part.outputs);
    for (const Rows& rows : row_order(part)) std::copy_n(&values[rows.first], rows.count, std::back_inserter(all));
  }
  return network_.weights.add(all);
}

VectorId Builder::expert_biases(const std::string& name, int64_t experts, int64_t outputs) {
  if (!pieces_.contains(name + ".bias") && !has(name + ".bias")) return {};
  return network_.weights.add(floats(name + ".bias", {experts, outputs}));
}

WeightId Builder::weights(const std::string& name, WeightRecipe recipe) {
  recipe.role = name;
  return network_.weights.add(stored_name(name + ".weight"), layer_, std::move(recipe));
}

void Builder::read_output() {
  const Projection head{"output", network_.vocab};
  // As in transformers, a head that differs from the embedding is used whatever the config says.
  const bool says_tied = settings_.flag("tie_word_embeddings");
  const auto stored = [&](const char* name) { return checkpoint_->tensor(stored_name(name)).matrix; };
  const bool tied = has("output.weight")
                        ? says_tied && are_equal(*checkpoint_, stored("output.weight"), stored("token_embd.weight"))
                        : says_tied || !settings_.has("tie_word_embeddings");
  const Linear output = tied ? Linear{network_.embedding, bias({head})} : linear({head}, hidden());
  network_.head = output.weight;
  network_.head_bias = output.bias;
  state("tie_word_embeddings", tied);
  if (output.bias) cannot_write(kMlx, "mlx-lm has no bias on the head");
}

}  // namespace bitmill
