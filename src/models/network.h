// A model as the engine sees it: weights, the shapes of its caches, and the ops of a step.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "models/pooling.h"
#include "models/weight_store.h"

namespace bitmill {

struct Adapter;
class Graph;
struct Matmul;
struct DraftHead;

/// What a block touches beside its rows. One that keeps to them can run on any subset of a step.
enum class Reach { own_row, reads_cache, writes_cache };

/// Updates the residual stream `x`, f32 [rows, hidden].
struct Block {
  std::function<void(Graph& graph, const Tensor& x)> emit;
  Reach reach = Reach::own_row;
};

/// One entry of `Step::caches`.
struct CacheShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  // if not 0, no layer reads further back
  int64_t latent = 0;  // see `KvLayout`

  /// A latent cache stays in f16.
  [[nodiscard]] KvLayout layout(KvType type) const {
    return {heads, head_dim, latent > 0 ? KvType::f16 : type, latent};
  }

  bool operator==(const CacheShape&) const = default;
};

/// Floats that the host works out for each row from its token and the few before it. So no step of such a network can
/// be queued before the host has seen the tokens of the last.
struct HostInputs {
  int64_t width = 0;    // 0: there are none
  int64_t history = 0;  // tokens before a row's own that matter
  /// For the last `out.size() / width` tokens. Those before them are the history, or as much as there is.
  std::function<void(std::span<const int32_t> tokens, std::span<float> out)> compute;
};

/// What a network gives for each row that a step asks for.
enum class Output {
  logits,     // of the next token
  hidden,     // the row as the head would get it
  embedding,  // the same, which `Network::pooling` makes one vector of for each sequence
  score,      // one for each of a classifier's labels, pooled likewise
  speech,     // logits of the next token, given what `Network::audio` made of a window of sound
};

/// The first half of a model that transcribes.
struct AudioEncoder {
  int64_t bands = 0;
  int64_t positions = 0;  // that it makes of a window, each of two frames
  /// From f32 [1 + frames + 1, bands], with zeros in the outer rows, to the keys and values that each of the decoder's
  /// layers attends to. They go into `Step::source_caches`, at the places of `Step::batch`.
  std::function<void(Graph& graph, const Tensor& frames)> emit;
};

struct Network {
  Output output = Output::logits;
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t streams = 1;            // blocks get this many side by side; the embedding and the head have the first
  int64_t labels = 0;             // of a classifier
  int64_t context = 0;            // as trained
  bool context_is_limit = false;  // positions are rows of a table
  HostInputs host_inputs;
  // Of rows that come as vectors.
  bool tokens_only = false;  // there can be none
  int64_t later_inputs = 0;  // each brings this many more, which blocks add to the stream
  bool joint_spans = false;  // those of a span attend to each other, so no step may end among them
  std::vector<CacheShape> caches;
  std::vector<int64_t> states;  // for each recurrent layer, the floats that a sequence keeps
  WeightStore weights;
  int64_t adapters = 0;  // that a request can choose from

  WeightId embedding;
  float embedding_scale = 1;
  /// Optional: from the embedded tokens to `Graph::layer_inputs`.
  std::function<Tensor(Graph& graph, const Tensor& x)> layer_inputs;
  std::vector<Block> blocks;
  RmsWeight head_norm;
  WeightId head;
  VectorId head_bias;
  float logit_cap = 0;                    // if not 0, a logit l becomes cap * tanh(l / cap)
  std::optional<Pooling> pooling;         // set for embeddings and scores
  std::shared_ptr<DraftHead> draft_head;  // optional; `caches` ends with its own
  std::optional<AudioEncoder> audio;

  /// Optional: sees each matmul as its block states it, and may add ops before it.
  std::function<void(Graph& graph, const Matmul& op)> before_matmul;

  /// The widest window of any cache, or 0.
  [[nodiscard]] int64_t window() const;
  /// Throws if the model cannot run with this context. 0 stands for its own.
  void check_context(int64_t tokens) const;

  /// Throws `unsupported`, saying what the model is, unless it gives this.
  void require(Output wanted) const;
  [[nodiscard]] int64_t input_width() const { return hidden * (1 + later_inputs); }
  /// Of a row of the output.
  [[nodiscard]] int64_t output_width() const {
    return output == Output::logits || output == Output::speech ? vocab : output == Output::score ? labels : hidden;
  }

  /// Returns the output, f32 [L, output_width()]; nothing if L is 0. With `stream`, all rows go through all blocks,
  /// and it gets their result.
  Tensor emit(Graph& graph, Tensor* stream = nullptr) const;
};

struct Mix;

/// What float weights become at load: what a GGUF file of the mix would hold, or else one format, or else themselves.
struct Quantization {
  const Format* format = nullptr;
  const Mix* mix = nullptr;
};

/// What `--quantize` names, or nothing for an empty name. Throws `invalid_argument` with the list of names.
Quantization parse_quantization(std::string_view name);

struct NetworkOptions {
  Quantization quantization;
  int64_t context = 0;  // that it will run with; 0: its own. A model may compute otherwise for a long one
  std::span<const Adapter> adapters;
};

/// Finds the checkpoint's family and checks every setting and shape, without decoding the matrices. The weights are
/// then ready to be loaded.
Network describe_network(const Checkpoint& checkpoint, const NetworkOptions& options = {});

/// The part of those checks that needs only config.json or a GGUF header: the family, its settings and the formats.
void require_supported(const Checkpoint& checkpoint);

}  // namespace bitmill
