#include "shards/card_watch.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace bitmill::shards {

CardWatch::CardWatch(Device& device, int rank, std::unique_ptr<Communicator> communicator, Health& health,
                     const Patience& patience)
    : markers_(dynamic_cast<HasMarkers*>(&device)),
      rank_(rank),
      communicator_(std::move(communicator)),
      health_(health) {
  health.note(rank, {});
  thread_ = std::thread([this, pulse = patience.pulse()] { watch(pulse); });
}

CardWatch::~CardWatch() {
  stopped_ = true;
  thread_.join();
}

std::unique_ptr<Marker> CardWatch::set_marker() {
  std::unique_ptr<Marker> marker;
  if (const std::scoped_lock lock(mutex_); !spare_.empty()) {
    marker = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!marker && markers_ != nullptr) marker = markers_->new_marker();
  if (marker) marker->set();
  return marker;
}

void CardWatch::end_stage(float* values, int64_t count) {
  if (count > 0) health_.note(rank_, {.sums_queued = ++sums_queued_});
  Awaited end{set_marker(), sums_queued_};
  {
    const std::scoped_lock lock(mutex_);
    queued_.push_back(std::move(end));
  }
  if (count == 0) return;
  is_in_nccl_ = true;  // which may stay after an error, since that ends the group
  communicator_->all_reduce(values, count);
  is_in_nccl_ = false;
}

// A card with no stages gets markers all the same, so that a hang in a load or in any other work shows too. It gets
// none while the host is stuck in a sum, as it is when NCCL cannot connect.
void CardWatch::watch(std::chrono::milliseconds between_probes) {
  for (std::chrono::milliseconds idle{}; !stopped_; std::this_thread::sleep_for(kPollTime)) {
    try {
      health_.failure() ? communicator_->abort() : communicator_->check();
      collect_markers();
      idle += kPollTime;
      if (awaited_.empty() && idle >= between_probes && (!is_in_nccl_ || health_.failure())) {
        awaited_.push_back({set_marker()});
        idle = {};
      }
    } catch (const std::exception& error) {
      health_.report(fmt::format("rank {}: {}", rank_, error.what()));
      ++progress_.markers_reached;  // a card that has faulted does answer
    }
    health_.note(rank_, progress_);
  }
}

void CardWatch::collect_markers() {
  std::unique_lock lock(mutex_);
  std::ranges::move(queued_, std::back_inserter(awaited_));
  queued_.clear();
  lock.unlock();
  for (; !awaited_.empty(); awaited_.pop_front()) {
    auto& [marker, sums] = awaited_.front();
    if (marker && !marker->is_reached()) return;
    ++progress_.markers_reached;
    progress_.sums_reached = std::max(progress_.sums_reached, sums);
    const std::scoped_lock sparing(mutex_);
    if (marker) spare_.push_back(std::move(marker));
  }
}

}  // namespace bitmill::shards
