#include "server/access.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "base/printable.h"
#include "base/strings.h"

namespace bitmill::server {
namespace {

std::string digest_of(std::string_view key) {
  Digest digest(Digest::Kind::sha256);
  digest.update(key);
  return digest.hex();
}

/// Digests have one length, and all of it is compared, so the time tells nothing of the key.
bool same_digest(std::string_view a, std::string_view b) {
  volatile int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

bool is_listed(const std::vector<std::string>& list, std::string_view item) {
  return std::ranges::any_of(list, [&](auto& entry) { return entry == "*" || lowercase(trimmed(entry, "/")) == item; });
}

/// A proxy may have replaced the host, but no page can forge what the browser says about it.
bool is_own_page(const HttpRequest& request, std::string_view origin) {
  const std::string host = lowercase(request.header("host"));
  return request.header("sec-fetch-site") == "same-origin" || origin == "http://" + host || origin == "https://" + host;
}

}  // namespace

Access::Access(const ServerOptions& options) : options_(&options) {
  for (const std::string& key : options.api_keys) key_digests_.push_back(digest_of(key));
}

void Access::screen(HttpRequest& request, bool needs_key, bool on_loopback) const {
  const std::string origin = lowercase(request.header("origin"));
  const bool invited = !origin.empty() && is_listed(options_->cors_origins, origin);
  if (!options_->cors_origins.empty()) request.response_headers.emplace_back("Vary", "Origin");
  if (invited) request.response_headers.emplace_back("Access-Control-Allow-Origin", request.header("origin"));
  if (invited && request.method == "OPTIONS") {  // a preflight, which never has the key
    request.response_headers.insert(request.response_headers.end(),
                                    {{"Access-Control-Allow-Methods", "GET, POST"},
                                     {"Access-Control-Allow-Headers", request.header("access-control-request-headers")},
                                     {"Access-Control-Max-Age", "600"}});
    return;
  }
  if (!key_digests_.empty()) {  // which no foreign page has
    if (needs_key) request.client = client_of(request);
    return;
  }
  if (const std::string host = request.header("host"); on_loopback && !allows_host(host)) {
    throw ApiError(403,
                   fmt::format("the host '{}' is not a name of this machine; if a proxy passes it on, allow it with "
                               "--allow-host, or set an API key",
                               printable(host)));
  }
  if (!origin.empty() && !invited && !is_own_page(request, origin)) {
    throw ApiError(403, fmt::format("pages from {} may not use this server; --cors allows them", printable(origin)));
  }
}

/// A page can point a name of its own at this machine, and is then its own origin. That takes a name in the public
/// DNS, which an address, a single word (as nginx sends for an upstream) and the reserved suffixes are not.
bool Access::allows_host(std::string_view header) const {
  if (header.starts_with('[')) return true;
  const std::string name = lowercase(header.substr(0, header.find(':')));
  return name.find('.') == std::string::npos || name.find_first_not_of("0123456789.") == std::string::npos ||
         name == "localhost." || name.ends_with(".localhost") || name.ends_with(".internal") ||
         name == lowercase(options_->host) || is_listed(options_->allowed_hosts, name);
}

std::string Access::client_of(const HttpRequest& request) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string header = request.header("authorization");
  const std::string bearer = lowercase(header).starts_with(kScheme) ? header.substr(kScheme.size()) : "";
  for (const std::string& key : {bearer, request.header("x-api-key")}) {
    const std::string digest = digest_of(trimmed(key));
    if (std::ranges::count_if(key_digests_, [&](auto& known) { return same_digest(known, digest); }) > 0) return digest;
  }
  throw ApiError(401, "the API key is wrong or missing; send `Authorization: Bearer KEY`", "", "invalid_api_key");
}

}  // namespace bitmill::server
