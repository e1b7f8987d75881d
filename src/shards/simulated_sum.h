// What stands in for NCCL between devices that are simulated, so that tests run the same sharding with no GPU.
#pragma once

#include <vector>

#include "ops/card.h"
#include "shards/link.h"

namespace bitmill::shards {

class SimulatedSum final : public Communicator {
 public:
  /// Rank 0 has a link to each other rank, in order, and they have theirs to it.
  SimulatedSum(Device& device, int rank, std::vector<Link*> links)
      : device_(device), rank_(rank), links_(std::move(links)) {}

  void all_reduce(float* values, int64_t count) override {
    std::string bytes(count * sizeof(float), '\0');
    device_.download(bytes.data(), values, std::ssize(bytes));
    Message sum(Topic::values, std::move(bytes));
    if (rank_ != 0) links_[0]->send(sum);
    for (Link* link : links_) {
      Message other = link->receive(Topic::values);
      Message added(Topic::values);
      for (int64_t i = 0; i < count; ++i)
        added.put(rank_ == 0 ? sum.take<float>() + other.take<float>() : other.take<float>());
      sum = std::move(added);
    }
    for (size_t i = 0; rank_ == 0 && i < links_.size(); ++i) links_[i]->send(sum);
    device_.upload(values, sum.bytes().data(), std::ssize(sum.bytes()));
  }
  // The links notice a failure, and end their own waits.
  void check() override {}
  void abort() override {}

 private:
  Device& device_;
  int rank_;
  std::vector<Link*> links_;
};

}  // namespace bitmill::shards
