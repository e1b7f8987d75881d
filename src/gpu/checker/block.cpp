// Scheduling, control flow, and what the lanes of a warp do together.
#include "gpu/checker/block.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "gpu/ir/describe.h"

namespace bitmill::gpu::checker {
namespace {

using ir::Op;
using ir::Type;

constexpr int64_t kMostLoopTurns = int64_t{1} << 24;  // of all the warps of a block

void broadcast(uint32_t* row, Type type, uint64_t bits) {
  std::fill_n(row, kWarpSize, type == Type::pred && bits != 0 ? ~0U : static_cast<uint32_t>(bits));
  if (has_two_rows(type)) std::fill_n(row + kWarpSize, kWarpSize, static_cast<uint32_t>(bits >> 32));
}

constexpr auto kLaneBits = [] {
  std::array<Mask, kWarpSize> bits{};
  for (int lane = 0; lane < kWarpSize; ++lane) bits[lane] = 1U << lane;
  return bits;
}();

Mask true_lanes(const uint32_t* predicate) {
  Mask lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) lanes |= predicate[lane] & kLaneBits[lane];
  return lanes;
}

void copy_lanes(uint32_t* __restrict to, const uint32_t* from, Mask lanes) {
  if (lanes == kAllLanes) {
    std::memcpy(to, from, kWarpSize * sizeof *to);
  } else {
    for_each_lane(lanes, [&](int lane) { to[lane] = from[lane]; });
  }
}

template <class T>
T reduce(Op op, const uint32_t* row) {
  T result = get_lane<T>(row, 0);
  for (int lane = 1; lane < kWarpSize; ++lane) {
    const T v = get_lane<T>(row, lane);
    result = op == Op::warp_add ? result + v : op == Op::warp_min ? std::min(result, v) : std::max(result, v);
  }
  return result;
}

/// Unlike std::shuffle, the same with every standard library.
template <class T>
void shuffle(std::vector<T>& items, std::mt19937_64& random) {
  for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[random() % i]);
}

}  // namespace

void Block::Current::need_whole_warp() const {
  if (warp.active == kAllLanes) return;
  report(std::countr_zero(warp.active), "divergent: this needs the whole warp, and only lanes {:#010x} are here",
         warp.active);
}

uint64_t Block::Current::uniform(size_t i) const {
  const auto value = [&](int lane) {
    return inst.src[i].type == Type::u64 ? get_lane<uint64_t>(src(i), lane) : src(i)[lane];
  };
  for (int lane = 1; lane < kWarpSize; ++lane) {
    if (value(lane) != value(0)) report(lane, "divergent: operand {} differs between the lanes of the warp", i);
  }
  return value(0);
}

void Block::run_grid(const KernelLaunch& launch, bool dependent) {
  launch_ = launch;
  dependent_ = dependent;
  released_early_ = false;
  const DecodedKernel& kernel = *launch.kernel;
  executed_.assign(kernel.steps.size(), 0);
  bank_conflicts_ = 0;
  streamed_.clear();
  warps_.resize(kernel.ir.threads / kWarpSize);
  registers_.resize(warps_.size() * kernel.register_words + kWarpSize);
  void* aligned = registers_.data();
  size_t room = registers_.size() * sizeof(uint32_t);
  auto* file = static_cast<uint32_t*>(std::align(64, 1, aligned, room));
  for (Warp& warp : warps_) {
    warp.registers = std::exchange(file, file + kernel.register_words);
    for (const auto& [offset, value] : kernel.constants) broadcast(warp.registers + offset, value.type, value.bits);
  }

  std::vector<uint64_t> order(uint64_t{launch.grid[0]} * launch.grid[1]);
  std::iota(order.begin(), order.end(), 0);
  shuffle(order, random_);
  for (const uint64_t block : order) {
    index_ = {static_cast<uint32_t>(block % launch.grid[0]), static_cast<uint32_t>(block / launch.grid[0])};
    run_block();
  }
}

LaunchCounts Block::counts() const {
  const ir::Kernel& kernel = launch_.kernel->ir;
  LaunchCounts counts{.kernel = kernel.name, .bank_conflicts = bank_conflicts_, .streamed = streamed_};
  for (size_t i = 0; i < kernel.code.size(); ++i) counts.instructions[kernel.code[i].op] += executed_[i];
  return counts;
}

void Block::run_block() {
  const DecodedKernel& kernel = *launch_.kernel;
  ordering_.reset(kernel.ir.threads, kernel.has_async_copies);
  shared_.reset(kernel);
  barriers_ = {};
  mbarriers_.clear();
  copy_groups_.assign(kernel.has_async_copies ? kernel.ir.threads : 0, {});
  loop_turns_ = 0;
  std::vector<Warp*> unfinished;
  for (Warp& warp : warps_) {
    warp = {.index = static_cast<int>(unfinished.size()), .registers = warp.registers};
    warp.wgmma_registers.resize(kernel.wgmma_register_count);
    unfinished.push_back(&warp);
  }

  while (!unfinished.empty()) {
    shuffle(unfinished, random_);
    bool progress = false;
    // Turns of very different lengths let one warp get far ahead of another.
    for (Warp* warp : unfinished) progress |= resume(*warp, 1 << random_() % 12);
    std::erase_if(unfinished, [&](const Warp* warp) { return warp->pc == std::ssize(kernel.ir.code); });
    if (!progress && !unfinished.empty()) report_deadlock();
  }
  check_end();
}

/// Runs until the warp ends, must wait, or has executed `quantum` instructions that are not pure. False if it is stuck.
bool Block::resume(Warp& warp, int quantum) {
  const DecodedKernel& kernel = *launch_.kernel;
  const Step* steps = kernel.steps.data();
  int64_t* executed = executed_.data();
  uint32_t* file = warp.registers;
  bool progress = false;
  try {
    for (; quantum > 0; --quantum) {
      int pc = warp.pc;
      for (; steps[pc].function != nullptr; ++pc) {
        const Step& step = steps[pc];
        step.function(file + step.result, file + step.sources[0], file + step.sources[1], file + step.sources[2]);
        ++executed[pc];
      }
      warp.pc = pc;
      if (pc == std::ssize(kernel.ir.code)) return true;
      if (!execute({warp, kernel.ir.code[pc], kernel.operands[pc]})) break;
      ++executed[pc];
      ++warp.pc;
      progress = true;
    }
  } catch (const Finding& finding) {
    fail_at({warp.index * kWarpSize + finding.lane, warp.pc}, finding.what);
  }
  return progress;
}

/// False if the warp must wait, and try the instruction again later.
bool Block::execute(const Current& at) {
  Warp& warp = at.warp;
  const ir::Inst& inst = at.inst;
  if (!at.operands.wgmma_registers.empty() && inst.op != Op::wgmma) touch_wgmma_registers(at);
  switch (inst.op) {
    case Op::thread_index: std::iota(at.dst(0), at.dst(0) + kWarpSize, warp.index * kWarpSize); break;
    case Op::block_index: broadcast(at.dst(0), Type::u32, index_[inst.imm]); break;
    case Op::block_count: broadcast(at.dst(0), Type::u32, launch_.grid[inst.imm]); break;
    case Op::shared_base: broadcast(at.dst(0), Type::u32, SharedMemory::kBase); break;
    case Op::parameter: broadcast(at.dst(0), inst.dst[0].type, launch_.args[inst.imm]); break;
    case Op::assign:
      copy_lanes(at.dst(0), at.src(0), warp.active);
      if (inst.dst[0].type == Type::matrix) at.need_whole_warp();
      if (has_two_rows(inst.dst[0].type)) copy_lanes(at.dst(0) + kWarpSize, at.src(0) + kWarpSize, warp.active);
      break;
    case Op::begin_if:
    case Op::begin_else:
    case Op::end_if:
    case Op::begin_loop:
    case Op::end_loop: branch(at); break;
    case Op::shuffle_xor:
    case Op::shuffle:
    case Op::ballot:
    case Op::warp_add:
    case Op::warp_min:
    case Op::warp_max: exchange(at); break;
    case Op::load: load(at); break;
    case Op::store: store(at); break;
    case Op::atomic_add: atomic_add(at); break;
    case Op::load_matrix: load_matrix(at); break;
    case Op::sync_warp:
      at.need_whole_warp();
      ordering_.sync_warp(warp.index);
      break;
    case Op::barrier: return barrier(at);
    case Op::copy_async: copy_async(at); break;
    case Op::commit_copies:
    case Op::await_copies: track_copy_groups(at); break;
    case Op::mbarrier_init: mbarrier_init(at); break;
    case Op::mbarrier_arrive:
    case Op::mbarrier_arrive_after_copies:
    case Op::mbarrier_expect: mbarrier_arrive(at); break;
    case Op::mbarrier_await: return mbarrier_await(at);
    case Op::bulk_copy: bulk_copy(at); break;
    case Op::bulk_prefetch:
      for_each_lane(warp.active,
                    [&](int lane) { global_history(lane, get_lane<uint64_t>(at.src(0), lane), at.src(1)[lane], 16); });
      break;
    case Op::fence_async_proxy:
      for_each_lane(warp.active, [&](int lane) { shared_.fence_async_proxy(at.by(lane).thread, ordering_.now()); });
      ordering_.tick();
      break;
    case Op::mma: mma(at); break;
    case Op::simd_load:
    case Op::simd_store: move_simd_matrix(at); break;
    case Op::simd_multiply: simd_multiply(at); break;
    case Op::wgmma: wgmma(at); break;
    case Op::wgmma_fence:
    case Op::wgmma_commit:
    case Op::wgmma_await: track_wgmma_groups(at); break;
    case Op::set_register_count: at.need_whole_warp(); break;
    case Op::await_previous_kernel: warp.awaited_previous |= warp.active; break;
    case Op::fence:  // blocks run one after another
    case Op::release_next_kernel: released_early_ |= (warp.active & ~warp.awaited_previous) != 0; break;
    default: {
      invariant(at.operands.function != nullptr, "the checker does not know this op");
      const size_t last = at.operands.src.size() - 1;
      at.operands.function(at.dst(0), at.src(0), at.src(std::min<size_t>(1, last)), at.src(last));
    }
  }
  return true;
}

/// Leaves `pc` one before the next instruction.
void Block::branch(const Current& at) {
  Warp& warp = at.warp;
  warp.stretch = 0;
  const auto enter = [&](Mask lanes) {
    warp.active = lanes;
    if (lanes == 0) warp.pc = at.operands.partner - 1;
  };
  const Mask chosen = at.inst.src.empty() ? 0 : warp.active & true_lanes(at.src(0));
  switch (at.inst.op) {
    case Op::begin_if: warp.scopes.push_back({warp.active, warp.active & ~chosen}); return enter(chosen);
    case Op::begin_else: return enter(warp.scopes.back().otherwise);
    case Op::begin_loop: return warp.scopes.push_back({warp.active, 0});
    default:
      if (chosen != 0) {
        if (++loop_turns_ > kMostLoopTurns) {
          report(std::countr_zero(chosen), "deadlock: the block's loops have turned {} times", kMostLoopTurns);
        }
        warp.active = chosen;
        warp.pc = at.operands.partner;
      } else {
        warp.active = warp.scopes.back().outer;
        warp.scopes.pop_back();
      }
  }
}

bool Block::barrier(const Current& at) {
  Warp& warp = at.warp;
  if (warp.state == Warp::running) {
    at.need_whole_warp();
    const uint64_t id = at.uniform(0);
    const uint64_t threads = at.uniform(1);
    if (id >= barriers_.size() || threads == 0 || threads % kWarpSize != 0) {
      report(0, "out of bounds: there is no barrier {} of {} threads", id, threads);
    }
    Barrier& barrier = barriers_[id];
    if (barrier.warps != 0 && barrier.threads != threads) {
      report(0, "divergent: barrier {} is for {} threads here, and for {} in warp {}", id, threads, barrier.threads,
             std::countr_zero(barrier.warps));
    }
    if (barrier.warps != 0 && launch_.kernel->ir.arch == Arch::apple &&
        warps_[std::countr_zero(barrier.warps)].pc != warp.pc) {
      report(0, "divergent: warp {} waits at another barrier", std::countr_zero(barrier.warps));
    }
    barrier.threads = threads;
    barrier.warps |= 1U << warp.index;
    warp.state = Warp::at_barrier;
    ordering_.sync_warp(warp.index);
    ordering_.release(warp.index, 0, barrier.clock);
    if (std::popcount(barrier.warps) * uint64_t{kWarpSize} == threads) {
      for_each_lane(std::exchange(barrier.warps, 0), [&](int waiting) {
        ordering_.acquire(waiting, kAllLanes, barrier.clock);
        warps_[waiting].state = Warp::released;
      });
      barrier.clock.clear();
    }
  }
  if (warp.state == Warp::at_barrier) return false;
  warp.state = Warp::running;
  return true;
}

void Block::exchange(const Current& at) {
  at.need_whole_warp();
  const Op op = at.inst.op;
  uint32_t* result = at.dst(0);
  const uint32_t* value = at.src(0);
  if (op == Op::shuffle || op == Op::shuffle_xor) {
    const uint32_t* choice = at.src(1);
    for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
      result[lane] = value[(op == Op::shuffle ? choice[lane] : choice[lane] ^ lane) % kWarpSize];
    }
  } else if (op == Op::ballot) {
    broadcast(result, Type::u32, true_lanes(value));
  } else {
    const bool is_signed = at.inst.dst[0].type == Type::s32 && op != Op::warp_add;
    broadcast(result, Type::u32, is_signed ? reduce<int32_t>(op, value) : reduce<uint32_t>(op, value));
  }
}

void Block::check_end() const {
  const std::vector<ir::Inst>& code = launch_.kernel->ir.code;
  const auto first = [&](Op op) { return static_cast<int>(std::ranges::find(code, op, &ir::Inst::op) - code.begin()); };
  const bool waited = std::ranges::any_of(warps_, [](const Warp& warp) { return warp.awaited_previous != 0; });
  if (dependent_ && !waited && index_[0] == 0 && index_[1] == 0) {
    fail_at({0, first(Op::await_previous_kernel)}, "previous kernel not awaited: the first block ends without waiting");
  }
  for (const auto& [address, barrier] : mbarriers_) {
    if (barrier.unawaited_phase != 0) fail_at(barrier.last_copy, "copy not awaited: the block ends while this may run");
  }
  for (const Warp& warp : warps_) {
    if (warp.wgmma_issued != warps_[warp.index / 4 * 4].wgmma_issued) {
      fail_at({warp.index * kWarpSize, first(Op::wgmma)},
              "divergent: the four warps issued different numbers of wgmma");
    }
  }
}

void Block::report_deadlock() const {
  const std::vector<ir::Inst>& code = launch_.kernel->ir.code;
  const auto stuck = std::ranges::find_if(warps_, [&](const Warp& warp) { return warp.pc != std::ssize(code); });
  std::map<int, std::string> warps_at;
  for (const Warp& warp : warps_) warps_at[warp.pc] += fmt::format(" {}", warp.index);
  std::string what = "deadlock: no warp can go on";
  for (const auto& [pc, warps] : warps_at) {
    what += fmt::format("; warps{} {}", warps, pc == std::ssize(code) ? "ended" : "wait in " + ir::describe(code[pc]));
  }
  fail_at({stuck->index * kWarpSize + std::countr_zero(stuck->active), stuck->pc}, what);
}

void Block::fail_at(Access at, const std::string& what) const {
  const ir::Kernel& kernel = launch_.kernel->ir;
  fail(ErrorKind::device, "{}, block ({}, {}), thread {}, {}: {}", kernel.name, index_[0], index_[1], at.thread,
       ir::describe(kernel, at.inst), what);
}

}  // namespace bitmill::gpu::checker
