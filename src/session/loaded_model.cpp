// Ties the hub, the checkpoint, the model's family and the back end together.
#include "session/loaded_model.h"

#include <algorithm>

#include "backends/devices.h"
#include "base/error.h"
#include "base/resources.h"
#include "io/adapter.h"
#include "io/hub.h"
#include "models/mtp_head.h"
#include "models/vision/tower.h"
#include "placement/offload_device.h"
#include "placement/placed_weights.h"
#include "session/devices.h"
#include "session/speech/transcriber.h"
#include "shards/sharded_device.h"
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

LoadOptions load_options(const ModelOptions& options) {
  const auto report = [&options](int64_t done, int64_t total) {
    if (options.on_progress) options.on_progress("loading", done, total);
  };
  return {.threads = options.threads, .progress = report};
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
  if (is_draft_head(checkpoint)) {
    fail(ErrorKind::invalid_argument, "{} only guesses for another model; name that one, and this as its --draft",
         checkpoint.path().string());
  }
  std::vector<Adapter> adapters;
  for (const NamedAdapter& named : names) adapters.push_back(read_adapter(resolve_model(named.source)));
  options.adapters = adapters;
  return describe_network(checkpoint, options);
}

}  // namespace

LoadedModel::LoadedModel(std::string_view model, const ModelOptions& options)
    : LoadedModel(model, options, open_devices(options)) {}

LoadedModel::LoadedModel(std::string_view model, const ModelOptions& options,
                         std::vector<std::unique_ptr<Device>> devices)
    : kv_type_(parse_kv_type(options.kv_type)),
      deterministic_(options.deterministic),
      draft_tokens_(options.speculate == 0 && !options.draft.empty() ? kAutoDraftTokens : options.speculate),
      network_options_{parse_quantization(options.quantize), options.context},
      adapters_(name_adapters(options.lora)),
      checkpoint_(open_checkpoint(model, options)),
      devices_(std::move(devices)),
      network_(describe_adapted(checkpoint_, network_options_, adapters_)) {
  if (options.draft.empty()) {
    if (draft_tokens_ != 0) find_draft_head(model, options);
    return;
  }
  Checkpoint draft = open_checkpoint(options.draft, options);
  if (is_draft_head(draft)) {
    head_checkpoint_.emplace(std::move(draft));
    attach_draft_head(network_, read_draft_head(*head_checkpoint_, network_, checkpoint_, network_options_));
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
  network_.draft_head->layer.weights.load(head_checkpoint_ ? *head_checkpoint_ : checkpoint_, device(), loading);
  network_.draft_head->common_output.load(checkpoint_, device(), loading);
} catch (const Error& error) {
  if (!options.draft.empty()) throw;
  detach_draft_head(network_);
  note_unusable_head(options, error);
}

LoadedModel::~LoadedModel() = default;

void LoadedModel::load(const ModelOptions& options, const Capacity& capacity) {
  if (options.nodes.rank != 0)
    fail(ErrorKind::invalid_argument, "only node 0 gives results, and this is node {}", options.nodes.rank);
  const LoadOptions loading = load_options(options);
  std::string note;
  if (devices_.size() > 1 || options.nodes.count > 1) {
    meet(options);
    combined_ = shards::make_sharded_device(*node_, name_of_group(devices_, options.nodes));
    node_->load(network_, checkpoint_, *combined_, loading);
    note = shards::describe(network_, node_->layout(), combined_->name());
  } else {
    place(options, capacity);
    load_on_one_device(loading);
    if (placement_.uses_host()) note = describe(placement_, network_, device());
  }
  if (options.on_note && !note.empty()) options.on_note(note);
  if (network_.draft_head) load_draft_head(options, {.threads = options.threads});
  if (draft_) draft_->network.weights.load(draft_->checkpoint, device(), loading);
}

// A draft head that nobody asked for gives way where it leaves too little room, and to cached experts: each guess
// would miss some of its own.
void LoadedModel::place(const ModelOptions& options, const Capacity& capacity) {
  const Demand demand{engine_options(options.context, capacity.slots, capacity.cache_tokens), host_memory().available};
  const bool can_detach = network_.draft_head && options.draft.empty();
  try {
    placement_ = place_weights(*devices_[0], network_, demand);
    if (!can_detach || !placement_.has(Home::cached)) return;
  } catch (const Error& error) {
    if (!can_detach || error.kind() != ErrorKind::out_of_memory) throw;
  }
  detach_draft_head(network_);
  placement_ = place_weights(*devices_[0], network_, demand);
}

void LoadedModel::load_on_one_device(const LoadOptions& loading) {
  Device& only = *devices_[0];
  if (!placement_.is_tight()) return network_.weights.load(checkpoint_, only, loading);
  cpu_ = open_device("cpu", loading.threads);
  load_placed(network_, checkpoint_, only, *cpu_, placement_, loading);
  combined_ = std::make_unique<OffloadDevice>(only, *cpu_, placement_.step_rows, placement_.kept_free);
}

void LoadedModel::meet(const ModelOptions& options) {
  if (network_.audio) fail(ErrorKind::unsupported, "Whisper runs on one device; name only one");
  if (options.nodes.count > 1 && !adapters_.empty()) {
    fail(ErrorKind::unsupported, "adapters cannot run over several nodes; merge them into the weights");
  }
  node_ = std::make_unique<shards::Node>(devices_, checkpoint_, network_,
                                         shards::NodeOptions{options.nodes, deterministic_});
}

void LoadedModel::follow(const ModelOptions& options) {
  meet(options);
  node_->load(network_, checkpoint_, *devices_[0], load_options(options));
  if (options.on_note) options.on_note(fmt::format("node {} is ready; node 0 gives the results", options.nodes.rank));
  node_->follow();
}

std::optional<ExpertCounts> LoadedModel::expert_counts() const {
  return placement_.has(Home::cached) ? std::optional(card_of(*devices_[0])->expert_counts()) : std::nullopt;
}

void LoadedModel::require_intact() const {
  // All other weights are copies. The host's inputs are rows of tables in the file.
  const bool reads_file = device().name().starts_with("metal") || placement_.has(Home::file);
  if (reads_file || network_.host_inputs.width > 0) checkpoint_.require_intact();
}

std::unique_ptr<Engine> LoadedModel::make_engine(int64_t context, int64_t slots, int64_t cache_tokens,
                                                 std::optional<double> assumed_acceptance) const {
  EngineOptions options = engine_options(context > 0 ? context : placement_.context, slots, cache_tokens);
  options.assumed_acceptance = assumed_acceptance;
  return std::make_unique<Engine>(device(), network_, options);
}

EngineOptions LoadedModel::engine_options(int64_t context, int64_t slots, int64_t cache_tokens) const {
  return {context,
          slots,
          cache_tokens,
          kv_type_,
          deterministic_,
          draft_tokens_,
          draft_ ? &draft_->network : nullptr,
          {},
          network_.joint_spans ? longest_joint_span(checkpoint_) : 0};
}

std::shared_ptr<Transcriber> LoadedModel::make_transcriber(const ModelText& text, int64_t slots) const {
  return std::make_shared<Transcriber>(device(), network_, text, slots, kv_type_, deterministic_);
}

std::unique_ptr<Encoder> LoadedModel::make_encoder(int64_t context) const {
  return std::make_unique<Encoder>(device(), network_, context, kv_type_, deterministic_);
}

}  // namespace bitmill
