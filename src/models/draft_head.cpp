#include "models/draft_head.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "models/builder.h"
#include "models/graph.h"

namespace bitmill {
namespace {

constexpr int64_t kCommonShare = 4;  // one in so many tokens

DraftHead read_head(Builder& model) {
  DraftHead head;
  model.in_head_layer([&] {
    head.token_norm = model.norm("nextn.enorm", model.hidden());
    head.feature_norm = model.norm("nextn.hnorm", model.hidden());
    head.projection = model.linear({{"nextn.eh_proj", model.hidden()}}, 2 * model.hidden()).weight;
    model.settings().family().describe_head(model);
    model.network().head_norm = model.norm("nextn.shared_head_norm", model.hidden());
  });
  head.layer = std::move(model.network());
  return head;
}

void check_fit(const Network& model, const Checkpoint& models, const Checkpoint& checkpoint, Builder& head) {
  const auto refuse = [&](const std::string& cause) {
    fail(ErrorKind::invalid_argument, "the draft head {} is for another model: {}", checkpoint.path().string(), cause);
  };
  const Settings settings(models);
  if (settings.family().gguf != head.settings().family().gguf) {
    refuse(fmt::format("its architecture is {}, and the model's is {}", head.settings().architecture(),
                       settings.architecture()));
  }
  if (head.hidden() != model.hidden) {
    refuse(fmt::format("its hidden size is {}, and the model's is {}", head.hidden(), model.hidden));
  }
  const int64_t layers = settings.count("block_count") - settings.count_or_zero("nextn_predict_layers");
  if (head.layers() != layers) refuse(fmt::format("it follows {} layers, and the model has {}", head.layers(), layers));
}

void add_common_output(const Network& model, DraftHead& head) {
  const WeightPart& output = model.weights.recipe(model.head).parts[0];
  head.common_tokens = std::min(round_up<int64_t>(model.vocab / kCommonShare + 1, 32), model.vocab);
  head.common_output.add("the draft head's output", -1, {.parts = {output.rows(0, head.common_tokens)}});
}

/// Cuts down the ops of a whole pass.
void keep_only(DraftHead::Pass pass, std::vector<Op>& ops) {
  auto last = ops.end();
  for (auto op = ops.begin(); op != ops.end(); ++op) {
    auto* attention = std::get_if<Attention>(&*op);
    if (attention == nullptr) continue;
    if (pass == DraftHead::Pass::read) attention->k = attention->v = {};
    last = op;
  }
  if (pass != DraftHead::Pass::write) return;
  invariant(last != ops.end(), "a draft head attends");
  auto& attention = std::get<Attention>(*last);
  attention.q = attention.q_rotary = attention.y = {};
  ops.erase(last + 1, ops.end());
}

}  // namespace

int64_t DraftHead::emit(const Network& model, Step step, Pass pass, const Rows& rows, std::byte* scratch,
                        std::vector<Op>& ops) const {
  step.caches = step.caches.last(layer.caches.size());
  step.batch_invariant = false;  // no token depends on a guess
  Graph g(layer.weights, step, scratch);
  const Tensor x = g.activation(rows.features.rows, model.hidden);
  g.scoped([&] {
    const Tensor both = g.activation(x.rows, 2 * x.cols);
    const Tensor token = both.col_range(0, x.cols);
    g.add(Embed{model.weights[model.embedding], step.ids, token, model.embedding_scale, step.earlier});
    g.add(Norm{.x = token, .y = token, .weight = g[token_norm.weight], .eps = token_norm.eps});
    g.add(Norm{.x = rows.features,
               .y = both.col_range(x.cols, x.cols),
               .weight = g[feature_norm.weight],
               .eps = feature_norm.eps});
    g.add(Matmul{.x = both, .w = g[projection], .y = x});
  });
  for (const Block& block : layer.blocks) g.scoped([&] { block.emit(g, x); });
  g.add(Norm{.x = x, .y = rows.output, .weight = g[layer.head_norm.weight], .eps = layer.head_norm.eps});
  std::vector<Op> own = g.take_ops();
  keep_only(pass, own);
  std::ranges::move(own, std::back_inserter(ops));
  if (pass == Pass::write) return g.scratch_bytes();

  const bool is_whole = rows.logits.cols == model.vocab;
  Graph output(is_whole ? model.weights : common_output, step, scratch);
  output.add(Matmul{.x = rows.output, .w = output[is_whole ? model.head : WeightId{}], .y = rows.logits});
  std::ranges::move(output.take_ops(), std::back_inserter(ops));
  return std::max(g.scratch_bytes(), output.scratch_bytes());
}

bool supports_draft_head(const Checkpoint& checkpoint) {
  return Settings(checkpoint).family().describe_head != nullptr;
}

bool has_draft_head(const Checkpoint& checkpoint) {
  return supports_draft_head(checkpoint) && Builder(checkpoint, {}, Builder::Reads::sizes).has_head_layer();
}

bool is_draft_head(const Checkpoint& checkpoint) {
  return checkpoint.kind() == CheckpointKind::gguf && !checkpoint.contains("blk.0.attn_norm.weight") &&
         has_draft_head(checkpoint);
}

void attach_draft_head(Network& model, const Checkpoint& models, const Checkpoint& checkpoint,
                       const NetworkOptions& options) {
  if (!has_draft_head(checkpoint)) fail(ErrorKind::bad_file, "{} holds no draft head", checkpoint.path().string());
  Builder builder(checkpoint, options, Builder::Reads::sizes);
  check_fit(model, models, checkpoint, builder);
  auto head = std::make_shared<DraftHead>(read_head(builder));
  add_common_output(model, *head);
  model.caches.insert(model.caches.end(), head->layer.caches.begin(), head->layer.caches.end());
  model.draft_head = std::move(head);
}

void detach_draft_head(Network& model) {
  model.caches.resize(model.caches.size() - model.draft_head->layer.caches.size());
  model.draft_head.reset();
}

std::vector<Inventory::Tensor> draft_head_tensors(const Checkpoint& checkpoint) {
  if (!has_draft_head(checkpoint)) return {};
  Builder builder(checkpoint, {}, Builder::Reads::sizes);
  try {
    read_head(builder);
  } catch (const Error&) {
    return {};
  }
  return std::move(builder.inventory().tensors);
}

}  // namespace bitmill
