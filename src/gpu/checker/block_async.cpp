// Asynchronous copies and mbarriers.
#include <cstring>

#include "gpu/checker/block.h"

namespace bitmill::gpu::checker {
namespace {

using ir::Op;

constexpr int64_t kMostMbarrierCount = (1 << 20) - 1;  // of arrivals, and of pending bytes

/// Calls `visit(first lane, lanes)` for each set of active lanes that hold one value in `row`.
template <class Visit>
void for_each_distinct(const uint32_t* row, Mask active, Visit visit) {
  while (active != 0) {
    const int first = std::countr_zero(active);
    Mask same = 0;
    for_each_lane(active, [&](int lane) { same |= Mask{row[lane] == row[first]} << lane; });
    visit(first, same);
    active &= ~same;
  }
}

void check_bulk_size(int lane, uint32_t bytes) {
  if (bytes % 16 != 0) report(lane, "misaligned: the size, {} bytes, is not a multiple of 16", bytes);
}

}  // namespace

void Block::copy_async(const Current& at) {
  for_each_lane(at.warp.active, [&](int lane) {
    const Access by = at.by(lane);
    std::byte* to =
        shared_.copy_into(by, at.shared_address(lane), 16, ordering_.copy_agent(by.thread), ordering_.now());
    if (at.src(2)[lane] != 0) {
      std::memcpy(to, read_global(at, lane, get_lane<uint64_t>(at.src(1), lane) + at.inst.imm2, 16), 16);
    } else {
      std::memset(to, 0, 16);
    }
  });
}

void Block::track_copy_groups(const Current& at) {
  if (copy_groups_.empty()) return;
  const int32_t time = ordering_.tick();
  for_each_lane(at.warp.active, [&](int lane) {
    const int thread = at.by(lane).thread;
    std::vector<int32_t>& groups = copy_groups_[thread];
    if (at.inst.op == Op::commit_copies) return groups.push_back(time);
    const int64_t landed = std::ssize(groups) - at.inst.imm;
    if (landed <= 0) return;
    ordering_.copies_landed(thread, groups[landed - 1]);
    groups.erase(groups.begin(), groups.begin() + landed);
  });
}

void Block::bulk_copy(const Current& at) {
  for_each_lane(at.warp.active, [&](int lane) {
    Mbarrier& barrier = mbarrier(at, lane);
    const uint32_t bytes = at.src(3)[lane];
    check_bulk_size(lane, bytes);
    if (bytes == 0) return;
    if (barrier.bulk_agent < 0) barrier.bulk_agent = ordering_.new_bulk_agent();
    const int32_t phase = barrier.phase + 1;
    const std::byte* from = read_global(at, lane, get_lane<uint64_t>(at.src(2), lane), bytes);
    std::memcpy(shared_.copy_into(at.by(lane), at.src(1)[lane], bytes, barrier.bulk_agent, phase), from, bytes);
    advance(barrier.arrived, barrier.bulk_agent, phase);
    barrier.unawaited_phase = phase;
    barrier.last_copy = at.by(lane);
    barrier.pending_bytes -= bytes;
    end_phase_if_done(barrier);
  });
}

Block::Mbarrier& Block::mbarrier(const Current& at, int lane) {
  shared_.check_mbarrier(at.by(lane), at.shared_address(lane));
  return mbarriers_.at(at.shared_address(lane));
}

void Block::mbarrier_init(const Current& at) {
  for_each_lane(at.warp.active, [&](int lane) {
    const auto arrivals = get_lane<int32_t>(at.src(1), lane);
    if (arrivals < 1 || arrivals > kMostMbarrierCount) {
      report(lane, "out of bounds: an mbarrier cannot count {} arrivals", arrivals);
    }
    const uint64_t opaque = ~uint64_t{0};
    shared_.store(at.by(lane), at.shared_address(lane), &opaque, sizeof opaque);
    mbarriers_[at.shared_address(lane)] = {.arrivals = arrivals, .pending = arrivals};
  });
}

void Block::end_phase_if_done(Mbarrier& barrier) {
  if (barrier.pending != 0 || barrier.pending_bytes != 0) return;
  barrier.ended = barrier.arrived;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
}

void Block::mbarrier_arrive(const Current& at) {
  for_each_distinct(at.src(0), at.warp.active, [&](int first, Mask lanes) {
    Mbarrier& barrier = mbarrier(at, first);
    if (std::popcount(lanes) > barrier.pending) {
      report(first, "too many arrivals: {} threads arrive, and the phase lacks only {} of its {}", std::popcount(lanes),
             barrier.pending, barrier.arrivals);
    }
    barrier.pending -= std::popcount(lanes);
    if (at.inst.op != Op::mbarrier_arrive_after_copies) {
      ordering_.release(at.warp.index, lanes, barrier.arrived);
    } else if (!copy_groups_.empty()) {
      const int32_t time = ordering_.tick();
      for_each_lane(lanes, [&](int lane) { advance(barrier.arrived, ordering_.copy_agent(at.by(lane).thread), time); });
    }
    if (at.inst.op == Op::mbarrier_expect) {
      for_each_lane(lanes, [&](int lane) { barrier.pending_bytes += at.src(1)[lane]; });
      if (barrier.pending_bytes > kMostMbarrierCount) {
        report(first, "out of bounds: an mbarrier cannot expect {} bytes", barrier.pending_bytes);
      }
    }
    end_phase_if_done(barrier);
  });
}

bool Block::mbarrier_await(const Current& at) {
  bool ready = true;
  for_each_distinct(at.src(0), at.warp.active, [&](int first, Mask lanes) {
    const uint32_t current = mbarrier(at, first).phase % 2;
    for_each_lane(lanes, [&](int lane) {
      const uint32_t parity = at.src(1)[lane];
      if (parity > 1) report(lane, "out of bounds: a parity is 0 or 1, and this is {}", parity);
      ready = ready && parity != current;
    });
  });
  if (!ready) return false;
  for_each_distinct(at.src(0), at.warp.active, [&](int first, Mask lanes) {
    Mbarrier& barrier = mbarrier(at, first);
    ordering_.acquire(at.warp.index, lanes, barrier.ended);
    if (barrier.unawaited_phase <= barrier.phase) barrier.unawaited_phase = 0;
  });
  return true;
}

}  // namespace bitmill::gpu::checker
