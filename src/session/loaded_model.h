// From a MODEL argument to a network on a device.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "bitmill/model.h"
#include "engine/encoder.h"
#include "engine/engine.h"
#include "session/adapter_choice.h"

namespace bitmill {

class ModelText;
class Transcriber;

class LoadedModel {
 public:
  /// Opens the device, downloads the model if need be, and checks it.
  LoadedModel(std::string_view model, const ModelOptions& options);

  /// Moves the weights to the device. It is a step of its own so that other work can start before it.
  void load(const ModelOptions& options);

  /// Throws if the weights are still read from files that have changed since.
  void require_intact() const;

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Network& network() const { return network_; }
  [[nodiscard]] const std::vector<NamedAdapter>& adapters() const { return adapters_; }
  /// For changes before `load`.
  Network& network() { return network_; }
  [[nodiscard]] Device& device() const { return *device_; }
  /// Only after `load`. An engine or encoder must not outlive the model. The arguments are those of `EngineOptions`,
  /// and its other fields come from the `ModelOptions`.
  [[nodiscard]] std::unique_ptr<Engine> make_engine(int64_t context, int64_t slots, int64_t cache_tokens = 0,
                                                    std::optional<double> assumed_acceptance = {}) const;
  [[nodiscard]] std::unique_ptr<Encoder> make_encoder(int64_t context) const;
  [[nodiscard]] std::shared_ptr<Transcriber> make_transcriber(const ModelText& text, int64_t slots) const;

 private:
  LoadedModel(std::string_view model, const ModelOptions& options, std::unique_ptr<Device> device);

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
  std::unique_ptr<Device> device_;
  Network network_;
  std::unique_ptr<Draft> draft_;
};

}  // namespace bitmill
