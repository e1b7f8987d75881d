// Finds the family of a model's tower.
#include "models/vision/tower.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "models/vision/reader.h"

namespace bitmill {
namespace {

std::string_view projector_type(const Checkpoint& file) {
  const GgufMetadata& keys = file.metadata();  // a file that also has a tower for audio names each apart
  return keys.string("clip.vision.projector_type").value_or(keys.string("clip.projector_type").value_or(""));
}

/// The first that serves the model and, if it is given, is that of the projector.
const TowerFamily* family_for(const Checkpoint& model, const Checkpoint* file = nullptr) {
  static const std::vector<TowerFamily> all{clip_tower(),   siglip_tower(), smolvlm_tower(),       qwen_tower(),
                                            gemma3_tower(), gemma4_tower(), gemma4_unified_tower()};
  const Settings settings(model);
  const auto found = std::ranges::find_if(all, [&](const TowerFamily& family) {
    if (file != nullptr && settings.is_gguf() && projector_type(*file) != family.projector) return false;
    return is_among(settings.architecture(), settings.is_gguf() ? family.architectures : family.model_types);
  });
  return found != all.end() ? &*found : nullptr;
}

}  // namespace

bool takes_images(const Checkpoint& model) { return family_for(model) != nullptr; }

bool holds_tower(const Checkpoint& file, const Checkpoint& model, const Network& network) {
  const TowerFamily* family = family_for(model, &file);
  if (family == nullptr || file.kind() != model.kind()) return false;
  if (file.kind() != CheckpointKind::gguf) {  // mlx-lm drops the tower, and leaves its settings
    return std::ranges::any_of(
        file.tensors(), [](const StoredTensor& tensor) { return tensor.name.find("patch_") != std::string::npos; });
  }
  return file.metadata().integer("clip.vision.projection_dim") == network.hidden;
}

Tower describe_tower(const Checkpoint& file, const Checkpoint& model, const Format* format) {
  const TowerFamily* family = family_for(model, &file);
  invariant(family != nullptr, "only a model that takes images is asked for its tower");
  Tower tower;
  file.reading([&] {
    TowerReader reader(file, *family, format);
    family->describe(reader);
    tower = std::move(reader.tower());
  });
  return tower;
}

int64_t longest_joint_span(const Checkpoint& model) try {
  const TowerFamily* family = family_for(model);
  if (family == nullptr || std::ranges::count(family->settings, "tokens", &Setting::name) == 0) return 0;
  return TowerReader(model, *family, nullptr).count("tokens", 4096);
} catch (const Error&) {
  return 0;  // text needs none of these settings, and an image will meet the error again
}

}  // namespace bitmill
