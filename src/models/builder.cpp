// Finds tensors, checks their shapes, and lists them in the network's weight store.
#include "models/builder.h"

#include <algorithm>

#include "base/error.h"

namespace bitmill {
namespace {

constexpr int64_t kFallbackContext = 4096;
constexpr double kFallbackEps = 1e-6;

}  // namespace

Builder::Builder(const Checkpoint& checkpoint, const Format* quantize)
    : checkpoint_(&checkpoint), quantize_(quantize), settings_(checkpoint) {
  network_.hidden = settings_.count({"embedding_length", "hidden_size"});
  network_.context = settings_.count({"context_length", "max_position_embeddings"}, kFallbackContext);
  const Name table{"token_embd", "model.embed_tokens"};
  // GGUF's own vocab_size is optional, and in some files counts the tokens instead of the rows.
  const int64_t rows = checkpoint.tensor(full_name(table + ".weight")).matrix.rows;
  network_.vocab = settings_.count({"", "vocab_size"}, rows);
  network_.embedding = linear({{table, network_.vocab}}, hidden()).weight;
  read_head();
}

void Builder::read_head() {
  const Name head{"output", "lm_head"};
  const bool tied = settings_.boolean({"", "tie_word_embeddings"}).value_or(!has(head + ".weight"));
  network_.head_norm = norm({"output_norm", "model.norm"}, hidden());
  const Linear output =
      tied ? Linear{network_.embedding, bias({{head, network_.vocab}})} : linear({{head, network_.vocab}}, hidden());
  network_.head = output.weight;
  network_.head_bias = output.bias;
}

void Builder::for_each_layer(const std::function<void(int64_t)>& describe) {
  const int64_t layers = settings_.count({"block_count", "num_hidden_layers"});
  for (int64_t i = 0; i < layers; ++i) {
    prefix_ = fmt::format("{}.{}.", settings_.is_gguf() ? "blk" : "model.layers", i);
    settings_ = settings_.of_layer(i);
    describe(i);
    refuse_unread_tensors();
  }
  prefix_.clear();
}

// A variant that adds a norm, a scale or a shared expert to a known family would otherwise run, and be silently wrong.
void Builder::refuse_unread_tensors() const {
  for (const StoredTensor& stored : checkpoint_->tensors()) {
    if (!stored.name.starts_with(prefix_) || read_.contains(stored.name)) continue;
    if (stored.name.ends_with("rotary_emb.inv_freq")) continue;  // follows from the config
    fail(ErrorKind::unsupported, "{}: the tensor {} has no place in the {} architecture as bitmill knows it",
         checkpoint_->path().string(), stored.name, settings_.architecture());
  }
}

std::string Builder::full_name(const Name& name) const { return prefix_ + (settings_.is_gguf() ? name.gguf : name.hf); }

bool Builder::has(const Name& name) const { return checkpoint_->contains(full_name(name)); }

const StoredTensor& Builder::tensor(const Name& name, const std::vector<int64_t>& shape) {
  const StoredTensor& stored = checkpoint_->tensor(full_name(name));
  if (stored.shape != shape) {
    fail(ErrorKind::bad_file, "{}: the tensor {} has the shape {}, but the model's settings call for {}",
         checkpoint_->path().string(), stored.name, stored.shape_text(), StoredTensor{.shape = shape}.shape_text());
  }
  read_.insert(stored.name);
  return stored;
}

Linear Builder::linear(const std::vector<Projection>& parts, int64_t inputs, bool quantizable) {
  WeightSource source;
  int64_t outputs = 0;
  for (const Projection& part : parts) {
    source.parts.push_back(tensor(part.name + ".weight", {part.outputs, inputs}).matrix);
    outputs += part.outputs;
  }
  const Format* format = quantizable ? quantize_ : nullptr;
  return {network_.weights.add(full_name(parts[0].name), std::move(source), format), bias(parts), outputs};
}

VectorId Builder::bias(const std::vector<Projection>& parts) {
  if (std::ranges::none_of(parts, [&](const Projection& part) { return has(part.name + ".bias"); })) return {};
  std::vector<float> all;
  for (const Projection& part : parts) {
    const Name name = part.name + ".bias";
    const auto values = has(name) ? tensor(name, {part.outputs}).to_floats() : std::vector<float>(part.outputs);
    all.insert(all.end(), values.begin(), values.end());
  }
  return network_.weights.add(all);
}

RmsWeight Builder::norm(const Name& name, int64_t width) {
  const double eps = settings_.real({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}).value_or(kFallbackEps);
  return {network_.weights.add(tensor(name + ".weight", {width}).to_floats()), static_cast<float>(eps)};
}

WeightId Builder::weights(const Name& name, WeightSource source) {
  return network_.weights.add(full_name(name), std::move(source), quantize_);
}

bool Builder::alike(const Matrix& a, const Matrix& b) const {
  return loaded_format(a, quantize_) == loaded_format(b, quantize_) && a.scale == b.scale;
}

}  // namespace bitmill
