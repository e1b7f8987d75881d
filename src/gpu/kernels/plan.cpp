#include "gpu/kernels/plan.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill::gpu {
namespace {

// Stand-in addresses carry a top byte that no real address, count or negative number has.
constexpr int kTagShift = 56;
constexpr uint64_t kScratchTag = 0x5C;
constexpr uint64_t kCounterTag = 0x5D;

std::byte* take(uint64_t tag, int64_t bytes, int64_t& used, int64_t& most_used) {
  const auto address = tag << kTagShift | static_cast<uint64_t>(used);
  used += bytes;
  most_used = std::max(most_used, used);
  return std::bit_cast<std::byte*>(address);
}

}  // namespace

uint64_t Args::at(const std::string& name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) broken_invariant(("a launch lacks the argument " + name).c_str());
  return found->second;
}

std::byte* Plan::scratch(int64_t bytes) {
  bytes = round_up(bytes, 1024);
  if (scratch_used_ < received_.end && received_.begin < scratch_used_ + bytes) scratch_used_ = received_.end;
  return take(kScratchTag, bytes, scratch_used_, scratch_bytes_);
}

std::byte* Plan::counters(int64_t count) {
  return take(kCounterTag, round_up(4 * count, 16), counter_bytes_used_, counter_bytes_);
}

void Plan::begin_op(const Matmul* next) {
  scratch_used_ = counter_bytes_used_ = 0;
  next_matmul_ = next;
  received_ = std::exchange(left_, {});
}

void Plan::hand_over(std::any note, const std::byte* start, int64_t bytes) {
  const auto begin = static_cast<int64_t>(std::bit_cast<uint64_t>(start) - (kScratchTag << kTagShift));
  left_ = {std::move(note), begin, round_up(begin + bytes, 1024)};
}

void Plan::note_write(const void* start, int64_t bytes) {
  const auto first = std::bit_cast<uint64_t>(start);
  written_.emplace_back(first, first + bytes);
}

bool Plan::was_written(const void* start, int64_t bytes) const {
  const auto first = std::bit_cast<uint64_t>(start);
  return std::ranges::any_of(written_,
                             [&](const auto& range) { return first < range.second && range.first < first + bytes; });
}

uint64_t Plan::relocate(uint64_t argument, const std::byte* scratch, const std::byte* counters) {
  const uint64_t tag = argument >> kTagShift;
  if (tag != kScratchTag && tag != kCounterTag) return argument;
  return std::bit_cast<uint64_t>(tag == kScratchTag ? scratch : counters) + (argument - (tag << kTagShift));
}

void Plan::add(PlannedLaunch launch) {
  const Grid& grid = launch.grid;
  invariant(grid.x >= 1 && grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= 65535, "a grid is out of range");
  launch.args.pointer("fault", fault_);
  launches_.push_back(std::move(launch));
  early_input_ = {};
  idle_blocks_ = false;
}

}  // namespace bitmill::gpu
