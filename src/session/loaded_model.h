// From a MODEL argument to a network on a device.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "bitmill/model.h"
#include "engine/encoder.h"
#include "engine/engine.h"
#include "placement/placement.h"
#include "session/adapter_choice.h"

namespace bitmill {

class ModelText;
class Transcriber;

namespace shards {
class Node;
}

/// As in `EngineOptions`.
struct Capacity {
  int64_t slots = 1;
  int64_t cache_tokens = 0;
};

class LoadedModel {
 public:
  /// Opens the device, downloads the model if need be, and checks it.
  LoadedModel(std::string_view model, const ModelOptions& options);
  ~LoadedModel();

  /// Moves the weights to the device, or to the host where they leave the device too little for `options.context` and
  /// `capacity`. It is a step of its own so that other work can start before it.
  void load(const ModelOptions& options, const Capacity& capacity = {});

  /// In place of `load`, on any node but 0: loads this node's parts, and does its share of the work until node 0 ends.
  void follow(const ModelOptions& options);

  /// Throws if the weights are still read from files that have changed since.
  void require_intact() const;

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Network& network() const { return network_; }
  [[nodiscard]] const std::vector<NamedAdapter>& adapters() const { return adapters_; }
  /// For changes before `load`.
  Network& network() { return network_; }
  [[nodiscard]] Device& device() const { return combined_ ? *combined_ : *devices_[0]; }
  /// For what runs whole on one device, beside a model that may not.
  [[nodiscard]] Device& first_device() const { return *devices_[0]; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  /// Absent unless experts are cached.
  [[nodiscard]] std::optional<ExpertCounts> expert_counts() const;
  /// Only after `load`. An engine or encoder must not outlive the model. The arguments are those of `EngineOptions`,
  /// and its other fields come from the `ModelOptions`.
  [[nodiscard]] std::unique_ptr<Engine> make_engine(int64_t context, int64_t slots, int64_t cache_tokens = 0,
                                                    std::optional<double> assumed_acceptance = {}) const;
  [[nodiscard]] std::unique_ptr<Encoder> make_encoder(int64_t context) const;
  [[nodiscard]] std::shared_ptr<Transcriber> make_transcriber(const ModelText& text, int64_t slots) const;

 private:
  LoadedModel(std::string_view model, const ModelOptions& options, std::vector<std::unique_ptr<Device>> devices);
  void meet(const ModelOptions& options);
  void place(const ModelOptions& options, const Capacity& capacity);
  void load_on_one_device(const LoadOptions& loading);

  [[nodiscard]] EngineOptions engine_options(int64_t context, int64_t slots, int64_t cache_tokens) const;

  void find_draft_head(std::string_view model, const ModelOptions& options);
  void load_draft_head(const ModelOptions& options, const LoadOptions& loading);

  struct Draft {
    Checkpoint checkpoint;
    Network network;
  };

  KvType kv_type_;
  bool deterministic_;
  int64_t draft_tokens_;
  NetworkOptions network_options_;
  std::vector<NamedAdapter> adapters_;
  Checkpoint checkpoint_;
  std::optional<Checkpoint> head_checkpoint_;  // if the draft head is in a file of its own
  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<Device> cpu_;         // if the placement is tight
  std::unique_ptr<shards::Node> node_;  // if there are several ranks
  std::unique_ptr<Device> combined_;    // in either case
  Placement placement_;
  Network network_;
  std::unique_ptr<Draft> draft_;
};

}  // namespace bitmill
