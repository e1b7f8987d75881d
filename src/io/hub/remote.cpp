#include "io/hub/remote.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "io/json.h"
#include "io/limits.h"
#include "io/paths.h"

namespace bitmill::hub {
namespace {

using namespace std::chrono_literals;

constexpr int kAttempts = 6;  // in a row without progress
constexpr int kRedirects = 10;
constexpr std::chrono::milliseconds kFirstPause = 500ms;
constexpr int64_t kLongestPauseSeconds = 300;  // the hub counts requests in windows of five minutes

/// -1 unless `text` starts with a number.
int64_t leading_number(std::string_view text) {
  int64_t value = -1;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

std::string url_encoded(std::string_view path) {
  std::string encoded;
  for (const unsigned char c : path) {
    const bool plain = (c < 0x80 && std::isalnum(c) != 0) || c == '/' || c == '-' || c == '_' || c == '.';
    encoded += plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return encoded;
}

/// Scheme, host and port.
std::string_view origin_of(std::string_view url) { return url.substr(0, url.find('/', url.find("://") + 3)); }

/// In seconds, or -1. RateLimit lists quotas such as `"api";r=0;t=55`: what remains of each, and when it is renewed.
int64_t pause_asked_by(const HttpResponse& response) {
  int64_t seconds = leading_number(response.header("retry-after"));
  std::string quotas = response.status == 429 ? response.header("ratelimit") : "";
  std::erase(quotas, ' ');
  for (std::string_view rest = quotas; !rest.empty();) {
    const std::string_view quota = rest.substr(0, rest.find(','));
    const auto field = [&](std::string_view name) {
      const size_t at = quota.find(name);
      return at == std::string_view::npos ? -1 : leading_number(quota.substr(at + name.size()));
    };
    if (field(";r=") == 0) seconds = std::max(seconds, field(";t="));
    rest.remove_prefix(std::min(quota.size() + 1, rest.size()));
  }
  return seconds;
}

/// Without its quotes and its mark of weakness, if it is one of the hub's hashes.
std::string hash_in(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  const std::string hash = lowercase(trimmed(etag, "\""));
  return is_hash(hash, 64) || is_hash(hash, 40) ? hash : "";
}

/// Ends the transfer from a server that ignores the range.
struct SinkIsFull {};

class StartSink final : public Sink {
 public:
  StartSink(std::string& start, int64_t bytes) : start_(start), bytes_(bytes) {}

  [[nodiscard]] int64_t size() const override { return std::ssize(start_); }
  [[nodiscard]] std::optional<int64_t> limit() const override { return bytes_; }
  void append(std::string_view bytes) override {
    start_ += bytes;
    if (size() > bytes_) throw SinkIsFull{};
  }
  void clear() override { start_.clear(); }

 private:
  std::string& start_;
  int64_t bytes_;
};

class TextSink final : public Sink {
 public:
  [[nodiscard]] int64_t size() const override { return std::ssize(text); }
  void append(std::string_view bytes) override {
    if (size() > limits::kJsonBytes) fail(ErrorKind::network, "the hub's list of files does not end");
    text += bytes;
  }
  void clear() override { text.clear(); }

  std::string text;
};

}  // namespace

Remote::Remote(const Settings& settings, std::string repo, std::function<void(int64_t)> waiting)
    : settings_(settings), repo_(std::move(repo)), waiting_(std::move(waiting)), http_(settings.timeout_seconds) {}

Listing Remote::list() {
  TextSink body;
  fetch(fmt::format("{}/api/models/{}/revision/main", settings_.endpoint, repo_), &body, repo_);
  Listing listing;
  try {
    const std::string source = fmt::format("the answer of {} about {}", settings_.endpoint, repo_);
    const Json info = parse_json(body.text, source);
    reading_json(source, [&] {
      listing.commit = info.at("sha").get<std::string>();
      for (const Json& file : info.at("siblings")) listing.files.push_back(file.at("rfilename").get<std::string>());
    });
  } catch (const Error& error) {
    throw Error(ErrorKind::network, error.what());  // such as a captive portal's page
  }
  if (!is_hash(listing.commit, 40))
    fail(ErrorKind::network, "the hub gave {} the bad commit id {}", repo_, listing.commit);
  std::erase_if(listing.files, [](const std::string& name) { return !is_inner_path(name); });
  std::sort(listing.files.begin(), listing.files.end());
  return listing;
}

RemoteFile Remote::describe(const std::string& commit, const std::string& name) {
  RemoteFile file{name, url_of(commit, name)};
  const HttpResponse response = fetch(file.url, nullptr, fmt::format("{} of {}", name, repo_));
  const auto linked_or = [&](const char* linked, const char* plain) {
    return response.header(response.headers.contains(linked) ? linked : plain);
  };
  file.size = leading_number(linked_or("x-linked-size", "content-length"));
  file.hash = hash_in(linked_or("x-linked-etag", "etag"));
  if (file.size < 0) {
    fail(ErrorKind::network, "{} gave no size for {}, so a download could not be checked", settings_.endpoint, name);
  }
  return file;
}

void Remote::download(const RemoteFile& file, Sink& sink) {
  fetch(file.url, &sink, fmt::format("{} of {}", file.name, repo_));
}

void Remote::read_start(const std::string& commit, const std::string& name, int64_t bytes, std::string& start) try {
  StartSink sink(start, bytes);
  if (sink.size() < bytes) fetch(url_of(commit, name), &sink, fmt::format("{} of {}", name, repo_));
} catch (const SinkIsFull&) {
  start.resize(bytes);
}

std::string Remote::url_of(const std::string& commit, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo_, commit, url_encoded(name));
}

void Remote::pause_before_retry(const HttpResponse& response, int failures, Sink* sink) const {
  const int64_t asked = pause_asked_by(response);
  if (asked > kLongestPauseSeconds) {
    fail(ErrorKind::network, "{} answers HTTP {}, and asks for a pause of {} s; try again then{}", settings_.endpoint,
         response.status, asked, settings_.token.empty() ? ", or set HF_TOKEN for a higher limit" : "");
  }
  const std::chrono::milliseconds pause =
      asked >= 0 ? std::chrono::seconds(asked) : kFirstPause * (1 << (failures - 1));
  for (auto left = pause; left > 0ms; left -= 100ms) {
    if (asked >= 0) {
      waiting_(std::chrono::ceil<std::chrono::seconds>(left).count());
    } else if (sink != nullptr) {
      sink->tick();
    }
    std::this_thread::sleep_for(100ms);
  }
}

HttpResponse Remote::fetch(const std::string& url, Sink* sink, std::string_view what) {
  int64_t farthest = sink != nullptr ? sink->size() : 0;
  for (int failures = 1;; ++failures) {
    HttpResponse response = follow(url, sink);
    reached_ |= response.status != 0;
    if (response.failure.empty() && response.status >= 200 && response.status < 400) return response;
    if (response.status == 416 && sink != nullptr && sink->limit()) return response;  // the file ends there
    if (sink != nullptr && sink->size() > farthest) {
      farthest = sink->size();
      failures = 1;
    }
    // A hub that was never reached fails at once, so that a machine without a network goes straight to its cache.
    const bool passing =
        response.status == 429 || response.status >= 500 || (reached_ && (response.transient || response.status == 0));
    if (!passing || failures == kAttempts) explain(response, what);
    pause_before_retry(response, failures, sink);
  }
}

HttpResponse Remote::follow(std::string url, Sink* sink) {
  for (int hop = 0; hop <= kRedirects; ++hop) {
    HttpRequest request{url, {"Accept-Encoding: identity"}};
    // Large files are redirected to other hosts, which must not see the token.
    if (!settings_.token.empty() && origin_of(url) == origin_of(settings_.endpoint)) {
      request.headers.push_back("Authorization: Bearer " + settings_.token);
    }
    bool started = false;
    if (sink != nullptr) {
      const std::string last = sink->limit() ? std::to_string(*sink->limit() - 1) : "";
      if (sink->size() > 0 || !last.empty())
        request.headers.push_back(fmt::format("Range: bytes={}-{}", sink->size(), last));
      request.tick = [&] { sink->tick(); };
      request.receive = [&](const HttpResponse& response, std::string_view bytes) {
        if (!std::exchange(started, true) && response.status != 206) sink->clear();
        sink->append(bytes);
      };
    }
    HttpResponse response = http_.send(request);
    // Only the hub itself knows a large file's hash: the ETag of its storage is something else.
    const bool described = sink == nullptr && response.headers.contains("x-linked-size");
    if (response.status / 100 != 3 || described) return response;
    if (response.redirect.empty() || (url.starts_with("https://") && !response.redirect.starts_with("https://"))) {
      fail(ErrorKind::network, "{} redirects to a missing or insecure address", origin_of(url));
    }
    url = response.redirect;
  }
  fail(ErrorKind::network, "{} redirects more than {} times", settings_.endpoint, kRedirects);
}

void Remote::explain(const HttpResponse& response, std::string_view what) const {
  const std::string& hub = settings_.endpoint;
  const char* const advice =
      settings_.token.empty() ? "set HF_TOKEN to your access token" : "check that your token has access";
  if (response.status < 400) fail(ErrorKind::network, "cannot get {} from {}: {}", what, hub, response.failure);
  if (response.header("x-error-code") == "GatedRepo") {
    fail(ErrorKind::network, "{} is a gated model: accept its terms at {}/{}, and {}", repo_, hub, repo_, advice);
  }
  // Without a token, the hub does not tell an absent repository from a private one.
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    fail(ErrorKind::network, "{} was not found here or on {} (HTTP {}); check the name or, if it is private, {}", what,
         hub, response.status, advice);
  }
  fail(ErrorKind::network, "cannot get {}: {} answers HTTP {}; try again later", what, hub, response.status);
}

}  // namespace bitmill::hub
