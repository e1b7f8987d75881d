#include "io/hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <charconv>
#include <exception>
#include <memory>

#include "base/environment.h"
#include "base/error.h"
#include "base/strings.h"

namespace bitmill::hub {
namespace {

constexpr size_t kLongestRefusal = 1 << 20;  // its body is read only to keep the connection, and need not end

void* open_libcurl() {
  for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4", "libcurl.4.dylib"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  fail(ErrorKind::network,
       "downloading needs libcurl, which is not installed; install it, or give the path of a model");
}

struct Curl {
  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) fail(ErrorKind::network, "the installed libcurl has no {}", name);
    return reinterpret_cast<Function*>(symbol);
  }

  void* library = open_libcurl();  // never closed: its TLS library leaves exit handlers behind
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define BITMILL_CURL_FUNCTION(name) decltype(curl_##name)* name = find<decltype(curl_##name)>("curl_" #name)
  BITMILL_CURL_FUNCTION(global_init);
  BITMILL_CURL_FUNCTION(easy_init);
  BITMILL_CURL_FUNCTION(easy_cleanup);
  BITMILL_CURL_FUNCTION(easy_setopt);
  BITMILL_CURL_FUNCTION(easy_getinfo);
  BITMILL_CURL_FUNCTION(easy_perform);
  BITMILL_CURL_FUNCTION(easy_strerror);
  BITMILL_CURL_FUNCTION(slist_append);
  BITMILL_CURL_FUNCTION(slist_free_all);
#undef BITMILL_CURL_FUNCTION
  CURLcode started = global_init(CURL_GLOBAL_DEFAULT);
};

const Curl& curl() {
  static const Curl functions;
  return functions;
}

/// What libcurl's callbacks work on. No exception may pass through its C frames.
struct Exchange {
  const HttpRequest& request;
  HttpResponse response;
  std::exception_ptr error;
  size_t ignored_bytes = 0;

  template <class Body>
  bool guarded(const Body& body) noexcept {
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    return !error;
  }

  void add_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // a proxy's answer may come first
      response = {};
      line.remove_prefix(line.find(' ') + 1);
      std::from_chars(line.data(), line.data() + line.size(), response.status);
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      const std::string name = lowercase(line.substr(0, colon));
      std::string& value = response.headers[name];
      // The one list among those that are read. It may come in several lines.
      value = (name == "ratelimit" && !value.empty() ? value + "," : "").append(trimmed(line.substr(colon + 1)));
    }
  }

  static size_t on_header(char* data, size_t /*one*/, size_t size, Exchange* self) {
    return self->guarded([&] { self->add_header({data, size}); }) ? size : 0;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, Exchange* self) {
    if (self->response.status / 100 != 2) return (self->ignored_bytes += size) <= kLongestRefusal ? size : 0;
    return self->guarded([&] { self->request.receive(self->response, {data, size}); }) ? size : 0;
  }

  static int on_progress(Exchange* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return !self->request.tick || self->guarded(self->request.tick) ? 0 : 1;
  }
};

bool is_transient(CURLcode code) {
  const auto passing = {CURLE_PARTIAL_FILE, CURLE_OPERATION_TIMEDOUT, CURLE_GOT_NOTHING,
                        CURLE_SEND_ERROR,   CURLE_RECV_ERROR,         CURLE_HTTP2,
                        CURLE_HTTP2_STREAM, CURLE_SSL_CONNECT_ERROR};
  return std::find(passing.begin(), passing.end(), code) != passing.end();
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(long timeout_seconds) : handle_(curl().started == CURLE_OK ? curl().easy_init() : nullptr) {
  if (handle_ == nullptr) fail(ErrorKind::network, "libcurl failed to start");
  const auto set = [&](CURLoption option, auto value) { curl().easy_setopt(handle_, option, value); };
  set(CURLOPT_USERAGENT, "bitmill");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_BUFFERSIZE, 512L << 10);
  set(CURLOPT_CONNECTTIMEOUT, std::min(timeout_seconds, 10L));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, timeout_seconds);
  set(CURLOPT_HEADERFUNCTION, &Exchange::on_header);
  set(CURLOPT_WRITEFUNCTION, &Exchange::on_body);
  set(CURLOPT_XFERINFOFUNCTION, &Exchange::on_progress);
  // The curl program and Python's clients honour these; the library does not.
  const std::string bundle = environment({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"});
  if (!bundle.empty()) set(CURLOPT_CAINFO, bundle.c_str());
  if (const std::string folder = environment({"SSL_CERT_DIR"}); !folder.empty()) set(CURLOPT_CAPATH, folder.c_str());
}

HttpClient::~HttpClient() { curl().easy_cleanup(handle_); }

HttpResponse HttpClient::send(const HttpRequest& request) {
  if (!request.url.starts_with("https://") && !request.url.starts_with("http://")) {
    fail(ErrorKind::network, "{} is not an HTTP address", request.url);
  }
  curl_slist* list = nullptr;
  for (const std::string& header : request.headers) list = curl().slist_append(list, header.c_str());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(list, curl().slist_free_all);

  Exchange exchange{request};
  const auto set = [&](CURLoption option, auto value) { curl().easy_setopt(handle_, option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  for (const CURLoption data : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) set(data, &exchange);
  const CURLcode code = curl().easy_perform(handle_);
  set(CURLOPT_HTTPHEADER, static_cast<curl_slist*>(nullptr));
  if (exchange.error) std::rethrow_exception(exchange.error);

  HttpResponse response = std::move(exchange.response);
  const char* redirect = nullptr;
  curl().easy_getinfo(handle_, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) response.redirect = redirect;
  if (code != CURLE_OK) response.failure = curl().easy_strerror(code);
  response.transient = is_transient(code);
  return response;
}

}  // namespace bitmill::hub
