// Beast parses requests and prints headers; Asio moves the bytes. Every connection always has a read pending, even
// while its request waits or runs, so that a client which leaves is noticed at once.
#include "server/http.h"

#define BOOST_ASIO_HAS_STD_INVOKE_RESULT 1  // Boost 1.74 would use std::result_of, which libc++ drops in C++20

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <csignal>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/strings.h"

namespace bitmill::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Head = http::response<http::empty_body>;

constexpr size_t kMaxHeaderBytes = 32 << 10;
constexpr size_t kMaxUnsentEvents = 16 << 20;  // bytes that a stream's client may fall behind
constexpr size_t kBytesAtOnce = 64 << 10;      // of a body in pieces
constexpr auto kSweep = std::chrono::milliseconds(250);
constexpr auto kGrace = std::chrono::seconds(5);
constexpr auto kLongestSilence = std::chrono::seconds(15);
constexpr auto kNever = Clock::time_point::max();

std::string text_of(boost::beast::string_view view) { return {view.data(), view.size()}; }

/// Raises the limit on open files as far as it must and may, and leaves some for the rest of the program.
int64_t connections_allowed(int64_t wanted) {
  constexpr rlim_t kOtherFiles = 64;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  const rlimit raised{std::min(files.rlim_max, wanted + kOtherFiles), files.rlim_max};
  if (raised.rlim_cur > files.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0) files = raised;
  return std::min<rlim_t>(wanted, std::max(files.rlim_cur, kOtherFiles + 8) - kOtherFiles);
}

/// Beast would reserve the length that a request announces, which costs its sender nothing.
struct GrowingBody : http::string_body {
  using Reserving = http::string_body::reader;
  struct Reader : Reserving {
    using Reserving::Reserving;
    static void init(const boost::optional<uint64_t>& /*length*/, error_code& error) { error = {}; }
  };
  using reader = Reader;
};

class Connection;

/// What the connections share.
struct Hub {
  HttpOptions options;
  HttpHandler* handler;
  asio::io_context io{1};
  std::unordered_map<ExchangeId, std::shared_ptr<Connection>> connections;  // by their present exchange
  BodyCharge::Total body_bytes = std::make_shared<std::atomic<int64_t>>(0);
  ExchangeId last_id = 0;
  bool draining = false;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Hub& hub, tcp::socket socket) : hub_(&hub), socket_(std::move(socket)) {}

  [[nodiscard]] bool awaits_answer() const { return state_ == State::answering; }
  [[nodiscard]] Clock::time_point deadline() const { return deadline_; }

  void begin_exchange() {
    hub_->connections.erase(id_);
    id_ = ++hub_->last_id;
    hub_->connections[id_] = shared_from_this();
    state_ = State::receiving;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(UINT64_MAX);  // until `screen` has had its turn
    request_ = {};
    begun_ = screened_ = keep_alive_ = streaming_ = false;
    deadline_ = Clock::now() + hub_->options.idle_timeout;
    parse();
    read();
  }

  void respond(int status, std::string_view content_type, Pieces body) {
    const std::string first = body.take(kBytesAtOnce);
    state_ = State::flushing;
    if (!body.empty()) {
      rest_ = std::move(body);
      return send(printed(open_ended_head(content_type)) + chunk(first, /*last=*/false));
    }
    Head head = make_head(status, content_type);
    head.content_length(first.size());
    if (status == 401) head.set(http::field::www_authenticate, "Bearer");
    if (status == 429 || status == 503) head.set(http::field::retry_after, "1");
    send(printed(head).append(request_.method == "HEAD" ? "" : first));
  }

  void begin_stream(std::string_view content_type) {
    Head head = open_ended_head(content_type);
    head.set(http::field::cache_control, "no-cache");
    head.set("X-Accel-Buffering", "no");  // or nginx holds the events back
    streaming_ = true;
    send(printed(head));
  }

  void send_stream(std::string_view events, bool last) {
    if (unsent_.size() > kMaxUnsentEvents) return close();
    if (last) state_ = State::flushing;
    send(chunk(events, last));
  }

  /// The caller holds a reference to this.
  void check_time(Clock::time_point now) {
    if (deadline_ < now) return close();
    const bool silent = now - last_sent_ > std::min(kLongestSilence, hub_->options.idle_timeout);
    if (silent && streaming_ && awaits_answer() && sending_.empty()) hub_->handler->fell_silent(id_);
  }

  void drain(bool hurry) {
    if (state_ == State::receiving && !begun_) return close();
    if (state_ == State::receiving || hurry) deadline_ = std::min(deadline_, Clock::now() + kGrace);
  }

  /// The caller holds a reference to this.
  void close() {
    if (awaits_answer()) asio::post(hub_->io, [hub = hub_, id = id_] { hub->handler->abandoned(id); });
    state_ = State::closed;
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
    hub_->connections.erase(id_);
  }

 private:
  enum class State { receiving, answering, flushing, discarding, closed };

  void read() {
    // A client that sends its next request early is made to wait.
    if (reading_ || state_ == State::closed || received_.size() > kMaxHeaderBytes) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(chunk_), [self = shared_from_this()](error_code error, size_t size) {
      self->reading_ = false;
      if (error) return self->close();
      if (self->state_ != State::discarding) self->received_.append(self->chunk_.data(), size);
      self->parse();
      self->read();
    });
  }

  void parse() {
    try {
      while (state_ == State::receiving && !received_.empty() && parse_some()) {
      }
    } catch (const ApiError& error) {
      refuse(error);
    } catch (const std::bad_alloc&) {
      refuse({503, "the host is out of memory"});
    }
    if (state_ != State::receiving || !parser_->is_done()) return;
    state_ = State::answering;
    if (sending_.empty()) deadline_ = kNever;
    keep_alive_ = parser_->keep_alive();
    HttpRequest whole = request_;
    whole.body = std::move(parser_->get().body());
    request_.charge.reset();
    parser_.reset();
    hub_->handler->handle(id_, std::move(whole));
  }

  void refuse(const ApiError& error) {
    state_ = State::answering;
    keep_alive_ = false;
    std::string().swap(parser_->get().body());
    request_.charge.reset();
    hub_->handler->refuse(id_, request_.path, error);
  }

  /// Returns whether the parser can go on with what is left.
  bool parse_some() {
    if (!std::exchange(begun_, true)) deadline_ = Clock::now() + hub_->options.idle_timeout;
    error_code error;
    received_.erase(0, parser_->put(asio::buffer(received_), error));
    if (request_.charge) request_.charge->hold(std::ssize(parser_->get().body()));
    if (error == http::error::need_more && received_.size() <= kMaxHeaderBytes) return false;
    if (error == http::error::need_more || error == http::error::header_limit) {
      throw ApiError(431, fmt::format("the request's headers are over the limit of {} bytes", kMaxHeaderBytes));
    }
    if (error == http::error::body_limit) refuse_body();
    if (error) throw ApiError(400, "the request is not valid HTTP: " + error.message());
    if (parser_->is_header_done() && !std::exchange(screened_, true)) screen();
    return !parser_->is_done();
  }

  void screen() {
    const auto& head = parser_->get();
    const std::string target = text_of(head.target());
    request_ = {text_of(head.method_string()), target.substr(0, target.find('?'))};
    for (const auto& field : head)
      request_.headers.emplace(lowercase(text_of(field.name_string())), text_of(field.value()));
    request_.charge = std::make_shared<BodyCharge>(hub_->body_bytes);
    chunked_ = head.version() >= 11;
    hub_->handler->screen(request_);
    if (parser_->content_length().value_or(0) > static_cast<uint64_t>(hub_->options.max_body_bytes)) refuse_body();
    parser_->body_limit(hub_->options.max_body_bytes);
    if (chunked_ && boost::beast::iequals(head[http::field::expect], "100-continue")) {
      send("HTTP/1.1 100 Continue\r\n\r\n");
    }
  }

  [[noreturn]] void refuse_body() const {
    throw ApiError(413, fmt::format("the request's body is over the limit of {} bytes", hub_->options.max_body_bytes));
  }

  Head make_head(int status, std::string_view content_type) {
    keep_alive_ &= !hub_->draining;
    Head head(static_cast<http::status>(status), chunked_ ? 11 : 10);
    head.set(http::field::content_type, std::string(content_type));
    head.keep_alive(keep_alive_);
    for (const auto& [name, value] : request_.response_headers) head.set(name, value);
    return head;
  }

  Head open_ended_head(std::string_view content_type) {
    keep_alive_ &= chunked_;  // HTTP/1.0 ends such a body by closing
    Head head = make_head(200, content_type);
    head.chunked(chunked_);
    return head;
  }

  [[nodiscard]] std::string chunk(std::string_view bytes, bool last) const {
    if (!chunked_) return std::string(bytes);
    return (bytes.empty() ? "" : fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes)) + (last ? "0\r\n\r\n" : "");
  }

  static std::string printed(const Head& head) {
    return boost::beast::buffers_to_string(http::fields::writer(head, head.version(), head.result_int()).get());
  }

  void send(std::string_view bytes) {
    unsent_ += bytes;
    if (sending_.empty()) write();
  }

  void write() {
    if (sent_ == sending_.size()) {
      if (unsent_.empty() && !rest_.empty()) {
        const std::string next = rest_.take(kBytesAtOnce);
        unsent_ = chunk(next, rest_.empty());
      }
      sending_.swap(unsent_);
      std::string().swap(unsent_);  // an idle connection should not keep a large response's memory
      sent_ = 0;
    }
    if (sending_.empty()) return flushed();
    last_sent_ = Clock::now();
    deadline_ = last_sent_ + hub_->options.idle_timeout;
    socket_.async_write_some(asio::buffer(sending_) + sent_,
                             [self = shared_from_this()](error_code error, size_t size) {
                               self->sent_ += size;
                               error || self->state_ == State::closed ? self->close() : self->write();
                             });
  }

  void flushed() {
    if (state_ == State::answering) deadline_ = kNever;
    if (state_ != State::flushing) return;
    if (keep_alive_ && !hub_->draining) return begin_exchange();
    if (!parser_ && received_.empty()) return close();
    // Closing with bytes unread would reset the connection, and a client that is still sending would lose the response.
    state_ = State::discarding;
    deadline_ = Clock::now() + kGrace;
    received_.clear();
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);  // NOLINT(bugprone-unused-return-value)
    read();
  }

  Hub* hub_;
  tcp::socket socket_;
  ExchangeId id_ = 0;
  State state_ = State::receiving;
  Clock::time_point deadline_;
  Clock::time_point last_sent_;

  std::array<char, 16 << 10> chunk_;
  std::string received_;
  std::optional<http::request_parser<GrowingBody>> parser_;  // until the request is whole
  HttpRequest request_;                                      // without its body
  bool reading_ = false;
  bool begun_ = false;
  bool screened_ = false;
  bool keep_alive_ = false;
  bool chunked_ = true;
  bool streaming_ = false;

  std::string sending_;  // stays in place while a write is pending
  size_t sent_ = 0;
  std::string unsent_;
  Pieces rest_;  // of the body, after those two
};

}  // namespace

struct HttpServer::Impl {
  Impl(const HttpOptions& options, HttpHandler& handler) : hub{options, &handler} {
    hub.options.max_connections = connections_allowed(options.max_connections);
    try {
      listen();
    } catch (const boost::system::system_error& error) {
      fail(ErrorKind::network, "cannot listen on {} port {}: {}", options.host, options.port, error.code().message());
    }
    accept();
    await_signal();
    sweep();
  }

  void listen() {
    // `localhost` has two addresses, and most clients try IPv4.
    const auto found = tcp::resolver(hub.io).resolve(hub.options.host, std::to_string(hub.options.port));
    const auto v4 = std::find_if(found.begin(), found.end(), [](auto& at) { return at.endpoint().address().is_v4(); });
    acceptor = tcp::acceptor(hub.io, (v4 != found.end() ? v4 : found.begin())->endpoint());
    address = acceptor.local_endpoint();
  }

  void accept() {
    accepting = true;
    acceptor.async_accept([this](error_code error, tcp::socket socket) {
      accepting = false;
      if (error || hub.draining) return;  // after an error, such as no file left, the sweep tries again
      if (std::ssize(hub.connections) < hub.options.max_connections || close_idlest()) {
        socket.set_option(tcp::no_delay(true), error);  // NOLINT(bugprone-unused-return-value)
        std::make_shared<Connection>(hub, std::move(socket))->begin_exchange();
      }
      accept();
    });
  }

  bool close_idlest() {
    std::shared_ptr<Connection> idlest;
    for (const auto& [id, connection] : hub.connections) {
      if (!connection->awaits_answer() && (!idlest || connection->deadline() < idlest->deadline())) idlest = connection;
    }
    if (idlest) idlest->close();
    return idlest != nullptr;
  }

  void await_signal() {
    signals.async_wait([this](error_code error, int) {
      if (error) return;
      await_signal();
      hub.handler->signalled();
    });
  }

  /// One timer for all deadlines, since setting one for each write would cost a system call a token.
  void sweep() {
    const auto now = Clock::now();
    for (const auto& connection : all_connections()) connection->check_time(now);
    if (!accepting && !hub.draining) accept();
    timer.expires_after(kSweep);
    timer.async_wait([this](error_code) { hub.draining&& hub.connections.empty() ? hub.io.stop() : sweep(); });
  }

  /// A copy, since closing one changes the map.
  [[nodiscard]] std::vector<std::shared_ptr<Connection>> all_connections() const {
    std::vector<std::shared_ptr<Connection>> all;
    for (const auto& [id, connection] : hub.connections) all.push_back(connection);
    return all;
  }

  [[nodiscard]] std::shared_ptr<Connection> awaiting(ExchangeId id) const {
    const auto found = hub.connections.find(id);
    return found != hub.connections.end() && found->second->awaits_answer() ? found->second : nullptr;
  }

  Hub hub;
  tcp::acceptor acceptor{hub.io};
  tcp::endpoint address;
  asio::signal_set signals{hub.io, SIGTERM, SIGINT};
  asio::steady_timer timer{hub.io};
  bool accepting = false;
};

HttpServer::HttpServer(const HttpOptions& options, HttpHandler& handler)
    : impl_(std::make_unique<Impl>(options, handler)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const std::string host = impl_->address.address().to_string();
  return fmt::format("http://{}:{}", impl_->address.address().is_v6() ? "[" + host + "]" : host, impl_->address.port());
}

bool HttpServer::is_loopback() const { return impl_->address.address().is_loopback(); }

int64_t HttpServer::connections() const { return std::ssize(impl_->hub.connections); }

int64_t HttpServer::body_bytes() const { return *impl_->hub.body_bytes; }

void HttpServer::run() { impl_->hub.io.run(); }

void HttpServer::post(std::function<void()> task) { asio::post(impl_->hub.io, std::move(task)); }

void HttpServer::drain() {
  const bool again = std::exchange(impl_->hub.draining, true);
  error_code ignored;
  impl_->acceptor.close(ignored);  // NOLINT(bugprone-unused-return-value)
  for (const auto& connection : impl_->all_connections()) connection->drain(again);
  if (impl_->hub.connections.empty()) impl_->hub.io.stop();
}

void HttpServer::respond(ExchangeId id, int status, std::string_view content_type, Pieces body) {
  if (const auto connection = impl_->awaiting(id)) connection->respond(status, content_type, std::move(body));
}

void HttpServer::begin_stream(ExchangeId id, std::string_view content_type) {
  if (const auto connection = impl_->awaiting(id)) connection->begin_stream(content_type);
}

void HttpServer::send_stream(ExchangeId id, std::string_view events, bool last) {
  if (const auto connection = impl_->awaiting(id)) connection->send_stream(events, last);
}

}  // namespace bitmill::server
