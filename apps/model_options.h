// The options that every command which runs a model shares.
#pragma once

#include <optional>
#include <string>

#include "apps/options.h"
#include "bitmill/model.h"

namespace bitmill::cli {

/// MODEL, `--device`, `-t`, `--gpu-memory`, those for nodes, `-c`, `--kv-type`, `--quantize` and `--deterministic`.
struct ModelArguments {
  std::string model;
  DeviceOptions device;
  ModelOptions options;
  std::optional<int> speculate;
  std::optional<std::string> template_file;
  bool one_adapter = false;

  void declare(Options& parser);
  /// All but MODEL.
  void declare_loading(Options& parser);
  void declare_template(Options& parser);
  void declare_projector(Options& parser);
  /// `--speculate` and `--draft`.
  void declare_speculation(Options& parser, bool by_default = true);
  /// With a progress bar and notes on standard error.
  [[nodiscard]] ModelOptions complete() const;
  /// On a node other than 0, does that node's share of the work, and returns true when node 0 has ended.
  [[nodiscard]] bool follow() const;
  [[nodiscard]] Model load() const { return Model(model, complete()); }
};

/// `--temp`, `--top-k`, `--top-p`, `--min-p` and `--seed`.
void add_sampling_options(Options& parser, GenerateOptions& options);

}  // namespace bitmill::cli
