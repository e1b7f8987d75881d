// Rank 0 sends a nonce. The caller answers with its own and a proof over both, and rank 0 with another proof, or with
// as many dashes if it refuses. All four have `kWord` bytes.
#include "shards/meeting.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <array>
#include <charconv>
#include <cstring>
#include <list>
#include <memory>
#include <random>
#include <system_error>
#include <thread>

#include "base/digest.h"

namespace bitmill::shards {
namespace {

using Clock = std::chrono::steady_clock;
using Address = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

constexpr size_t kWord = 64;
constexpr int kMostNodes = 64;
constexpr size_t kMostStrangers = 128;  // connections that have not shown the secret yet
constexpr int kPollMilliseconds = 10;

std::string last_error() { return std::generic_category().message(errno); }

Address resolve(const std::string& master) {
  const size_t colon = master.rfind(':');
  std::string host = master.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::string port = colon == std::string::npos ? "" : master.substr(colon + 1);
  uint16_t number = 0;
  const auto [end, status] = std::from_chars(port.data(), port.data() + port.size(), number);
  if (host.empty() || status != std::errc() || end != port.data() + port.size() || number == 0) {
    fail(ErrorKind::invalid_argument, "--master must be rank 0's HOST:PORT, such as 10.0.0.1:29500, and is '{}'",
         master);
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0) {
    fail(ErrorKind::invalid_argument, "the master '{}' has no address: {}", host, gai_strerror(error));
  }
  return {found, freeaddrinfo};
}

/// Without the port. Empty for another family than IP.
std::string host_bytes(const sockaddr* address) {
  const auto bytes_of = [](const auto& host) { return std::string(reinterpret_cast<const char*>(&host), sizeof host); };
  if (address == nullptr) return {};
  if (address->sa_family == AF_INET) return bytes_of(reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  if (address->sa_family == AF_INET6) return bytes_of(reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  return {};
}

std::string sha256(std::initializer_list<std::string_view> pieces) {
  Digest digest(Digest::Kind::sha256);
  for (const std::string_view piece : pieces) digest.update(piece);
  return digest.hex();
}

std::string new_nonce() {
  std::random_device random;
  std::string nonce;
  while (nonce.size() < kWord) nonce += fmt::format("{:08x}", random());
  return nonce;
}

/// The key comes first and last, and every piece has a fixed length, so no proof can be extended into another.
std::string proof(const Nodes& nodes, std::string_view side, std::string_view masters, std::string_view callers) {
  const std::string key = sha256({"bitmill ranks", nodes.secret});
  return sha256({key, side, masters, callers, key});
}

bool are_equal_in_constant_time(std::string_view a, std::string_view b) {
  unsigned difference = 0;
  for (size_t i = 0; i < kWord; ++i) difference |= static_cast<unsigned char>(a[i] ^ b[i]);
  return difference == 0;
}

/// Adds to `bytes` what has come, up to `size` in all. False if the connection is closed.
bool read_available(const Socket& socket, std::string& bytes, size_t size) {
  std::array<char, 2 * kWord> buffer{};
  const ssize_t count = recv(socket.get(), buffer.data(), size - bytes.size(), MSG_DONTWAIT);
  if (count > 0) bytes.append(buffer.data(), count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

bool await_event(const Socket& socket, short event, int milliseconds = kPollMilliseconds) {
  pollfd wanted{socket.get(), event, 0};
  return poll(&wanted, 1, milliseconds) == 1;
}

void turn_on(const Socket& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

/// Its sends wait, and are not held back to be joined.
Socket for_calls(Socket socket) {
  fcntl(socket.get(), F_SETFL, 0);
  turn_on(socket, IPPROTO_TCP, TCP_NODELAY);
  return socket;
}

Socket new_socket(const addrinfo& address) {
  Socket made(socket(address.ai_family, SOCK_STREAM, 0));
  if (!made) fail(ErrorKind::device, "cannot open a socket: {}", last_error());
  fcntl(made.get(), F_SETFL, O_NONBLOCK);
  return made;
}

Socket connect_before(const Nodes& nodes, Clock::time_point deadline, const Patience& patience) {
  const Address address = resolve(nodes.master);
  while (true) {
    Socket socket = new_socket(*address);
    int error = connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    socklen_t size = sizeof error;
    while (error == EINPROGRESS && Clock::now() < deadline) {
      if (await_event(socket, POLLOUT)) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == 0) return for_calls(std::move(socket));
    if (Clock::now() >= deadline) {
      fail(ErrorKind::device, "rank 0 has not been at {} for {:g} s ({}); start all ranks together", nodes.master,
           seconds(patience.meeting), std::generic_category().message(error == EINPROGRESS ? ETIMEDOUT : error));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5 * kPollMilliseconds));
  }
}

}  // namespace

void check_nodes(const Nodes& nodes) {
  if (nodes.count < 1 || nodes.count > kMostNodes || nodes.rank < 0 || nodes.rank >= nodes.count) {
    fail(ErrorKind::invalid_argument,
         "there cannot be a node {} of {}: --nodes is 1 to {}, and --node-rank less than it", nodes.rank, nodes.count,
         kMostNodes);
  }
  if (nodes.count == 1 && !nodes.master.empty()) fail(ErrorKind::invalid_argument, "--master needs --nodes 2 or more");
  if (nodes.count == 1) return;
  resolve(nodes.master);
  // On the loopback too: whoever passes for rank 0 can write anywhere in another rank's memory.
  if (nodes.secret.empty()) fail(ErrorKind::invalid_argument, "nodes need a secret: set BITMILL_SECRET alike on each");
}

void await_ranks(const Nodes& nodes, int count, const Patience& patience, const Health& health,
                 const std::function<void(Socket)>& on_arrival) {
  const Address address = resolve(nodes.master);
  const Socket listener = new_socket(*address);
  turn_on(listener, SOL_SOCKET, SO_REUSEADDR);
  if (address->ai_family == AF_INET6) turn_on(listener, IPPROTO_IPV6, IPV6_V6ONLY);
  if (bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 || listen(listener.get(), kMostStrangers) != 0) {
    fail(ErrorKind::device, "cannot listen at {}: {}; --master must be an address of rank 0's machine", nodes.master,
         last_error());
  }
  struct Stranger {
    Socket socket;
    std::string nonce;
    std::string answer;
  };
  std::list<Stranger> strangers;
  int arrived = 0;
  bool has_refused = false;
  const auto is_done_with = [&](Stranger& stranger) {
    if (!read_available(stranger.socket, stranger.answer, 2 * kWord)) return true;
    if (stranger.answer.size() < 2 * kWord) return false;
    const std::string callers = stranger.answer.substr(0, kWord);
    const bool knows =
        are_equal_in_constant_time(stranger.answer.substr(kWord), proof(nodes, "caller", stranger.nonce, callers));
    has_refused = has_refused || !knows;
    if (stranger.socket.send(knows ? proof(nodes, "master", stranger.nonce, callers) : std::string(kWord, '-')) &&
        knows) {
      ++arrived;
      on_arrival(std::move(stranger.socket));
    }
    return true;
  };
  for (const Clock::time_point deadline = Clock::now() + patience.meeting; arrived < count;) {
    health.check();
    if (Clock::now() >= deadline) {
      fail(ErrorKind::device, "only {} of the {} ranks of other nodes came to {} within {:g} s; {}", arrived, count,
           nodes.master, seconds(patience.meeting),
           has_refused ? "one had another BITMILL_SECRET" : "start all ranks together");
    }
    Socket socket(await_event(listener, POLLIN) ? accept(listener.get(), nullptr, nullptr) : -1);
    if (socket) {
      if (strangers.size() == kMostStrangers) strangers.pop_front();
      const Stranger& stranger = strangers.emplace_back(Stranger{for_calls(std::move(socket)), new_nonce()});
      stranger.socket.send(stranger.nonce);
    }
    for (auto at = strangers.begin(); at != strangers.end() && arrived < count;) {
      at = is_done_with(*at) ? strangers.erase(at) : std::next(at);
    }
  }
}

Socket call_master(const Nodes& nodes, const Patience& patience) {
  const Clock::time_point deadline = Clock::now() + patience.meeting;
  Socket socket = connect_before(nodes, deadline, patience);
  const auto read_word = [&] {
    std::string word;
    while (word.size() < kWord) {
      if (Clock::now() >= deadline || (await_event(socket, POLLIN) && !read_available(socket, word, kWord))) {
        fail(ErrorKind::device, "what listens at {} does not answer as rank 0 does", nodes.master);
      }
    }
    return word;
  };
  const std::string masters = read_word();
  const std::string callers = new_nonce();
  socket.send(callers + proof(nodes, "caller", masters, callers));
  if (!are_equal_in_constant_time(read_word(), proof(nodes, "master", masters, callers))) {
    fail(ErrorKind::device, "rank 0 at {} has another secret; set BITMILL_SECRET alike on every node", nodes.master);
  }
  return socket;
}

std::string interface_of(const Socket& socket) {
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  ifaddrs* first = nullptr;
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &size) != 0 || getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> all(first, freeifaddrs);
  const std::string host = host_bytes(reinterpret_cast<const sockaddr*>(&own));
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (host_bytes(each->ifa_addr) == host) return each->ifa_name;
  }
  return {};
}

}  // namespace bitmill::shards
