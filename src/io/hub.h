// From a MODEL argument to files on this machine, by way of the Hugging Face hub if need be.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>

namespace bitmill {

class Checkpoint;

struct DownloadProgress {
  std::string_view file;  // safe to print
  int64_t done = 0;       // bytes; equals `total` in a file's last report
  int64_t total = 0;
};

struct HubOptions {
  /// Called on the caller's thread, about ten times a second. An exception from it stops the download, which a later
  /// call resumes. Optional.
  std::function<void(const DownloadProgress&)> progress;
  /// False leaves out a repository's safetensors, for commands that need only the tokenizer.
  bool weights = true;
  /// Gets the model's `Checkpoint::outline` before any weights are downloaded, and throws to refuse it. Optional.
  std::function<void(const Checkpoint&)> screen;
};

/// A path that exists is returned as it is. Otherwise `model` must be `owner/repo`, `owner/repo:Q4_K_M` or an address
/// on the hub, and the result is a folder or a GGUF file in the Hugging Face cache, downloaded first if it is not
/// there.
std::filesystem::path resolve_model(std::string_view model, const HubOptions& options = {});
/// The same for a hub name alone. It asks the hub even if the model is cached, and so brings that up to date.
std::filesystem::path pull_model(std::string_view model, const HubOptions& options = {});
/// The file with a draft head beside `resolved`, which one of those two gave for `model`, if that is a GGUF file and
/// has one. For a hub name it is downloaded if need be.
std::optional<std::filesystem::path> resolve_draft_head(std::string_view model, const std::filesystem::path& resolved,
                                                        const HubOptions& options = {});
/// Gets the file with a GGUF model's vision tower into the cache too, if `model` is a hub name whose repository has
/// one.
void fetch_projector(std::string_view model, const HubOptions& options = {});

}  // namespace bitmill
