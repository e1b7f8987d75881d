// A MODEL argument as files, for the commands that read a checkpoint without running it.
#pragma once

#include <string_view>

#include "apps/output.h"
#include "io/checkpoint.h"
#include "io/hub.h"

namespace bitmill::cli {

/// Downloads a hub name first, with a progress bar; its safetensors only if `weights` is set. `screen` is
/// as in `HubOptions`.
inline Checkpoint open_checkpoint(std::string_view model, bool weights,
                                  std::function<void(const Checkpoint&)> screen = {}) {
  ProgressBar bar("downloading");
  const auto progress = [&](const DownloadProgress& now) { bar.update(now.done, now.total, now.file); };
  return Checkpoint(resolve_model(model, {.progress = progress, .weights = weights, .screen = std::move(screen)}));
}

}  // namespace bitmill::cli
