// Ranks that meet on the loopback, each on a thread with its own copy of the model.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <future>

#include "placement/forwarding_device.h"
#include "placement/random_qwen.h"
#include "session/devices.h"
#include "shards/meeting.h"
#include "shards/sharded_device.h"

namespace bitmill::shards {
namespace {

using namespace std::chrono_literals;

/// One that was free a moment ago.
std::string free_address() {
  const Socket probe(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  invariant(bind(probe.get(), any, size) == 0 && getsockname(probe.get(), any, &size) == 0, "a port is free");
  return fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
}

/// It reaches no marker, and whatever waits for it blocks until `woken`.
class HungCard final : public ForwardingDevice, public HasMarkers {
 public:
  HungCard(std::unique_ptr<Device> inner, std::shared_future<std::string> woken)
      : ForwardingDevice(*inner), owned_(std::move(inner)), woken_(std::move(woken)) {}

  void synchronize(Stream /*stream*/) override { woken_.wait(); }
  std::unique_ptr<Marker> new_marker() override { return std::make_unique<Unreached>(); }

 private:
  struct Unreached final : Marker {
    void set() override {}
    bool is_reached() override { return false; }
  };

  std::unique_ptr<Device> owned_;
  std::shared_future<std::string> woken_;
};

class ThreeNodes : public testing::Test {
 protected:
  [[nodiscard]] Nodes place(int rank, const char* secret = "s") const { return {3, rank, master_, secret}; }

  /// The error with which it ends.
  std::future<std::string> start(const RandomQwen& files, const Nodes& nodes, const Patience& patience = {}) {
    return std::async(std::launch::async, [this, &files, nodes, patience] {
      return error_of([&] {
        auto devices = open_devices({.device = devices_});
        NodeOptions options{nodes, false, patience, [](const std::string&) {}};
        if (nodes.rank == hung_node_) {
          devices.back() = std::make_unique<HungCard>(std::move(devices.back()), last_words_);
          options.on_hung_card = [this](const std::string& failure) { ending_.set_value(failure); };
        }
        const Checkpoint checkpoint(files.path());
        std::optional<Node> node;
        std::unique_ptr<Device> all;
        Network network = describe_network(checkpoint);
        node.emplace(devices, checkpoint, network, options);
        if (nodes.rank == 0) all = make_sharded_device(*node, "all");
        node->load(network, checkpoint, all ? *all : *devices[0], {.threads = 1});
        if (!all) return node->follow();
        Engine engine(*all, network, {.context = 32});
        logits_ = logits_of(engine, 3, 2);
      });
    });
  }

  const RandomQwen files_{{.layers = 3}};
  std::string master_ = free_address();
  std::string devices_ = "ref";
  std::vector<float> logits_;
  int hung_node_ = -1;  // whose last card hangs
  std::promise<std::string> ending_;
  std::shared_future<std::string> last_words_ = ending_.get_future().share();
};

void expect_in(const std::string& text, const char* words) { EXPECT_NE(text.find(words), std::string::npos) << text; }

TEST_F(ThreeNodes, GiveTheLogitsOfOneWhateverElseConnects) {
  devices_ = "ref,ref";
  auto first = start(files_, place(0));
  expect_in(start(files_, place(1, "wrong")).get(), "has another secret");
  auto third = start(files_, place(2));
  EXPECT_EQ(start(files_, place(1)).get(), "no error");
  EXPECT_EQ(first.get(), "no error");
  EXPECT_EQ(third.get(), "no error");
  EXPECT_EQ(logits_, logits_of(files_, {.device = "ref"}, 3, 2));
}

TEST_F(ThreeNodes, AllLearnThatOneHasAnotherModel) {
  const RandomQwen tuned({.layers = 3, .seed = 2});
  std::array ranks{start(files_, place(0)), start(files_, place(1)), start(tuned, place(2))};
  for (auto& rank : ranks) expect_in(rank.get(), "rank 2 has another model");
}

TEST_F(ThreeNodes, AllLearnThatOneHasDied) {
  auto first = start(files_, place(0));
  Health health;
  Link second(call_master(place(1), {}), 0, health, {});
  call_master(place(2), {});  // which closes at once
  expect_in(first.get(), "has died");
  expect_in(error_of([&] { second.receive(); }), "a rank has died");
}

TEST_F(ThreeNodes, AllLearnThatOneHangs) {
  const Patience patience{.silence = 2s};
  auto first = start(files_, place(0), patience);
  Health health;
  Link second(call_master(place(1), {}), 0, health, patience);
  const Socket silent = call_master(place(2), {});
  expect_in(first.get(), "has not answered for 2 s");
  expect_in(error_of([&] { second.receive(); }), "a rank has not answered");
}

class ThreeNodesWithAHungCard : public ThreeNodes, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(OnNode, ThreeNodesWithAHungCard, testing::Values(0, 2));

TEST_P(ThreeNodesWithAHungCard, AllLearnOfItAndItsOwnProcessWouldEnd) {
  const Patience patience{.stall = 2s, .unwinding = 100ms};
  hung_node_ = GetParam();
  const std::string words = fmt::format("of rank {} ", hung_node_);
  std::array ranks{start(files_, place(0), patience), start(files_, place(1), patience),
                   start(files_, place(2), patience)};
  for (auto& rank : ranks) EXPECT_EQ(rank.get(), last_words_.get());
  expect_in(last_words_.get(), words.c_str());
  expect_in(last_words_.get(), "has made no progress for 2 s");
}

TEST(Link, CarriesARanksProgressInItsHeartbeats) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  Health first;
  Health other;
  other.note(3, {5, 4, 9});
  const Link near(Socket(ends[0]), 3, first, {});
  const Link far(Socket(ends[1]), 0, other, {}, 3);
  while (first.progress().empty()) std::this_thread::sleep_for(1ms);
  const auto [queued, reached, markers] = first.progress().at(3);
  EXPECT_EQ(std::tuple(queued, reached, markers), std::tuple(5U, 4U, 9U));
}

TEST_F(ThreeNodes, NoneWaitsForeverForTheOthers) {
  const Patience patience{.meeting = 100ms};
  expect_in(start(files_, place(0), patience).get(), "only 0 of the 2 ranks");
  expect_in(start(files_, place(1), patience).get(), "rank 0 has not been at 127.0.0.1");
}

}  // namespace
}  // namespace bitmill::shards
