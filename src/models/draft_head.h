// A draft head for multi-token prediction (MTP): one more layer, which guesses token t + 2 from the model's last hidden
// row at t and the embedding of token t + 1. Its cache has a row for each of the model's, in the same slot.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "models/inventory.h"
#include "models/network.h"

namespace bitmill {

struct Op;
struct Step;

struct DraftHead {
  /// What a pass of the head does with its cache. Only those that read it give logits.
  enum class Pass { write, read, write_and_read };

  /// In f32. Ops made from these use `Step::caches` of the model, which end with the head's.
  struct Rows {
    Tensor features;  // [M, hidden]: after the model's final norm, or an earlier pass's `output`
    Tensor output;    // [M, hidden]; may be `features`
    Tensor logits;    // [M, vocab], or [M, common_tokens]
  };

  Network layer;  // its weights, caches, blocks and final norm
  RmsWeight token_norm;
  RmsWeight feature_norm;
  WeightId projection;
  /// The first rows of the model's output matrix, from the model's checkpoint. A tokenizer numbers its tokens roughly
  /// by how common they are, and the whole matrix would be most of a guess's cost.
  WeightStore common_output;
  int64_t common_tokens = 0;

  /// Adds the ops of a pass, for which `step.ids` are the tokens after the features'. Returns the bytes that they take
  /// of `scratch`.
  int64_t emit(const Network& model, Step step, Pass pass, const Rows& rows, std::byte* scratch,
               std::vector<Op>& ops) const;
};

/// Whether the model's family can have a head that bitmill runs.
bool supports_draft_head(const Checkpoint& checkpoint);
/// Whether the checkpoint is of such a family, and holds a head, sound or not.
bool has_draft_head(const Checkpoint& checkpoint);
/// Whether it holds that and no model.
bool is_draft_head(const Checkpoint& checkpoint);

/// Reads the head in `checkpoint`, and makes it `model.draft_head`. Throws, and changes nothing, if it is damaged or
/// does not fit. The model's weights are not yet loaded. The head's `layer` and `common_output` must be loaded too.
void attach_draft_head(Network& model, const Checkpoint& models, const Checkpoint& checkpoint,
                       const NetworkOptions& options);
void detach_draft_head(Network& model);

/// The tensors of the checkpoint's own head, or none if it has no sound one.
std::vector<Inventory::Tensor> draft_head_tensors(const Checkpoint& checkpoint);

}  // namespace bitmill
