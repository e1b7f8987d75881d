#include "models/mtp_head.h"

#include <utility>

#include "base/error.h"
#include "models/builder.h"
#include "models/graph.h"

namespace bitmill {
namespace {

std::shared_ptr<MtpHead> read_layer(Builder& model) {
  auto head = std::make_shared<MtpHead>();
  model.in_head_layer([&] {
    head->token_norm = model.norm("nextn.enorm", model.hidden());
    head->feature_norm = model.norm("nextn.hnorm", model.hidden());
    head->projection = model.linear({{"nextn.eh_proj", model.hidden()}}, 2 * model.hidden()).weight;
    model.settings().family().describe_head(model);
    model.network().head_norm = model.norm("nextn.shared_head_norm", model.hidden());
  });
  head->layer = std::move(model.network());
  return head;
}

void check_fit(const Builder& head, const Builder& model) {
  const auto refuse = [&](const std::string& cause) { refuse_draft_head(head.checkpoint(), cause); };
  if (head.settings().family().gguf != model.settings().family().gguf) {
    refuse(fmt::format("its architecture is {}, and the model's is {}", head.settings().architecture(),
                       model.settings().architecture()));
  }
  if (head.hidden() != model.hidden()) {
    refuse(fmt::format("its hidden size is {}, and the model's is {}", head.hidden(), model.hidden()));
  }
  if (head.layers() != model.layers()) {
    refuse(fmt::format("it follows {} layers, and the model has {}", head.layers(), model.layers()));
  }
}

}  // namespace

Op MtpHead::features_of(const Network& model, const Tensor& stream, const Tensor& features) const {
  return Norm{.x = stream, .y = features, .weight = model.weights[model.head_norm.weight], .eps = model.head_norm.eps};
}

void MtpHead::emit_layer(Graph& graph, const Tensor& both, const Tensor& features) const {
  const Tensor x = graph.activation(features.rows, features.cols);
  graph.add(Matmul{.x = both, .w = graph[projection], .y = x});
  for (const Block& each : layer.blocks) graph.scoped([&] { each.emit(graph, x); });
  graph.add(Norm{.x = x, .y = features, .weight = graph[layer.head_norm.weight], .eps = layer.head_norm.eps});
}

bool supports_mtp_head(const Checkpoint& checkpoint) { return Settings(checkpoint).family().describe_head != nullptr; }

bool has_mtp_head(const Checkpoint& checkpoint) {
  return supports_mtp_head(checkpoint) && Builder(checkpoint, {}, Builder::Reads::sizes).has_head_layer();
}

bool is_mtp_head(const Checkpoint& checkpoint) {
  return checkpoint.kind() == CheckpointKind::gguf && !checkpoint.contains("blk.0.attn_norm.weight") &&
         has_mtp_head(checkpoint);
}

std::shared_ptr<DraftHead> read_mtp_head(const Checkpoint& checkpoint, const Network& model, const Checkpoint& models,
                                         const NetworkOptions& options) {
  if (!has_mtp_head(checkpoint)) fail(ErrorKind::bad_file, "{} holds no draft head", checkpoint.path().string());
  Builder builder(checkpoint, options, Builder::Reads::sizes);
  check_fit(builder, Builder(models, {}, Builder::Reads::sizes));
  std::shared_ptr<MtpHead> head = read_layer(builder);
  head->share_output(model);
  return head;
}

std::vector<Inventory::Tensor> mtp_head_tensors(const Checkpoint& checkpoint) {
  if (!has_mtp_head(checkpoint)) return {};
  Builder builder(checkpoint, {}, Builder::Reads::sizes);
  try {
    read_layer(builder);
  } catch (const Error&) {
    return {};
  }
  return std::move(builder.inventory().tensors);
}

}  // namespace bitmill
