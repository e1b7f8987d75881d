// Ties the hub, the checkpoint, the model's family and the back end together.
#include "session/loaded_model.h"

#include <algorithm>

#include "backends/devices.h"
#include "base/error.h"
#include "io/adapter.h"
#include "io/hub.h"
#include "models/eagle_head.h"
#include "models/mtp_head.h"
#include "models/vision/tower.h"
#include "session/speech/transcriber.h"
#include "text/tokenizer.h"

namespace bitmill {
namespace {

// Models of one family may differ in a few control tokens, which costs only some wrong guesses.
void check_same_vocabulary(const Tokenizer& model, const Tokenizer& draft) {
  int32_t same = 0;
  for (int32_t id = 0; id < std::min(model.vocab_size(), draft.vocab_size()); ++id) {
    same += model.piece(id) == draft.piece(id) ? 1 : 0;
  }
  if (same >= 0.99 * std::max(model.vocab_size(), draft.vocab_size())) return;
  fail(ErrorKind::invalid_argument,
       "the draft model has another vocabulary: it has {} tokens, the model has {}, and {} are the same; "
       "use a smaller model of the same family",
       draft.vocab_size(), model.vocab_size(), same);
}

KvType parse_kv_type(const std::string& name) {
  if (name == "f16") return KvType::f16;
  if (name == "int8") return KvType::int8;
  fail(ErrorKind::invalid_argument, "the KV type '{}' is not f16 or int8", name);
}

HubOptions hub_options(const ModelOptions& options) {
  const auto report = [&options](const DownloadProgress& progress) {
    if (options.on_progress) options.on_progress(progress.file, progress.done, progress.total);
  };
  return {.progress = report, .screen = require_supported};
}

Checkpoint open_checkpoint(std::string_view model, const ModelOptions& options) {
  return Checkpoint(resolve_model(model, hub_options(options)));
}

void note_unusable_head(const ModelOptions& options, const Error& error) {
  if (options.on_note) options.on_note(fmt::format("running without the draft head: {}", error.what()));
}

Network describe_adapted(const Checkpoint& checkpoint, NetworkOptions options, std::span<const NamedAdapter> names) {
  std::vector<Adapter> adapters;
  for (const NamedAdapter& named : names) adapters.push_back(read_adapter(resolve_model(named.source)));
  options.adapters = adapters;
  return describe_network(checkpoint, options);
}

}  // namespace

LoadedModel::LoadedModel(std::string_view model, const ModelOptions& options)
    : LoadedModel(model, options, open_device(options.device, options.threads)) {}

LoadedModel::LoadedModel(std::string_view model, const ModelOptions& options, std::unique_ptr<Device> device)
    : kv_type_(parse_kv_type(options.kv_type)),
      deterministic_(options.deterministic),
      draft_tokens_(options.speculate == 0 && !options.draft.empty() ? kAutoDraftTokens : options.speculate),
      network_options_{parse_quantization(options.quantize), options.context},
      adapters_(name_adapters(options.lora)),
      checkpoint_(open_checkpoint(model, options)),
      device_(std::move(device)),
      network_(describe_adapted(checkpoint_, network_options_, adapters_)) {
  if (options.draft.empty()) {
    if (draft_tokens_ != 0) find_draft_head(model, options);
    return;
  }
  Checkpoint draft = open_checkpoint(options.draft, options);
  if (draft.contains("fc.weight") && draft.contains("hidden_norm.weight")) {
    fail(ErrorKind::unsupported, "{} is a DFlash draft; only MTP heads, EAGLE-3 and whole models can guess",
         options.draft);
  }
  if (is_eagle_head(draft) || is_mtp_head(draft)) {
    const auto read = is_eagle_head(draft) ? read_eagle_head : read_mtp_head;
    attach_draft_head(network_,
                      read(head_checkpoint_.emplace(std::move(draft)), network_, checkpoint_, network_options_));
    return;
  }
  draft_ = std::make_unique<Draft>(Draft{std::move(draft), {}});
  draft_->network = describe_network(draft_->checkpoint, network_options_);
  check_same_vocabulary(Tokenizer(checkpoint_), Tokenizer(draft_->checkpoint));
}

// Nobody asked for this head by name, so the model must run whatever is wrong with it.
void LoadedModel::find_draft_head(std::string_view model, const ModelOptions& options) try {
  if (network_.output != Output::logits || !supports_mtp_head(checkpoint_)) return;
  if (!has_mtp_head(checkpoint_)) {
    const auto path = resolve_draft_head(model, checkpoint_.path(), hub_options(options));
    if (!path) return;
    head_checkpoint_.emplace(*path);
  }
  const Checkpoint& checkpoint = head_checkpoint_ ? *head_checkpoint_ : checkpoint_;
  attach_draft_head(network_, read_mtp_head(checkpoint, network_, checkpoint_, network_options_));
} catch (const Error& error) {
  note_unusable_head(options, error);
}

void LoadedModel::load_draft_head(const ModelOptions& options, const LoadOptions& loading) try {
  network_.draft_head->layer.weights.load(head_checkpoint_ ? *head_checkpoint_ : checkpoint_, *device_, loading);
  network_.draft_head->common_output.load(checkpoint_, *device_, loading);
} catch (const Error& error) {
  if (!options.draft.empty()) throw;
  detach_draft_head(network_);
  note_unusable_head(options, error);
}

void LoadedModel::load(const ModelOptions& options) {
  const auto report = [&](int64_t done, int64_t total) {
    if (options.on_progress) options.on_progress("loading", done, total);
  };
  network_.weights.load(checkpoint_, *device_, {.threads = options.threads, .progress = report});
  if (network_.draft_head) load_draft_head(options, {.threads = options.threads});
  if (draft_) {
    draft_->network.weights.load(draft_->checkpoint, *device_, {.threads = options.threads, .progress = report});
  }
}

void LoadedModel::require_intact() const {
  if (device_->name().starts_with("metal")) checkpoint_.require_intact();  // every other device has made a copy
}

std::unique_ptr<Engine> LoadedModel::make_engine(int64_t context, int64_t slots, int64_t cache_tokens,
                                                 std::optional<double> assumed_acceptance) const {
  return std::make_unique<Engine>(*device_, network_,
                                  EngineOptions{context, slots, cache_tokens, kv_type_, deterministic_, draft_tokens_,
                                                draft_ ? &draft_->network : nullptr, assumed_acceptance,
                                                network_.joint_spans ? longest_joint_span(checkpoint_) : 0});
}

std::shared_ptr<Transcriber> LoadedModel::make_transcriber(const ModelText& text, int64_t slots) const {
  return std::make_shared<Transcriber>(*device_, network_, text, slots, kv_type_, deterministic_);
}

std::unique_ptr<Encoder> LoadedModel::make_encoder(int64_t context) const {
  return std::make_unique<Encoder>(*device_, network_, context, kv_type_, deterministic_);
}

}  // namespace bitmill
