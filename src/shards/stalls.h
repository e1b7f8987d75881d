// Tells a card that hangs from one that waits for another. A healthy card reaches markers all the time, even while its
// host loads or compiles, unless it is in a sum at which another card has yet to arrive.
#pragma once

#include <chrono>
#include <map>
#include <vector>

#include "shards/health.h"

namespace bitmill::shards {

class Stalls {
 public:
  using Time = std::chrono::milliseconds;

  /// `all` is by rank, and `elapsed` the time since the last call.
  void observe(const std::map<int, Progress>& all, Time elapsed);

  /// Since the rank's card last reached a marker.
  [[nodiscard]] Time still_for(int rank) const;
  /// Empty until a card has stood still for `limit` while none that it could be waiting for has moved. Then those that
  /// are furthest behind, since the others wait for them.
  [[nodiscard]] std::vector<int> hung(Time limit) const;

 private:
  struct Rank {
    Progress progress;
    Time still{};
    Time unexcused{};
  };

  std::map<int, Rank> ranks_;
};

}  // namespace bitmill::shards
