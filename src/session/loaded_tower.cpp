#include "session/loaded_tower.h"

#include "backends/devices.h"
#include "base/error.h"
#include "io/hub.h"
#include "io/projector.h"

namespace bitmill {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;
// An engine takes the memory for its activations as its steps grow, and may have counted on what is still free.
constexpr int64_t kEngineGrowth = 512 << 20;

/// A tower is a small part of a model that chats, and suffers more from rounding, so it keeps eight bits.
const Format* tower_format(const Network& network, const std::string& quantize) {
  const Format* asked = parse_quantization(quantize).format;
  return asked == nullptr || asked->is_dense() || network.pooling ? asked : find_format("Q8_0");
}

}  // namespace

LoadedTower::LoadedTower(const LoadedModel& model, std::string_view source, const ModelOptions& options)
    : model_(&model),
      source_(source),
      projector_path_(options.projector),
      format_(tower_format(model.network(), options.quantize)),
      threads_(options.threads),
      deterministic_(options.deterministic) {
  if (!projector_path_.empty()) {
    get();
  } else if (options.expect_images && may_have_projector() && !is_present()) {
    const auto report = [&](const DownloadProgress& now) {
      if (options.on_progress) options.on_progress(now.file, now.done, now.total);
    };
    try {
      fetch_projector(source_, {.progress = report});
    } catch (const Error& error) {  // text needs none, and an image will try again
      if (options.on_note) options.on_note(fmt::format("the projector was not fetched: {}", error.what()));
    }
  }
}

bool LoadedTower::may_have_projector() const {
  return model_->checkpoint().kind() == CheckpointKind::gguf && takes_images(model_->checkpoint());
}

const Checkpoint* LoadedTower::find() {
  const Checkpoint& model = model_->checkpoint();
  const auto suits = [&](const Checkpoint& file) { return holds_tower(file, model, model_->network()); };
  if (!projector_path_.empty()) {
    projector_.emplace(projector_path_);
    if (model.kind() != CheckpointKind::gguf || !suits(*projector_)) {
      fail(kInvalid, "{} is not a projector for this model", projector_path_);
    }
  } else if (model.kind() != CheckpointKind::gguf) {
    return suits(model) ? &model : nullptr;
  } else if (may_have_projector()) {
    projector_ = find_projector(model, suits);
  }
  return projector_ ? &*projector_ : nullptr;
}

bool LoadedTower::is_present() try {
  const std::scoped_lock lock(mutex_);
  return tower_ || find() != nullptr;
} catch (const Error&) {
  return false;  // text needs no tower, and an image will meet the error again
}

const Tower& LoadedTower::get() {
  const std::scoped_lock lock(mutex_);
  if (load_error_) std::rethrow_exception(load_error_);
  if (tower_) return *tower_;
  const Checkpoint& model = model_->checkpoint();
  file_ = find();
  if (file_ == nullptr && may_have_projector()) {
    fetch_projector(source_);
    file_ = find();
  }
  if (file_ == nullptr) {
    fail(kInvalid, "the model reads no images: {}",
         may_have_projector()  ? "no projector file (mmproj) that suits it lies beside it"
         : takes_images(model) ? "its files hold no vision tower"
                               : "it has no vision tower of a kind that is supported");
  }
  Tower tower = describe_tower(*file_, model, format_);
  if (const Network& network = model_->network(); !network.pooling && tower.output_width != network.input_width()) {
    fail(ErrorKind::bad_file, "the vision tower of {} gives rows of {} values, but the model takes {}",
         file_->path().string(), tower.output_width, network.input_width());
  }
  return tower_.emplace(std::move(tower));
}

int64_t LoadedTower::bytes_on(const Device& device) const {
  return tower_->weights.bytes() + TowerRunner::bytes(device, *tower_, tower_->largest_view, 1);
}

Buffer LoadedTower::keep_room() {
  Device& device = model_->first_device();
  if (device.memory().is_hosts || model_->placement().is_tight() || !is_present()) return {};
  try {
    get();
  } catch (const Error&) {
    return {};  // as in `is_present`
  }
  has_room_ = bytes_on(device) <= device.memory().free / 2;
  return has_room_ ? device.allocate(bytes_on(device)) : Buffer();
}

void LoadedTower::load() try {
  Device* device = &model_->first_device();
  const int64_t needed = bytes_on(*device) + (has_room_ ? 0 : kEngineGrowth);
  if (const MemoryInfo memory = device->memory();
      !memory.is_hosts && (memory.free < needed || model_->placement().is_tight())) {
    spare_device_ = open_device("cpu", threads_);
    device = spare_device_.get();
  }
  tower_->weights.load(*file_, *device, {.threads = threads_});
  runner_.emplace(*device, *tower_, deterministic_);
} catch (...) {
  const std::scoped_lock lock(mutex_);
  load_error_ = std::current_exception();  // so that later requests fail before they reach the engine
  throw;
}

std::vector<float> LoadedTower::run(std::span<const Pixels> views) {
  get();
  if (!runner_) load();
  if (model_->device().name().starts_with("metal")) file_->require_intact();  // every other device has made a copy
  return runner_->run(views);
}

}  // namespace bitmill
