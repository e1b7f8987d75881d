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
#include "backends/devices.h"
#include "base/error.h"
#include "base/printable.h"
#include "base/resources.h"
#include "io/generation_config.h"
#include "models/builder.h"
#include "placement/placement.h"
#include "quant/encode.h"
#include "session/devices.h"
#include "shards/split.h"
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
  int64_t kv_per_token = 0;  // in f16, with its scales
  int64_t context = 0;
  int64_t kv_bytes = 0;  // for that context; a cache with a window stops growing
};

/// Where the weights would lie on the device that the options name.
struct DevicePlan {
  std::string device;
  std::string text;  // or why the device cannot run the model
  std::optional<PlacedBytes> bytes;
};

struct Intent {
  DeviceOptions device;
  int64_t gpu_memory = 0;
  int64_t context = 0;
};

struct Summary {
  std::string architecture;  // empty if the files name none
  std::map<std::string, Totals> formats;
  Totals all;
  std::optional<Memory> memory;
  std::optional<DevicePlan> plan;
  std::string problem;  // why the model cannot run; empty if it can
};

std::string architecture_of(const Checkpoint& checkpoint) {
  const auto type = checkpoint.config().find("model_type");
  if (type != checkpoint.config().end() && type->is_string()) return type->get<std::string>();
  return std::string(checkpoint.metadata().string("general.architecture").value_or(""));
}

Memory memory_of(const Network& network, const Device& device, int64_t context) {
  Memory memory{.weights = network.weights.bytes(), .context = context > 0 ? context : network.context};
  for (const CacheShape& cache : network.caches) {
    const int64_t per_token = device.kv_page_bytes(cache.layout(KvType::f16)) / kPageTokens;
    memory.kv_per_token += per_token;
    memory.kv_bytes += per_token * (cache.window > 0 ? std::min(cache.window, memory.context) : memory.context);
  }
  return memory;
}

/// A model can be inspected on a machine that cannot run it.
void add_plan(Summary& summary, const Network& network, const Intent& intent) {
  summary.memory = memory_of(network, *open_device("cpu", 1), intent.context);
  DevicePlan& plan = summary.plan.emplace(DevicePlan{intent.device.device});
  try {
    const auto devices = open_devices({.device = plan.device, .threads = 1, .gpu_memory = intent.gpu_memory});
    const auto& device = devices[0];
    plan.device = name_of_group(devices, {});
    if (card_of(*device) != nullptr) summary.memory = memory_of(network, *device, intent.context);
    if (devices.size() > 1) {
      std::vector<std::string> cards;
      std::vector<int64_t> free_bytes;
      for (const auto& each : devices) {
        cards.push_back(each->description());
        free_bytes.push_back(each->memory().free);
      }
      plan.text = shards::describe(network, shards::choose_layout(network, cards, free_bytes, false), plan.device);
      return;
    }
    const Placement placement =
        place_weights(*device, network, {.engine = {.context = intent.context}, .host_bytes = host_memory().available});
    plan.bytes = placed_bytes(placement, network);
    plan.text = describe(placement, network, *device);
    if (placement.is_tight()) plan.text += fmt::format("; with a context of {} tokens", placement.context);
  } catch (const Error& error) {
    plan.text = error.what();
  }
}

Summary summarize(const Checkpoint& checkpoint, const Quantization& quantization, const Intent& intent) {
  const int64_t context = intent.context;
  Summary summary{architecture_of(checkpoint)};
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    summary.formats[tensor.type].add(tensor);
    summary.all.add(tensor);
  }
  try {
    const Network network = describe_network(checkpoint, {quantization, context});
    network.check_context(context);
    add_plan(summary, network, intent);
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
  if (summary.plan) line("placement", summary.plan->text);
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
               {"placement", nullptr},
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
  if (const auto& plan = summary.plan) json["placement"] = {{"device", plan->device}, {"summary", plan->text}};
  if (summary.plan && summary.plan->bytes) {
    const PlacedBytes& bytes = *summary.plan->bytes;
    json["placement"].update({{"device_bytes", bytes.device},
                              {"cached_bytes", bytes.cached},
                              {"pinned_bytes", bytes.pinned},
                              {"cpu_bytes", bytes.cpu},
                              {"file_bytes", bytes.file}});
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
    options.add("-c,--context", intent_.context, "Tokens to size the KV cache for (default: the model's)",
                {0, 1 << 30});
    intent_.device.declare(options);
    add_gpu_memory_option(options, intent_.gpu_memory);
  }

  void run() override {
    if (tensor_.has_value() != output_.has_value()) throw UsageError("--tensor NAME and -o OUT.npy go together");
    const Quantization quantization = parse_quantization(quantize_.value_or(""));
    const Checkpoint checkpoint = open_checkpoint(model_, /*weights=*/true);
    if (tensor_)
      return export_tensor(checkpoint, checkpoint.tensor(*tensor_), quantization, intent_.device.threads, *output_);
    const Summary summary = summarize(checkpoint, quantization, intent_);
    if (json_) return print_json(checkpoint, summary);
    print_summary(checkpoint, summary);
    if (verbose_) print_tensors(checkpoint);
  }

 private:
  std::string model_;
  Intent intent_;
  std::optional<std::string> tensor_;
  std::optional<std::string> output_;
  std::optional<std::string> quantize_;
  bool json_ = false;
  bool verbose_ = false;
};

}  // namespace

std::unique_ptr<Command> make_inspect() { return std::make_unique<Inspect>(); }

}  // namespace bitmill::cli
