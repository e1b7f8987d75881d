// The draft head of a model that was trained for multi-token prediction (MTP): one more layer like the model's own,
// after a projection of the embedding and the model's last hidden row. It shares the model's output matrix.
#pragma once

#include <memory>
#include <vector>

#include "models/draft_head.h"
#include "models/inventory.h"

namespace bitmill {

class MtpHead final : public ChainHead {
 public:
  [[nodiscard]] Op features_of(const Network& model, const Tensor& stream, const Tensor& features) const override;

  WeightId projection;

 private:
  void emit_layer(Graph& graph, const Tensor& both, const Tensor& features) const override;
};

/// Whether the model's family can have such a head.
bool supports_mtp_head(const Checkpoint& checkpoint);
/// Whether the checkpoint is of such a family, and holds one, sound or not.
bool has_mtp_head(const Checkpoint& checkpoint);
/// Whether it holds that and no model.
bool is_mtp_head(const Checkpoint& checkpoint);

/// As `read_draft_head`, and also from a checkpoint that holds a model too.
std::shared_ptr<DraftHead> read_mtp_head(const Checkpoint& checkpoint, const Network& model, const Checkpoint& models,
                                         const NetworkOptions& options);

/// The tensors of the checkpoint's own head, or none if it has no sound one.
std::vector<Inventory::Tensor> mtp_head_tensors(const Checkpoint& checkpoint);

}  // namespace bitmill
