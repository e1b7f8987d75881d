// One repository on the hub: its protocol, redirects, retries and refusals.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "io/hub/http.h"
#include "io/hub/listing.h"
#include "io/hub/settings.h"

namespace bitmill::hub {

struct RemoteFile {
  std::string name;
  std::string url;
  int64_t size = 0;
  /// 64 digits: the SHA-256 of a large file. 40: the Git object id of a small one. Empty: the ETag is neither, as on
  /// some mirrors, and only the size can be checked.
  std::string hash;
};

/// Where a download goes.
class Sink {
 public:
  virtual ~Sink() = default;
  [[nodiscard]] virtual int64_t size() const = 0;
  virtual void append(std::string_view bytes) = 0;
  /// The server sends the file from its start after all.
  virtual void clear() = 0;
  /// How much of the file it takes, if not all.
  [[nodiscard]] virtual std::optional<int64_t> limit() const { return std::nullopt; }
  /// Called while waiting, too.
  virtual void tick() {}
};

/// Failures are `network` errors.
class Remote {
 public:
  /// `waiting` is called through a pause that the hub has asked for, with the seconds that are left.
  Remote(const Settings& settings, std::string repo, std::function<void(int64_t)> waiting);

  /// Of the main branch.
  Listing list();
  RemoteFile describe(const std::string& commit, const std::string& name);
  /// Appends what `sink` lacks of the file.
  void download(const RemoteFile& file, Sink& sink);
  /// Extends `start` to the file's first `bytes`, or to all of a shorter one.
  void read_start(const std::string& commit, const std::string& name, int64_t bytes, std::string& start);

 private:
  [[nodiscard]] std::string url_of(const std::string& commit, const std::string& name) const;
  void pause_before_retry(const HttpResponse& response, int failures, Sink* sink) const;
  /// A GET into `sink`, or a HEAD if that is null. Returns only a success. `what` names it in errors.
  HttpResponse fetch(const std::string& url, Sink* sink, std::string_view what);
  HttpResponse follow(std::string url, Sink* sink);
  [[noreturn]] void explain(const HttpResponse& response, std::string_view what) const;

  const Settings& settings_;
  std::string repo_;
  std::function<void(int64_t)> waiting_;
  HttpClient http_;
  bool reached_ = false;  // whether the hub has answered yet
};

}  // namespace bitmill::hub
