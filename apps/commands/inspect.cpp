// `bitmill inspect`: what a checkpoint holds and needs, or one of its tensors decoded.
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "apps/command.h"
#include "apps/npy.h"
#include "apps/open_checkpoint.h"
#include "apps/output.h"
#include "base/error.h"
#include "base/printable.h"
#include "io/generation_config.h"
#include "models/builder.h"
#include "quant/encode.h"
#include "text/tokenizer.h"

namespace bitmill::cli {
namespace {

struct Totals {
  int64_t tensors = 0;
  int64_t parameters = 0;
  int64_t bytes = 0;

  void add(const StoredTensor& tensor) {
    ++tensors;
    parameters += tensor.bytes > 0 ? tensor.matrix.rows * tensor.matrix.cols : 0;
    bytes += tensor.bytes;
  }
};

struct Memory {
  int64_t weights = 0;
  int64_t kv_per_token = 0;  // in f16
  int64_t context = 0;
  int64_t kv_bytes = 0;  // for that context; a cache with a window stops growing
};

struct Summary {
  std::string architecture;  // empty if the files name none
  std::map<std::string, Totals> formats;
  Totals all;
  std::optional<Memory> memory;
  std::string problem;  // why the model cannot run; empty if it can
};

std::string architecture_of(const Checkpoint& checkpoint) {
  const auto type = checkpoint.config().find("model_type");
  if (type != checkpoint.config().end() && type->is_string()) return type->get<std::string>();
  return std::string(checkpoint.metadata().string("general.architecture").value_or(""));
}

Summary summarize(const Checkpoint& checkpoint, const Quantization& quantization, int64_t context) {
  Summary summary{architecture_of(checkpoint)};
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    summary.formats[tensor.type].add(tensor);
    summary.all.add(tensor);
  }
  try {
    const Network network = describe_network(checkpoint, {quantization, context});
    network.check_context(context);
    Memory memory{.weights = network.weights.bytes(), .context = context > 0 ? context : network.context};
    for (const CacheShape& cache : network.caches) {
      const int64_t per_token = cache.layout(KvType::f16).sides() * cache.heads * cache.head_dim * size_of(DType::f16);
      memory.kv_per_token += per_token;
      memory.kv_bytes += per_token * (cache.window > 0 ? std::min(cache.window, memory.context) : memory.context);
    }
    summary.memory = memory;
    network.require(network.audio ? Output::speech : network.pooling ? network.output : Output::logits);
    // What every command that takes text goes on to read.
    static_cast<void>(Tokenizer(checkpoint));
    if (!network.pooling) read_generation_config(checkpoint);
  } catch (const Error& error) {
    summary.problem = error.what();
  }
  return summary;
}

void print_summary(const Checkpoint& checkpoint, const Summary& summary) {
  const auto line = [](std::string_view label, std::string_view text) {
    print(fmt::format("{:<14}{}\n", label, printable(text, 2000)));
  };
  line("path", checkpoint.path().string());
  line("architecture", summary.architecture.empty() ? "none" : summary.architecture);
  if (const auto& memory = summary.memory) {
    line("memory", fmt::format("{} of weights + {} of f16 KV cache for {} tokens", memory_text(memory->weights),
                               memory_text(memory->kv_bytes), memory->context));
  }
  if (!summary.problem.empty()) line("cannot run", summary.problem);
  const auto row = [](std::string_view name, const Totals& totals) {
    print(fmt::format("{:<18}{:>8}{:>16}{:>12}{:>13.2f}\n", printable(name, 40), totals.tensors, totals.parameters,
                      memory_text(totals.bytes), 8.0 * totals.bytes / std::max<int64_t>(totals.parameters, 1)));
  };
  print(fmt::format("\n{:<18}{:>8}{:>16}{:>12}{:>13}\n", "format", "tensors", "parameters", "size", "bits/weight"));
  for (const auto& [name, totals] : summary.formats) row(name, totals);
  row("all", summary.all);
}

void print_tensors(const Checkpoint& checkpoint) {
  print("\n");
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    print(fmt::format("{:<55} {:<17} {}{}\n", printable(tensor.name), printable(tensor.type), tensor.shape_text(),
                      tensor.refusal.empty() ? "" : "  " + printable(tensor.refusal, 2000)));
  }
}

void print_json(const Checkpoint& checkpoint, const Summary& summary) {
  const auto totals_json = [](const Totals& totals) {
    return Json{{"tensors", totals.tensors}, {"parameters", totals.parameters}, {"bytes", totals.bytes}};
  };
  Json json = {{"path", checkpoint.path().string()},
               {"architecture", summary.architecture.empty() ? Json() : Json(summary.architecture)},
               {"parameters", summary.all.parameters},
               {"bytes", summary.all.bytes},
               {"formats", Json::object()},
               {"tensors", Json::array()},
               {"memory", nullptr},
               {"problem", summary.problem.empty() ? Json() : Json(summary.problem)}};
  for (const auto& [name, totals] : summary.formats) json["formats"][name] = totals_json(totals);
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    json["tensors"].push_back(
        {{"name", tensor.name}, {"format", tensor.type}, {"shape", tensor.shape}, {"bytes", tensor.bytes}});
  }
  if (const auto& memory = summary.memory) {
    json["memory"] = {{"weight_bytes", memory->weights},
                      {"kv_bytes_per_token", memory->kv_per_token},
                      {"context", memory->context},
                      {"kv_bytes", memory->kv_bytes}};
  }
  print(json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n");
}

/// What a tensor becomes at load. In a file that is no model, a mix stands for its main format.
const Format* loaded_format(const Checkpoint& checkpoint, const Matrix& matrix, const Quantization& quantization) {
  if (quantization.format == nullptr || !matrix.format->is_dense()) return matrix.format;
  const Format* format = fitting_format(*quantization.format, matrix.cols);
  try {
    Builder model(checkpoint, {quantization});
    const auto holds_it = [&](const Matrix& part) { return part.streams[0] == matrix.streams[0]; };
    for (const Inventory::Tensor& tensor : model.inventory().tensors) {
      if (std::ranges::any_of(tensor.parts, holds_it)) format = tensor.quantized;
    }
  } catch (const Error&) {
    checkpoint.require_intact();
  }
  return format != nullptr ? format : matrix.format;
}

/// A few rows at a time, so that memory does not grow with the tensor.
void export_tensor(const Checkpoint& checkpoint, const StoredTensor& tensor, const Quantization& quantization,
                   int threads, const std::string& path) {
  const Matrix& whole = tensor.matrix;
  const Format* format = loaded_format(checkpoint, whole, quantization);
  NpyWriter out(path, tensor.shape);
  std::vector<float> row(whole.rows > 0 ? whole.cols : 0);
  const int64_t step = 1 + (1 << 22) / std::max<int64_t>(whole.cols, 1);
  for (int64_t first = 0; first < whole.rows && whole.cols > 0; first += step) {
    const Matrix stored = whole.row_range(first, std::min(step, whole.rows - first));
    const OwnedMatrix part = format != whole.format ? quantize(stored, *format, threads) : checkpoint.unpack(stored);
    for (int64_t i = 0; i < stored.rows; ++i) {
      decode_row(part.matrix, i, row);
      out.write(row);
    }
    checkpoint.release(stored);
  }
  checkpoint.require_intact();
  out.finish();
}

class Inspect final : public Command {
 public:
  void declare(Options& options) override {
    add_model_argument(options, model_);
    options.flag("--json", json_, "Print one JSON object, with every tensor");
    options.flag("-v,--verbose", verbose_, "List every tensor");
    options.add("--tensor", tensor_, "Decode this tensor to float32");
    options.add("-o,--output", output_, "The .npy file for --tensor");
    options.add("--quantize", quantize_, "As if float weights were quantized to this mix or format at load");
    options.add("-c,--context", context_, "Tokens to size the KV cache for (default: the model's)", {0, 1 << 30});
    device_.declare(options);
  }

  void run() override {
    if (tensor_.has_value() != output_.has_value()) throw UsageError("--tensor NAME and -o OUT.npy go together");
    const Quantization quantization = parse_quantization(quantize_.value_or(""));
    const Checkpoint checkpoint = open_checkpoint(model_, /*weights=*/true);
    if (tensor_) return export_tensor(checkpoint, checkpoint.tensor(*tensor_), quantization, device_.threads, *output_);
    const Summary summary = summarize(checkpoint, quantization, context_);
    if (json_) return print_json(checkpoint, summary);
    print_summary(checkpoint, summary);
    if (verbose_) print_tensors(checkpoint);
  }

 private:
  std::string model_;
  DeviceOptions device_;  // as every command takes them; only the threads matter here
  std::optional<std::string> tensor_;
  std::optional<std::string> output_;
  std::optional<std::string> quantize_;
  int64_t context_ = 0;
  bool json_ = false;
  bool verbose_ = false;
};

}  // namespace

std::unique_ptr<Command> make_inspect() { return std::make_unique<Inspect>(); }

}  // namespace bitmill::cli
