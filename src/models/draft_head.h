// A draft head: a layer that guesses token t + 2 from the model's features at t and the embedding of token t + 1. Its
// cache has a row for each of the model's, in the same slot. mtp_head.h and eagle_head.h have the two kinds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "models/network.h"

namespace bitmill {

struct Op;
struct Step;

struct DraftHead {
  /// What a pass of the head does with its cache. Only those that read it give logits.
  enum class Pass { write, read, write_and_read };

  DraftHead() = default;
  virtual ~DraftHead() = default;
  DraftHead(const DraftHead&) = delete;
  DraftHead& operator=(const DraftHead&) = delete;

  /// From the `stream` of `Network::emit` to features, f32 [M, hidden]. They may be the stream, if it is as wide.
  [[nodiscard]] virtual Op features_of(const Network& model, const Tensor& stream, const Tensor& features) const = 0;
  /// Adds the ops of a pass, for which `step` is the model's, but with the tokens after the features'. A pass that
  /// gives logits, f32 [M, vocab or common_tokens], replaces the features by those for the next guess. Returns the
  /// bytes that the ops take of `scratch`.
  int64_t emit(const Network& model, Step step, Pass pass, const Tensor& features, const Tensor& logits,
               std::byte* scratch, std::vector<Op>& ops) const;

  Network layer;  // its weights, caches, blocks and final norm
  RmsWeight token_norm;
  RmsWeight feature_norm;
  /// The model's blocks whose inputs, side by side, are the stream. Without any, that is the last block's result.
  std::vector<size_t> taps;
  /// The first rows of the model's output matrix, from the model's checkpoint. A tokenizer numbers its tokens roughly
  /// by how common they are, and the whole matrix would be most of a guess's cost. Empty if the head has its own.
  WeightStore common_output;
  int64_t common_tokens = 0;

 private:
  /// `both` is the normalised embedding, and beside it the normalised features.
  virtual void emit_layer(Graph& graph, const Tensor& both, const Tensor& features) const = 0;
  /// The weights that `emit_logits` gets.
  [[nodiscard]] virtual const WeightStore& output_weights(const Network& model, const Tensor& logits) const = 0;
  virtual void emit_logits(Graph& graph, const Network& model, const Tensor& features, const Tensor& logits) const = 0;
};

/// Makes it `model.draft_head`. Its `layer` and `common_output` are then to be loaded with the model's weights.
void attach_draft_head(Network& model, std::shared_ptr<DraftHead> head);
void detach_draft_head(Network& model);

/// Throws `invalid_argument`: the head is for another model.
[[noreturn]] void refuse_draft_head(const Checkpoint& head, const std::string& cause);

}  // namespace bitmill
