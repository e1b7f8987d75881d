#include "shards/stalls.h"

#include <algorithm>

namespace bitmill::shards {

void Stalls::observe(const std::map<int, Progress>& all, Time elapsed) {
  uint64_t hindmost_moving = UINT64_MAX;
  for (const auto& [number, progress] : all) {
    Rank& rank = ranks_[number];
    const bool has_moved = progress.markers_reached != rank.progress.markers_reached;
    rank = has_moved ? Rank{progress} : Rank{progress, rank.still + elapsed, rank.unexcused + elapsed};
    if (has_moved) hindmost_moving = std::min(hindmost_moving, progress.sums_reached);
  }
  // By the sums queued, which the host knows even while the driver lets nobody ask a waiting card how far it has come.
  for (auto& [number, rank] : ranks_) {
    if (hindmost_moving < rank.progress.sums_queued) rank.unexcused = {};
  }
}

Stalls::Time Stalls::still_for(int rank) const { return ranks_.contains(rank) ? ranks_.at(rank).still : Time(); }

std::vector<int> Stalls::hung(Time limit) const {
  bool is_overdue = false;
  std::map<uint64_t, std::vector<int>> by_place;
  for (const auto& [number, rank] : ranks_) {
    is_overdue = is_overdue || rank.unexcused >= limit;
    if (rank.unexcused >= limit / 2) by_place[rank.progress.sums_reached].push_back(number);
  }
  return is_overdue ? by_place.begin()->second : std::vector<int>();
}

}  // namespace bitmill::shards
