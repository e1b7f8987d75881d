#include "io/hub/cached_models.h"

#include <algorithm>
#include <deque>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "io/hub/cache.h"
#include "io/hub/name.h"
#include "io/projector.h"
#include "io/shards.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

/// Files and links, without going through a link to a folder.
std::vector<fs::path> entries_under(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  if (fs::is_symlink(folder, error)) return paths;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (std::error_code ignored; !fs::is_directory(entry->symlink_status(ignored))) paths.push_back(entry->path());
  }
  return paths;
}

int64_t bytes_behind(const fs::path& path) {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(bytes);
}

int64_t own_bytes(const fs::path& folder) {
  int64_t bytes = 0;
  std::error_code ignored;
  for (const fs::path& path : entries_under(folder)) bytes += fs::is_symlink(path, ignored) ? 0 : bytes_behind(path);
  return bytes;
}

std::optional<hub::Selection> selection_of(const hub::Listing& listing, const hub::ModelName& name) try {
  return hub::select_files(listing, name.repo, name.variant, /*weights=*/true);
} catch (const Error&) {
  return std::nullopt;
}

/// The last word of the file's name, such as Q4_K_M, if that picks it. Otherwise all of its name.
std::string variant_of(const std::string& file, const hub::Listing& listing, const std::string& repo) {
  const std::optional<ShardName> shard = ShardName::parse(file);
  const std::string stem = shard ? shard->stem : file.substr(0, file.rfind('.'));
  std::string word = stem.substr(stem.find_last_of("-./") + 1);
  const std::optional<hub::Selection> picked = selection_of(listing, {repo, word});
  return !word.empty() && picked && picked->entry == file ? word : file;
}

void add_models_of(const fs::path& root, const std::string& repo, std::vector<CachedModel>& models) {
  const hub::Cache cache(root, repo);
  const hub::Listing present = cache.present_listing().value_or(hub::Listing{});
  const hub::Listing known = cache.remembered_listing().value_or(present);
  const size_t before = models.size();
  const auto add = [&](const hub::ModelName& name) {
    const std::optional<hub::Selection> selection = selection_of(known, name);
    if (!selection || (name.variant.empty() && !selection->entry.empty())) return;
    CachedModel model{name.text(), 0, true};
    for (const std::string& file : selection->files) {
      model.bytes += bytes_behind(cache.snapshot(known.commit) / file);
      model.whole &= cache.has(known.commit, file);
    }
    if (model.whole || !name.variant.empty()) models.push_back(std::move(model));
  };
  add({repo});
  for (const std::string& file : gguf_models(present.files)) add({repo, variant_of(file, known, repo)});
  if (models.size() == before) models.push_back({repo, own_bytes(cache.folder()), false});
}

void remove_or_fail(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);  // which removes a link, and not what it points to
  if (error) fail(ErrorKind::bad_file, "cannot remove {}: {}", path.string(), error.message());
}

/// From every revision, with the blobs that no other file shares.
void remove_files(const fs::path& folder, const std::vector<std::string>& names) {
  const fs::path snapshots = folder / "snapshots";
  std::set<fs::path> unwanted;
  std::set<fs::path> wanted;
  for (const fs::path& path : entries_under(snapshots)) {
    const fs::path within = path.lexically_relative(snapshots);
    const bool goes = std::ranges::count(names, within.lexically_relative(*within.begin()).string()) > 0;
    std::error_code ignored;
    (goes ? unwanted : wanted).insert((path.parent_path() / fs::read_symlink(path, ignored)).lexically_normal());
    if (goes) remove_or_fail(path);
  }
  for (const fs::path& blob : entries_under(folder / "blobs")) {
    if (unwanted.contains(blob) && !wanted.contains(blob)) remove_or_fail(blob);
  }
  if (!fs::is_symlink(snapshots) && entries_under(snapshots).empty() && entries_under(folder / "blobs").empty()) {
    remove_or_fail(folder);
  }
}

}  // namespace

std::vector<CachedModel> cached_models() {
  constexpr std::string_view kPrefix = "models--";
  const fs::path root = hub::Settings::from_environment().cache;
  std::vector<CachedModel> models;
  if (std::error_code ignored; !fs::exists(root, ignored)) return models;
  for (const std::string& folder : names_in(root, "")) {
    const size_t separator = folder.find("--", kPrefix.size());
    if (!folder.starts_with(kPrefix) || separator == std::string::npos) continue;
    add_models_of(root, std::string(folder).replace(separator, 2, "/").substr(kPrefix.size()), models);
  }
  return models;
}

int64_t remove_cached_model(std::string_view text) {
  const std::optional<hub::ModelName> name = hub::ModelName::parse(text);
  if (!name) fail(ErrorKind::invalid_argument, "{} is not a hub name such as owner/repo; see bitmill list", text);
  const fs::path root = fs::weakly_canonical(fs::absolute(hub::Settings::from_environment().cache));
  const hub::Cache cache(root, name->repo);
  const fs::path& folder = cache.folder();
  if (fs::is_symlink(folder)) {
    fail(ErrorKind::bad_file, "{} is a link to a folder elsewhere, which is for you to remove", folder.string());
  }
  std::optional<hub::Selection> selection;
  if (const std::optional<hub::Listing> present = cache.present_listing(); present && !name->variant.empty()) {
    // What the same name would run, if that is here.
    selection = selection_of(cache.remembered_listing().value_or(*present), *name);
    const auto is_here = [&](const std::string& file) { return cache.has(present->commit, file); };
    if (selection && std::ranges::none_of(selection->files, is_here)) selection.reset();
    if (selection && gguf_models(present->files) == std::vector{selection->entry}) {  // the last that needs them
      std::ranges::copy(gguf_projectors(present->files), std::back_inserter(selection->files));
    }
  }
  if (!fs::exists(folder) || (!name->variant.empty() && !selection)) {
    fail(ErrorKind::bad_file, "{} is not in the cache at {}; see bitmill list", name->text(), root.string());
  }
  std::deque<FileLock> locks;
  for (const fs::path& path : entries_under(cache.locks())) {
    if (fs::is_regular_file(fs::symlink_status(path)) && !locks.emplace_back(path).try_lock()) {
      fail(ErrorKind::bad_file, "{} is being downloaded; try again when that has ended", name->repo);
    }
  }
  const int64_t before = own_bytes(folder);
  selection ? remove_files(folder, selection->files) : remove_or_fail(folder);
  return before - own_bytes(folder);
}

}  // namespace bitmill
