// Finds tensors, checks their shapes, and lists them in the network's weight store.
#include "models/builder.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr double kFallbackEps = 1e-6;

/// What comes before every name but the head's. A multimodal model nests its text model, in either order.
std::string find_root(const Checkpoint& checkpoint, const Dialect& dialect) {
  if (checkpoint.kind() == CheckpointKind::gguf) return "";
  for (const char* root : {"model.", "language_model.model.", "model.language_model.", "transformer.", "bert.", ""}) {
    if (checkpoint.contains(fmt::format("{}{}.weight", root, dialect.embedding))) return root;
  }
  return "model.";
}

struct Rows {
  int64_t first;
  int64_t count;
};

/// The stored rows in the order of the outputs.
std::vector<Rows> row_order(const Builder::Projection& part) {
  const auto& [groups, sizes] = part.interleaving;
  const int64_t stride = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  std::vector<Rows> order;
  int64_t offset = 0;
  for (const int64_t size : sizes) {
    for (int64_t group = 0; group < groups; ++group) order.push_back({group * stride + offset, size});
    offset += size;
  }
  if (const int64_t rest = part.outputs - groups * stride; rest > 0) order.push_back({groups * stride, rest});
  return order;
}

}  // namespace

Builder::Builder(const Checkpoint& checkpoint, const Format* quantize, const Dialect& dialect)
    : checkpoint_(&checkpoint),
      quantize_(quantize),
      dialect_(dialect),
      settings_(checkpoint),
      root_(find_root(checkpoint, dialect)) {
  network_.hidden = settings_.count({"embedding_length", dialect.hidden});
  network_.context = settings_.count({"context_length", dialect.context}, dialect.default_context);
  const Name table{"token_embd", dialect.embedding};
  // GGUF's own vocab_size is optional, and in some files counts the tokens instead of the rows.
  const int64_t rows = checkpoint.tensor(full_name(table + ".weight")).matrix.rows;
  network_.vocab = settings_.count({"", "vocab_size"}, rows);
  network_.embedding = linear({{table, network_.vocab}}, hidden()).weight;
}

int64_t Builder::layers() const {
  const int64_t all = settings_.count({"block_count", dialect_.layer_count});
  const Name extra{"nextn_predict_layers", ""};
  if (settings_.count_or_zero(extra) >= all) settings_.refuse(extra, "leaves no layer for the model itself");
  return all - settings_.count_or_zero(extra);
}

void Builder::read_output() {
  const Name head{"output", root_.starts_with("language_model.") ? "/language_model.lm_head" : "/lm_head"};
  const bool tied = settings_.boolean({"", "tie_word_embeddings"}).value_or(!has(head + ".weight"));
  const Linear output =
      tied ? Linear{network_.embedding, bias({{head, network_.vocab}})} : linear({{head, network_.vocab}}, hidden());
  network_.head = output.weight;
  network_.head_bias = output.bias;
}

void Builder::for_each_layer(const std::function<void(int64_t)>& describe) {
  const int64_t count = network_.inventory.layers = layers();
  network_.inventory.layers_name = dialect_.layers;
  for (int64_t i = 0; i < count; ++i) {
    prefix_ = fmt::format("{}.{}.", settings_.is_gguf() ? "blk" : dialect_.layers, i);
    settings_ = settings_.of_layer(i);
    describe(i);
    refuse_unread_tensors();
  }
  prefix_.clear();
}

// A variant that adds a norm, a scale or a shared expert to a known family would otherwise run, and be silently wrong.
void Builder::refuse_unread_tensors() const {
  const std::string layer = root_ + prefix_;
  for (const StoredTensor& stored : checkpoint_->tensors()) {
    if (!stored.name.starts_with(layer) || read_.contains(stored.name)) continue;
    if (stored.name.ends_with("rotary_emb.inv_freq")) continue;  // follows from the config
    fail(ErrorKind::unsupported, "{}: the tensor {} has no place in the {} architecture as bitmill knows it",
         checkpoint_->path().string(), stored.name, settings_.architecture());
  }
}

std::string Builder::full_name(const Name& name) const {
  const std::string& own = settings_.is_gguf() ? name.gguf : name.hf;
  return own.starts_with('/') ? own.substr(1) : root_ + prefix_ + own;
}

bool Builder::has(const Name& name) const { return checkpoint_->contains(full_name(name)); }

const StoredTensor& Builder::tensor(const Name& name, const std::vector<int64_t>& shape) {
  const StoredTensor& stored = checkpoint_->tensor(full_name(name));
  if (stored.shape != shape) {
    fail(ErrorKind::bad_file, "{}: the tensor {} has the shape {}, but the model's settings call for {}",
         checkpoint_->path().string(), stored.name, stored.shape_text(), StoredTensor{.shape = shape}.shape_text());
  }
  read_.insert(stored.name);
  record(name, shape, {stored.matrix});
  return stored;
}

void Builder::record(const Name& name, std::vector<int64_t> shape, std::vector<Matrix> parts) {
  const int64_t layer = prefix_.empty() ? -1 : std::stoll(prefix_.substr(prefix_.find_first_of("0123456789")));
  network_.inventory.tensors.push_back({name, layer, std::move(shape), std::move(parts)});
}

VectorId Builder::vector(const Name& name, int64_t size, float gain) {
  std::vector<float> values = tensor(name, {size}).to_floats();
  for (float& value : values) value *= gain;
  return network_.weights.add(values);
}

Linear Builder::linear(const std::vector<Projection>& parts, int64_t inputs, LinearOptions options) {
  WeightSource source;
  int64_t outputs = 0;
  for (const Projection& part : parts) {
    std::vector<int64_t> shape{part.outputs, inputs};
    const Name name = part.name + ".weight";
    if (options.arrangement == Arrangement::transposed) std::ranges::reverse(shape);
    if (part.outputs == 1 && checkpoint_->tensor(full_name(name)).shape.size() == 1) shape = {inputs};
    const Matrix& matrix = tensor(name, shape).matrix;
    if (part.interleaving.groups == 0) {
      source.parts.push_back(matrix);
    } else {
      for (const Rows& rows : row_order(part)) source.parts.push_back(matrix.row_range(rows.first, rows.count));
      options.arrangement = Arrangement::joined;
    }
    outputs += part.outputs;
  }
  const Format* format = options.quantizable ? quantize_ : nullptr;
  return {network_.weights.add(full_name(parts[0].name), std::move(source), format, options.arrangement), bias(parts),
          outputs};
}

VectorId Builder::bias(const std::vector<Projection>& parts) {
  if (std::ranges::none_of(parts, [&](const Projection& part) { return has(part.name + ".bias"); })) return {};
  std::vector<float> all;
  for (const Projection& part : parts) {
    const Name name = part.name + ".bias";
    const auto values = has(name) ? tensor(name, {part.outputs}).to_floats() : std::vector<float>(part.outputs);
    for (const Rows& rows : row_order(part)) std::copy_n(&values[rows.first], rows.count, std::back_inserter(all));
  }
  return network_.weights.add(all);
}

RmsWeight Builder::norm(const Name& name, int64_t width, float gain) {
  const double eps = settings_.real({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}).value_or(kFallbackEps);
  std::vector<float> values = tensor(name + ".weight", {width}).to_floats();
  for (float& value : values) value = (value + norm_offset_) * gain;
  network_.inventory.tensors.back().norm_offset = norm_offset_;
  return {network_.weights.add(values), static_cast<float>(eps)};
}

WeightId Builder::weights(const Name& name, WeightSource source) {
  return network_.weights.add(full_name(name), std::move(source), quantize_);
}

bool Builder::alike(const Matrix& a, const Matrix& b) const {
  return loaded_format(a, quantize_) == loaded_format(b, quantize_) && a.scale == b.scale;
}

}  // namespace bitmill
