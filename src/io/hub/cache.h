// One repository in the Hugging Face cache, laid out and locked as its own tools do:
//
//   models--OWNER--REPO/blobs/HASH                content; HASH.incomplete while it downloads
//                       snapshots/COMMIT/NAME     links to blobs
//                       refs/main                 a commit
//                       .bitmill/COMMIT           that commit's file names, one a line (ours)
//   .locks/models--OWNER--REPO/HASH.lock
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "io/hub.h"
#include "io/hub/listing.h"
#include "io/hub/remote.h"

namespace bitmill::hub {

class Cache {
 public:
  Cache(const std::filesystem::path& root, std::string repo);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path locks() const { return folder_.parent_path() / ".locks" / folder_.filename(); }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  [[nodiscard]] bool has(const std::string& commit, const std::string& name) const;

  /// What the hub said of the cached commit. It tells a complete snapshot from a partial one without asking again.
  [[nodiscard]] std::optional<Listing> remembered_listing() const;
  /// The files that are in fact there, whichever tool fetched them.
  [[nodiscard]] std::optional<Listing> present_listing() const;
  /// Makes `listing` the cached commit.
  void remember(const Listing& listing) const;

  /// Downloads, checks and links one file.
  void add(Remote& remote, const std::string& commit, const std::string& name, const HubOptions& options) const;

 private:
  /// Empty if there is none.
  [[nodiscard]] std::string cached_commit() const;

  std::filesystem::path folder_;
};

}  // namespace bitmill::hub
