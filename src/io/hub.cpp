#include "io/hub.h"

#include <algorithm>
#include <optional>
#include <string>

#include "base/error.h"
#include "io/hub/cache.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

/// An owner's or a repository's name, by the hub's rules. "--" separates the two in the cache.
bool is_hub_word(std::string_view word) {
  const auto allowed = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) || c == '-' || c == '_' || c == '.';
  };
  return !word.empty() && word.size() <= 96 && word.front() != '.' && std::all_of(word.begin(), word.end(), allowed) &&
         word.find("--") == std::string_view::npos && word.find("..") == std::string_view::npos;
}

class HubModel {
 public:
  HubModel(std::string_view repo, std::string_view variant, const HubOptions& options)
      : repo_(repo),
        variant_(variant),
        options_(options),
        settings_(hub::Settings::from_environment()),
        cache_(settings_.cache, repo_) {}

  [[nodiscard]] fs::path resolve() const {
    const std::optional<hub::Listing> remembered = cache_.remembered_listing();
    if (const auto path = complete_in_cache(remembered)) return *path;
    std::optional<hub::Remote> remote;
    hub::Listing listing;
    try {
      if (settings_.offline) {
        fail(ErrorKind::network, "{} is not in the cache at {}, or not all of it, and HF_HUB_OFFLINE is set", name(),
             settings_.cache.string());
      }
      listing = remote.emplace(settings_, repo_).list();
    } catch (const Error&) {
      // Make do with what is there: another tool's download, or another variant than the default.
      if (const auto path = complete_in_cache(cache_.present_listing())) return *path;
      throw;
    }
    const hub::Selection selection = select(listing);
    bool changed = false;
    for (const std::string& file : selection.files) {
      if (cache_.has(listing.commit, file)) continue;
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

 private:
  [[nodiscard]] std::string name() const { return variant_.empty() ? repo_ : repo_ + ":" + variant_; }

  [[nodiscard]] hub::Selection select(const hub::Listing& listing) const {
    return hub::select_files(listing, repo_, variant_, options_.weights);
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

  std::string repo_;
  std::string variant_;
  const HubOptions& options_;
  hub::Settings settings_;
  hub::Cache cache_;
};

}  // namespace

fs::path resolve_model(std::string_view model, const HubOptions& options) {
  std::error_code error;
  if (fs::exists(model, error)) return model;
  if (error) fail(ErrorKind::bad_file, "cannot open {}: {}", model, error.message());

  const std::string_view repo = model.substr(0, model.find(':'));
  const std::string_view variant = model.substr(std::min(repo.size() + 1, model.size()));
  const size_t slash = repo.find('/');
  const bool is_file_name = variant.empty() && (repo.ends_with(".gguf") || repo.ends_with(".safetensors"));
  if (slash == std::string_view::npos || is_file_name || !is_hub_word(repo.substr(0, slash)) ||
      !is_hub_word(repo.substr(slash + 1))) {
    fail(ErrorKind::bad_file, "{} does not exist; a model is a GGUF file, a folder, or a hub name such as owner/repo",
         model);
  }
  return HubModel(repo, variant, options).resolve();
}

}  // namespace bitmill
