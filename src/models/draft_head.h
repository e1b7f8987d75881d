// A draft head: a small network that guesses the next tokens from the model's own features. Its caches have a row for
// each of the model's, in the same slot. mtp_head.h, eagle_head.h and dflash_head.h have the three kinds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "models/network.h"

namespace bitmill {

class Builder;
struct Op;
struct Step;

struct DraftHead {
  /// What a pass of the head does with the rows that its caches keep. Only those that read them give logits.
  enum class Pass { write, read, write_and_read };

  DraftHead() = default;
  virtual ~DraftHead() = default;
  DraftHead(const DraftHead&) = delete;
  DraftHead& operator=(const DraftHead&) = delete;

  /// From the `stream` of `Network::emit` to features, f32 [M, hidden]. Without taps they may be the stream itself.
  [[nodiscard]] virtual Op features_of(const Network& model, const Tensor& stream, const Tensor& features) const = 0;
  /// Adds the ops of a pass, for which `step` is the model's, but with the head's own tokens. A pass that gives logits,
  /// f32 [any, vocab or common_tokens], leaves in `features` the rows that they are made of. Returns the bytes that the
  /// ops take of `scratch`.
  int64_t emit(const Network& model, Step step, Pass pass, const Tensor& features, const Tensor& logits,
               std::byte* scratch, std::vector<Op>& ops) const;
  /// Lists `common_output`. The model's weights are not yet loaded.
  void share_output(const Network& model);

  Network layer;  // its weights, caches, blocks and final norm
  /// The model's blocks whose inputs, side by side, are the stream. Without any, that is the last block's result.
  std::vector<size_t> taps;
  /// The first rows of the model's output matrix, from the model's checkpoint. A tokenizer numbers its tokens roughly
  /// by how common they are, and the whole matrix would be most of a guess's cost. Empty if the head has its own.
  WeightStore common_output;
  int64_t common_tokens = 0;
  /// If not 0, one pass makes all the guesses of a step: its tokens are the last one, and `mask_token` in the place of
  /// each guess, up to this many in all. It gives logits for `Step::logit_rows`, and reads no features.
  int64_t block = 0;
  int32_t mask_token = 0;

 private:
  [[nodiscard]] virtual std::vector<Op> layer_ops(Graph& graph, const Network& model, Pass pass,
                                                  const Tensor& features) const = 0;
  /// The weights that `emit_logits` gets. By default both use the model's output matrix.
  [[nodiscard]] virtual const WeightStore& output_weights(const Network& model, const Tensor& logits) const;
  virtual void emit_logits(Graph& graph, const Network& model, const Tensor& features, const Tensor& logits) const;
};

/// A head that makes one guess a pass: token t + 2, from the features at t and the embedding of token t + 1.
struct ChainHead : DraftHead {
  RmsWeight token_norm;
  RmsWeight feature_norm;

 private:
  [[nodiscard]] std::vector<Op> layer_ops(Graph& graph, const Network& model, Pass pass,
                                          const Tensor& features) const final;
  /// `both` is the normalised embedding, and beside it the normalised features, which it replaces by the next ones.
  virtual void emit_layer(Graph& graph, const Tensor& both, const Tensor& features) const = 0;
};

/// Whether the checkpoint holds a head of any kind, and no model.
bool is_draft_head(const Checkpoint& checkpoint);
/// That head, for the model in `models`, whose weights are not yet loaded. Throws if it is damaged or does not fit.
std::shared_ptr<DraftHead> read_draft_head(const Checkpoint& checkpoint, const Network& model, const Checkpoint& models,
                                           const NetworkOptions& options);

/// Makes it `model.draft_head`. Its `layer` and `common_output` are then to be loaded with the model's weights.
void attach_draft_head(Network& model, std::shared_ptr<DraftHead> head);
void detach_draft_head(Network& model);

// For the readers of heads. Each throws `invalid_argument` if the head is for another model.
[[noreturn]] void refuse_draft_head(const Checkpoint& head, const std::string& cause);
void check_head_sizes(const Builder& head, int64_t vocab, const Network& model);
/// `DraftHead::taps` for the inputs of these, among the model's `layers`.
std::vector<size_t> taps_of(const Checkpoint& head, std::span<const int64_t> tapped, const Network& model,
                            int64_t layers);

}  // namespace bitmill
