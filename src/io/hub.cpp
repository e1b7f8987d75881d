#include "io/hub.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "io/checkpoint.h"
#include "io/hub/cache.h"
#include "io/hub/name.h"
#include "io/limits.h"
#include "io/projector.h"
#include "io/shards.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

bool holds_weights(const std::string& file) { return file.ends_with(".gguf") || file.ends_with(".safetensors"); }

class HubModel {
 public:
  HubModel(hub::ModelName name, const HubOptions& options)
      : name_(std::move(name)),
        options_(options),
        settings_(hub::Settings::from_environment()),
        cache_(settings_.cache, name_.repo) {}

  /// A model that is whole in the cache is taken as it is, unless it is to be updated.
  [[nodiscard]] fs::path resolve(bool update) const {
    if (const auto path = complete_in_cache(cache_.remembered_listing()); path && !update) return *path;
    std::optional<hub::Remote> remote;
    hub::Listing listing;
    try {
      if (settings_.offline) {
        fail(ErrorKind::network, "{} is not in the cache at {}, or not all of it, and HF_HUB_OFFLINE is set",
             name_.text(), settings_.cache.string());
      }
      listing = remote.emplace(settings_, name_.repo, [&](int64_t seconds) { report_wait(seconds); }).list();
    } catch (const Error&) {
      if (update && !settings_.offline) throw;
      // Make do with what is there: another tool's download, or another variant than the default.
      if (const auto path = complete_in_cache(cache_.present_listing())) return *path;
      throw;
    }
    const hub::Selection selection = select(listing);
    bool changed = false;
    bool screened = !options_.screen;
    for (const std::string& file : selection.files) {
      if (cache_.has(listing.commit, file)) continue;
      if (holds_weights(file) && !std::exchange(screened, true)) screen(*remote, listing, selection);
      cache_.add(*remote, listing.commit, file, options_);
      changed = true;
    }
    try {
      cache_.remember(listing);  // last, so that an older commit stays usable until this one is whole
    } catch (const Error&) {
      if (changed) throw;  // otherwise the cache may be a read-only one, shared by several users
    }
    return entry(listing, selection);
  }

  /// It goes by the listing that came with the model, so the hub is asked only for a file that is known to be there.
  template <class Choose>
  std::optional<fs::path> accessory(const Choose& choose) const {
    std::optional<hub::Listing> listing = cache_.remembered_listing();
    if (!listing || settings_.offline) listing = cache_.present_listing();
    const auto file = listing ? choose(listing->files) : std::nullopt;
    if (!file) return std::nullopt;
    if (!cache_.has(listing->commit, *file)) {
      hub::Remote remote(settings_, name_.repo, [&](int64_t seconds) { report_wait(seconds); });
      cache_.add(remote, listing->commit, *file, options_);
    }
    return cache_.snapshot(listing->commit) / *file;
  }

 private:
  void report_wait(int64_t seconds) const {
    if (options_.progress) options_.progress({fmt::format("the hub asks for a pause of {} s", seconds), 0, 1});
  }

  /// The small files are in the cache by now.
  void screen(hub::Remote& remote, const hub::Listing& listing, const hub::Selection& selection) const {
    std::vector<std::string> headers;
    int64_t room = limits::kTextBytes;
    for (const std::string& file : selection.files) {
      if (selection.entry.empty()) break;
      std::optional<std::string> header = gguf_header(remote, listing.commit, file, room);
      if (!header) return;
      room -= std::ssize(*header);
      headers.push_back(std::move(*header));
    }
    options_.screen(Checkpoint::outline(entry(listing, selection), std::move(headers)));
  }

  /// Nothing if it looks damaged: the download, which is checked against its hash, then decides.
  static std::optional<std::string> gguf_header(hub::Remote& remote, const std::string& commit, const std::string& file,
                                                int64_t room) {
    std::string start;
    // A header is mostly its vocabulary: 2 to 16 MB in a first shard, and nothing in the others.
    for (int64_t bytes = 1 << 18; bytes <= room; bytes *= 4) {
      remote.read_start(commit, file, bytes, start);
      try {
        if (read_gguf_header(start, file)) return start;
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::unsupported) throw;
        break;
      }
      if (std::ssize(start) < bytes) break;
    }
    return std::nullopt;
  }

  [[nodiscard]] hub::Selection select(const hub::Listing& listing) const {
    return hub::select_files(listing, name_.repo, name_.variant, options_.weights);
  }

  [[nodiscard]] fs::path entry(const hub::Listing& listing, const hub::Selection& selection) const {
    const fs::path folder = cache_.snapshot(listing.commit);
    return selection.entry.empty() ? folder : folder / selection.entry;
  }

  [[nodiscard]] std::optional<fs::path> complete_in_cache(const std::optional<hub::Listing>& listing) const {
    if (!listing) return std::nullopt;
    try {
      const hub::Selection selection = select(*listing);
      const auto cached = [&](const std::string& file) { return cache_.has(listing->commit, file); };
      if (!std::all_of(selection.files.begin(), selection.files.end(), cached)) return std::nullopt;
      return entry(*listing, selection);
    } catch (const Error&) {
      return std::nullopt;  // nothing suits; the hub may have more by now
    }
  }

  hub::ModelName name_;
  const HubOptions& options_;
  hub::Settings settings_;
  hub::Cache cache_;
};

}  // namespace

fs::path resolve_model(std::string_view model, const HubOptions& options) {
  std::error_code error;
  if (fs::exists(model, error)) return model;
  if (error) fail(ErrorKind::bad_file, "cannot open {}: {}", model, error.message());
  std::optional<hub::ModelName> name = hub::ModelName::parse(model);
  if (!name) {
    fail(ErrorKind::bad_file, "{} does not exist; a model is a GGUF file, a folder, or a hub name such as owner/repo",
         model);
  }
  return HubModel(std::move(*name), options).resolve(/*update=*/false);
}

std::optional<fs::path> resolve_draft_head(std::string_view model, const fs::path& resolved,
                                           const HubOptions& options) {
  if (resolved.extension() != ".gguf") return std::nullopt;
  std::error_code ignored;
  if (std::optional<hub::ModelName> name = hub::ModelName::parse(model); name && !fs::exists(model, ignored)) {
    return HubModel(std::move(*name), options).accessory([&](const auto& files) {
      return draft_head_for(resolved.filename().string(), files);
    });
  }
  const fs::path folder = fs::absolute(resolved, ignored).parent_path();
  std::vector<std::string> names = names_in(folder, ".gguf");
  for (const std::string inner : {"MTP/", "mtp/"}) {
    if (!fs::is_directory(folder / inner, ignored)) continue;
    for (const std::string& name : names_in(folder / inner, ".gguf")) names.push_back(inner + name);
  }
  const std::optional<std::string> file = draft_head_for(resolved.filename().string(), names);
  return file ? std::optional(folder / *file) : std::nullopt;
}

fs::path pull_model(std::string_view model, const HubOptions& options) {
  std::optional<hub::ModelName> name = hub::ModelName::parse(model);
  if (!name) fail(ErrorKind::invalid_argument, "{} is not a hub name such as owner/repo", model);
  return HubModel(std::move(*name), options).resolve(/*update=*/true);
}

void fetch_projector(std::string_view model, const HubOptions& options) {
  std::optional<hub::ModelName> name = hub::ModelName::parse(model);
  if (std::error_code ignored; !name || fs::exists(model, ignored)) return;
  HubModel(std::move(*name), options).accessory([](const auto& files) {
    const std::vector<std::string> projectors = gguf_projectors(files);
    return projectors.empty() ? std::nullopt : std::optional(projectors[0]);
  });
}

}  // namespace bitmill
