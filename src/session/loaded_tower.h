// A model's vision tower. It is found and checked when the first image comes, and loaded when that is to run, so a
// model that gets only text pays nothing for it.
#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/tower_runner.h"
#include "session/loaded_model.h"

namespace bitmill {

/// For any thread, but for `run`.
class LoadedTower {
 public:
  /// The model outlives it. `source` is the name that it was opened by.
  LoadedTower(const LoadedModel& model, std::string_view source, const ModelOptions& options);

  /// Whether the model has one on this machine, and it is sound.
  [[nodiscard]] bool is_present();
  /// Throws `invalid_argument`, with the reason, for a model that reads no images. It may download a projector.
  const Tower& get();
  /// Holds the device memory that the tower will need, for as long as the engine is being sized.
  [[nodiscard]] Buffer keep_room();
  /// As `TowerRunner::run`, on the thread that runs the model.
  std::vector<float> run(std::span<const Pixels> views);

 private:
  [[nodiscard]] bool may_have_projector() const;
  /// Null if there is none.
  const Checkpoint* find();
  [[nodiscard]] int64_t bytes_on(const Device& device) const;
  void load();

  const LoadedModel* model_;
  std::string source_;
  std::string projector_path_;
  const Format* format_;
  int threads_;
  bool deterministic_;
  bool has_room_ = false;  // that `keep_room` held

  std::mutex mutex_;
  std::optional<Checkpoint> projector_;
  const Checkpoint* file_ = nullptr;
  std::unique_ptr<Device> spare_device_;  // the CPU, if the model's own device had no room
  std::optional<Tower> tower_;
  std::exception_ptr load_error_;
  std::optional<TowerRunner> runner_;
};

}  // namespace bitmill
