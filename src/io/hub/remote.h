// One repository on the hub: its protocol, redirects, retries and refusals.
#pragma once

#include <cstdint>
#include <functional>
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
  std::string hash;  // 64 digits: the SHA-256 of a large file. 40: the Git object id of a small one
};

/// Where a download goes.
class Sink {
 public:
  virtual ~Sink() = default;
  [[nodiscard]] virtual int64_t size() const = 0;
  virtual void append(std::string_view bytes) = 0;
  /// The server sends the file from its start after all.
  virtual void clear() = 0;
  /// Called while waiting, too.
  virtual void tick() {}
};

/// Failures are `network` errors.
class Remote {
 public:
  Remote(const Settings& settings, std::string repo);

  /// Of the main branch.
  Listing list();
  RemoteFile describe(const std::string& commit, const std::string& name);
  /// Appends what `sink` lacks of the file.
  void download(const RemoteFile& file, Sink& sink);

 private:
  /// A GET into `sink`, or a HEAD if that is null. Returns only a success. `what` names it in errors.
  HttpResponse fetch(const std::string& url, Sink* sink, std::string_view what);
  HttpResponse follow(std::string url, Sink* sink);
  [[noreturn]] void explain(const HttpResponse& response, std::string_view what) const;

  const Settings& settings_;
  std::string repo_;
  HttpClient http_;
  bool reached_ = false;  // whether the hub has answered yet
};

}  // namespace bitmill::hub
