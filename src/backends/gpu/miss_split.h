// How the misses of one kind of expert are dealt out between the link and the CPU, so that both end together.
#pragma once

#include <algorithm>
#include <cstdint>

namespace bitmill::gpu {

/// Of m misses the GPU posts floor(m * share), but never all. With the CPU's part p of the two speeds, one more job
/// ends the matmul sooner as long as there are no more than floor((m + 1) * p). So the share is p * (m + 1) / m for the
/// usual m.
class MissSplit {
 public:
  static constexpr float kEven = 0.5F;

  /// `share` is the one that gave the post. Speeds are in bytes a second. Returns the next share.
  float after_post(float share, int64_t jobs, double cpu_speed, double link_speed) {
    constexpr double kNewestWeight = 0.1;  // in the running means
    constexpr double kMostShare = 0.85;    // since only experts that are pulled enter the cache
    const double misses = (static_cast<double>(jobs) + 0.5) / std::max(share, 0.01F);
    const double weight = misses_ == 0 ? 1 : kNewestWeight;
    misses_ += weight * (misses - misses_);
    cpu_speed_ += weight * (cpu_speed - cpu_speed_);
    const double part = cpu_speed_ / (cpu_speed_ + link_speed);
    return static_cast<float>(std::min(part * (misses_ + 1) / misses_, kMostShare));
  }

 private:
  double misses_ = 0;  // in a matmul that posts
  double cpu_speed_ = 0;
};

}  // namespace bitmill::gpu
