// One simulated thread block, which plays each block of a grid in turn.
//
// Asynchronous work is done at the moment it is issued. That hides nothing: a kernel that could tell the difference
// has an access that nothing orders, and is reported whatever the schedule.
#pragma once

#include <random>

#include "gpu/checker/checker.h"
#include "gpu/checker/shared_memory.h"

namespace bitmill::gpu::checker {

class Block {
 public:
  Block(GlobalMemory& global, uint64_t seed, bool count_conflicts)
      : global_(global), random_(seed), count_conflicts_(count_conflicts) {}

  /// `dependent` says that earlier kernels may still be running when this one starts.
  void run_grid(const KernelLaunch& launch, bool dependent);
  /// Whether the last grid let the next kernel start without having waited for the previous one.
  [[nodiscard]] bool released_early() const { return released_early_; }
  /// Of the last grid.
  [[nodiscard]] LaunchCounts counts() const;

 private:
  struct Scope {
    Mask outer;      // the lanes that go on after it
    Mask otherwise;  // the lanes of the else branch
  };
  struct WgmmaRegister {
    int32_t group = 0;          // of the last wgmma that used it
    int32_t fences_before = 0;  // how many had passed when something else last touched it
  };
  struct Warp {
    int index = 0;
    uint32_t* registers = nullptr;
    int pc = 0;
    Mask active = kAllLanes;
    std::vector<Scope> scopes;
    Mask awaited_previous = 0;
    int64_t stretch = 0;  // as in StreamedRead; 0 until it has such a load
    enum { running, at_barrier, released } state = running;
    int32_t wgmma_issued = 0;
    int32_t wgmma_fences = 0;
    int32_t wgmma_committed = 0;  // groups
    int32_t wgmma_finished = 0;
    std::vector<WgmmaRegister> wgmma_registers;
  };
  struct Barrier {
    uint32_t threads = 0;
    uint32_t warps = 0;  // a bit for each that waits
    Clock clock;
  };
  struct Mbarrier {
    int32_t arrivals = 0;  // that a phase needs
    int32_t pending = 0;
    int64_t pending_bytes = 0;
    int32_t phase = 0;  // how many have ended
    Clock arrived;      // what the arrivals have released so far
    Clock ended;        // the same, when the last phase ended
    int bulk_agent = -1;
    int32_t unawaited_phase = 0;  // the one that ends with the last bulk copy, until a thread has seen it end
    Access last_copy;
  };
  /// The instruction that a warp is at.
  struct Current {
    Warp& warp;
    const ir::Inst& inst;
    const Operands& operands;

    [[nodiscard]] uint32_t* dst(size_t i) const { return warp.registers + operands.dst[i]; }
    [[nodiscard]] const uint32_t* src(size_t i) const { return warp.registers + operands.src[i]; }
    [[nodiscard]] Access by(int lane) const { return {warp.index * kWarpSize + lane, warp.pc}; }
    [[nodiscard]] uint32_t shared_address(int lane) const { return src(0)[lane] + static_cast<uint32_t>(inst.imm); }
    [[nodiscard]] bool is_global() const { return inst.src[0].type == ir::Type::u64; }
    /// Reports inactive lanes.
    void need_whole_warp() const;
    /// A source that must be the same in every lane.
    [[nodiscard]] uint64_t uniform(size_t i) const;
  };

  // block.cpp: scheduling, control flow and what lanes do together.
  void run_block();
  bool resume(Warp& warp, int quantum);
  bool execute(const Current& at);
  void branch(const Current& at);
  bool barrier(const Current& at);
  static void exchange(const Current& at);
  void check_end() const;
  [[noreturn]] void report_deadlock() const;
  [[noreturn]] void fail_at(Access at, const std::string& what) const;

  // block_memory.cpp: loads and stores.
  uint8_t* global_history(int lane, uint64_t address, uint64_t bytes, uint64_t alignment);
  const std::byte* read_global(const Current& at, int lane, uint64_t address, uint64_t bytes);
  std::byte* write_global(const Current& at, int lane, uint64_t address, int bytes);
  void load(const Current& at);
  void store(const Current& at);
  void atomic_add(const Current& at);
  void load_matrix(const Current& at);
  void note_streamed(const Current& at, int bytes);
  void count_bank_conflicts(const Current& at, Mask lanes, int bytes);

  // block_async.cpp: copies and mbarriers.
  void copy_async(const Current& at);
  void track_copy_groups(const Current& at);
  void bulk_copy(const Current& at);
  Mbarrier& mbarrier(const Current& at, int lane);
  void mbarrier_init(const Current& at);
  void mbarrier_arrive(const Current& at);
  bool mbarrier_await(const Current& at);
  static void end_phase_if_done(Mbarrier& barrier);

  // block_matrix.cpp: the tensor cores.
  static void mma(const Current& at);
  void move_simd_matrix(const Current& at);
  static void simd_multiply(const Current& at);
  void wgmma(const Current& at);
  void track_wgmma_groups(const Current& at);
  static void touch_wgmma_registers(const Current& at);

  GlobalMemory& global_;
  std::mt19937_64 random_;
  bool count_conflicts_;

  KernelLaunch launch_;
  bool dependent_ = false;
  bool released_early_ = false;
  std::vector<int64_t> executed_;  // for each instruction
  int64_t bank_conflicts_ = 0;
  std::vector<StreamedRead> streamed_;
  std::vector<uint32_t> registers_;

  std::array<uint32_t, 2> index_{};
  int64_t loop_turns_ = 0;
  std::vector<Warp> warps_;
  Ordering ordering_;
  SharedMemory shared_{ordering_};
  std::array<Barrier, 16> barriers_;
  std::map<uint32_t, Mbarrier> mbarriers_;
  std::vector<std::vector<int32_t>> copy_groups_;  // for each thread, when its pending groups were committed
};

}  // namespace bitmill::gpu::checker
