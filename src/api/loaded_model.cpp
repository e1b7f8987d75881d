// Ties the hub, the checkpoint, the model's family and the back end together.
#include "api/loaded_model.h"

#include "api/devices.h"
#include "base/error.h"
#include "io/hub.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

KvType parse_kv_type(const std::string& name) {
  if (name == "f16") return KvType::f16;
  if (name == "int8") return KvType::int8;
  fail(ErrorKind::invalid_argument, "the KV type '{}' is not f16 or int8", name);
}

Checkpoint open_checkpoint(std::string_view model, const ModelOptions& options) {
  const auto report = [&](const DownloadProgress& progress) {
    if (options.on_progress) options.on_progress(progress.file, progress.done, progress.total);
  };
  return Checkpoint(resolve_model(model, {.progress = report}));
}

}  // namespace

LoadedModel::LoadedModel(std::string_view model, const ModelOptions& options)
    : LoadedModel(model, options, open_device(options.device, options.threads)) {}

LoadedModel::LoadedModel(std::string_view model, const ModelOptions& options, std::unique_ptr<Device> device)
    : kv_type_(parse_kv_type(options.kv_type)),
      quantize_(options.quantize.empty() ? nullptr : &parse_format(options.quantize)),
      checkpoint_(open_checkpoint(model, options)),
      device_(std::move(device)),
      network_(describe_network(checkpoint_, quantize_)) {}

void LoadedModel::load(const ModelOptions& options) {
  const auto report = [&](int64_t done, int64_t total) {
    if (options.on_progress) options.on_progress("loading", done, total);
  };
  network_.weights.load(checkpoint_, *device_, {.threads = options.threads, .progress = report});
}

std::unique_ptr<Engine> LoadedModel::make_engine(int64_t context, int64_t slots) const {
  return std::make_unique<Engine>(*device_, network_, EngineOptions{context, slots, kv_type_});
}

std::unique_ptr<Encoder> LoadedModel::make_encoder(int64_t context) const {
  return std::make_unique<Encoder>(*device_, network_, context, kv_type_);
}

}  // namespace bitmill
