// Which card hangs, in made-up time.
#include "shards/stalls.h"

#include <gtest/gtest.h>

#include "backends/devices.h"
#include "placement/forwarding_device.h"
#include "shards/card_watch.h"

namespace bitmill::shards {
namespace {

using namespace std::chrono_literals;
using Ranks = std::vector<int>;

class ThreeCards : public testing::Test {
 protected:
  /// The ranks that count as hung by the end of `time`, in which those of `moving` reach a marker at every pulse.
  Ranks after(std::chrono::seconds time, const Ranks& moving) {
    const Patience patience;
    for (std::chrono::milliseconds now{}; now < time; now += patience.pulse()) {
      for (const int rank : moving) ++all_[rank].markers_reached;
      stalls_.observe(all_, patience.pulse());
      if (Ranks hung = stalls_.hung(patience.stall); !hung.empty()) return hung;
    }
    return {};
  }

  std::map<int, Progress> all_{{0, {}}, {1, {}}, {2, {}}};
  Stalls stalls_;
};

TEST_F(ThreeCards, OneThatHangsInALayerIsNamedAndNotThoseThatWaitForIt) {
  all_ = {{0, {90, 8}}, {1, {90, 8}}, {2, {90, 7}}};
  EXPECT_EQ(after(19s, {}), Ranks());
  EXPECT_EQ(after(1s, {}), Ranks{2});
}

TEST_F(ThreeCards, OneThatHangsIsNamedWhileTheOthersLoadOrIdle) { EXPECT_EQ(after(20s, {0, 2}), Ranks{1}); }

TEST_F(ThreeCards, AllAreNamedIfASumNeverEnds) {
  all_ = {{0, {9, 8}}, {1, {9, 8}}, {2, {9, 8}}};
  EXPECT_EQ(after(20s, {}), (Ranks{0, 1, 2}));
}

// Rank 0's driver has not let anybody see that it reached the first sum.
TEST_F(ThreeCards, TheyWaitForASlowLoadOrCompilationAndThenForNoLongerThanBefore) {
  all_ = {{0, {65, 0}}, {1, {65, 1}}, {2, {0, 0}}};
  EXPECT_EQ(after(3600s, {2}), Ranks());
  all_ = {{0, {65, 3}}, {1, {65, 2}}, {2, {65, 3, all_[2].markers_reached}}};
  EXPECT_EQ(after(19s, {}), Ranks());
  EXPECT_EQ(after(1s, {}), Ranks{1});
}

TEST_F(ThreeCards, TheyWaitForALongRunOfLayers) {
  all_ = {{0, {3, 2}}, {1, {3, 1}}, {2, {3, 2}}};
  for (int layer = 0; layer < 40; ++layer) {
    EXPECT_EQ(after(15s, {}), Ranks());
    EXPECT_EQ(after(1s, {1}), Ranks());
  }
}

/// Its card does as much work as the test allows, which is counted in the markers that are set.
class SteppedCard final : public ForwardingDevice, public HasMarkers {
 public:
  using ForwardingDevice::ForwardingDevice;
  std::unique_ptr<Marker> new_marker() override { return std::make_unique<Place>(*this); }

  std::atomic<int> set = 0;
  std::atomic<int> reached = 0;

 private:
  struct Place final : Marker {
    explicit Place(SteppedCard& its) : card(its) {}
    void set() override { number = ++card.set; }
    bool is_reached() override {
      if (card.reached < 0) fail(ErrorKind::device, "an illegal address");
      return number <= card.reached;
    }

    SteppedCard& card;
    int number = 0;
  };
};

struct Alone final : Communicator {
  explicit Alone(std::atomic<bool>& flag) : aborted(flag) {}
  void all_reduce(float* /*values*/, int64_t /*count*/) override {}
  void check() override {}
  void abort() override { aborted = true; }

  std::atomic<bool>& aborted;
};

template <class Condition>
void await(const Condition& holds) {
  while (!holds()) std::this_thread::sleep_for(1ms);
}

TEST(CardWatch, FollowsItsCardAndAbortsAfterAFault) {
  const auto ref = open_device("ref");
  SteppedCard card(*ref);
  Health health;
  std::atomic<bool> aborted = false;
  CardWatch watch(card, 4, std::make_unique<Alone>(aborted), health, {.stall = 20ms});
  const auto progress = [&] { return health.progress().at(4); };
  await([&] { return card.set == 1; });  // a probe, and no other until the card has reached it
  for (const int count : {1, 0, 1, 1}) watch.end_stage(nullptr, count);
  card.reached = 4;
  await([&] { return progress().markers_reached == 4; });
  EXPECT_EQ(progress().sums_queued, 3U);
  EXPECT_EQ(progress().sums_reached, 2U);
  card.reached = INT32_MAX;
  await([&] { return progress().markers_reached > 6; });  // idle, and still seen to move
  EXPECT_FALSE(aborted);
  card.reached = -1;
  await([&] { return aborted.load(); });
  EXPECT_EQ(health.failure(), "rank 4: an illegal address");
}

struct Unconnected final : Communicator {
  void all_reduce(float* /*values*/, int64_t /*count*/) override {
    const auto await_polls = [&](int count) { await([&, end = polls + count] { return polls >= end; }); };
    await_polls(3);  // in which the markers from before are collected
    const uint64_t before = health->progress().at(0).markers_reached;
    await_polls(3);
    EXPECT_EQ(health->progress().at(0).markers_reached, before);
  }
  void check() override { ++polls; }
  void abort() override {}

  Health* health = nullptr;
  std::atomic<int> polls = 0;
};

TEST(CardWatch, SeesNoProgressWhileTheHostIsStuckInASum) {
  const auto ref = open_device("ref");
  Health health;
  auto communicator = std::make_unique<Unconnected>();
  communicator->health = &health;
  CardWatch(*ref, 0, std::move(communicator), health, {.stall = 20ms}).end_stage(nullptr, 1);
}

}  // namespace
}  // namespace bitmill::shards
