// Each thread is a fiber. A simdgroup runs as far as it can, to a barrier or its end, before the next one starts, and
// each lane runs alone from one simdgroup function to the next. Subnormal floats are zero, as they may be in Metal.
#include "metal/stand_in/grid.h"

#include <xmmintrin.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

// Saves the registers that a call must keep, and goes on where another stack left off. swapcontext would do, but for
// its system call.
extern "C" void stand_in_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl stand_in_switch
  .hidden stand_in_switch
stand_in_switch:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

namespace stand_in {
namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kStackWords = (512 << 10) / sizeof(void*) + 40;  // odd in cache lines, so that stacks do not collide

enum class Stop { in_simdgroup, at_barrier, ended };

struct Fiber {
  std::unique_ptr<void*[]> stack{new void*[kStackWords]};
  void* resume_at = nullptr;
  StandInThread thread{};
  Stop stop{};
  int line = 0;
};

struct Offers {
  unsigned values[kLanes];
  float a[64];
  float b[64];
};

struct {
  const Dispatch* dispatch = nullptr;
  std::vector<Fiber> fibers;
  Fiber* current = nullptr;
  void* scheduler = nullptr;
  Offers offers[2]{};  // lanes fill one while later lanes still read the other
  int turn = 0;
} state;

void pause(Stop stop, int line) {
  Fiber& self = *state.current;
  self.stop = stop;
  self.line = line;
  stand_in_switch(&self.resume_at, state.scheduler);
}

void fiber_main() {
  state.dispatch->entry(&state.current->thread);
  pause(Stop::ended, 0);
}

void require_together(const Fiber& a, const Fiber& b) {
  if (a.stop == b.stop && a.line == b.line) return;
  require(false, state.dispatch->name + ": threads diverge, at lines " + std::to_string(a.line) + " and " +
                     std::to_string(b.line) + " (0 is the end)");
}

/// `flip` reverses the order of the lanes.
void run_simdgroup(Fiber* lanes, unsigned flip) {
  do {
    state.turn ^= 1;
    for (unsigned i = 0; i < kLanes; ++i) {
      state.current = lanes + (i ^ flip);
      stand_in_switch(&state.scheduler, state.current->resume_at);
      require_together(lanes[flip], *state.current);
    }
  } while (lanes->stop == Stop::in_simdgroup);
}

void run_group(const Dispatch& dispatch, unsigned x, unsigned y) {
  const std::vector<unsigned char> shared(dispatch.shared_bytes, 0xFF);
  for (unsigned i = 0; i < dispatch.threads; ++i) {
    Fiber& fiber = state.fibers[i];
    fiber.thread = {reinterpret_cast<unsigned long>(dispatch.buffer),
                    reinterpret_cast<unsigned long>(shared.data()),
                    {x, y, 0},
                    {dispatch.groups[0], dispatch.groups[1], 1},
                    i / kLanes,
                    i % kLanes};
    // Six registers, the address to go to, and the gap that a call would leave.
    void** top = fiber.stack.get() + kStackWords;
    top[-2] = reinterpret_cast<void*>(&fiber_main);
    top[-1] = top[-3] = nullptr;
    fiber.resume_at = top - 8;
  }
  const unsigned count = dispatch.threads / kLanes;
  bool backwards = (x + y) % 2 == 1;
  do {
    for (unsigned i = 0; i < count; ++i)
      run_simdgroup(&state.fibers[(backwards ? count - 1 - i : i) * kLanes], backwards ? kLanes - 1 : 0);
    for (unsigned i = 1; i < count; ++i) require_together(state.fibers[0], state.fibers[i * kLanes]);
    backwards = !backwards;
  } while (state.fibers[0].stop == Stop::at_barrier);
}

}  // namespace

void run_grid(const Dispatch& dispatch) {
  constexpr unsigned kFlushSubnormals = 0x8040;
  const unsigned control = _mm_getcsr();
  _mm_setcsr(control | kFlushSubnormals);
  state.dispatch = &dispatch;
  if (state.fibers.size() < dispatch.threads) state.fibers.resize(dispatch.threads);
  for (unsigned y = dispatch.groups[1]; y-- > 0;) {
    for (unsigned x = dispatch.groups[0]; x-- > 0;) run_group(dispatch, x, y);
  }
  _mm_setcsr(control);
}

void require(bool holds, const std::string& what) {
  if (holds) return;
  std::fprintf(stderr, "Metal stand-in: %s\n", what.c_str());
  std::_Exit(70);
}

}  // namespace stand_in

using stand_in::state;

const unsigned* stand_in_exchange(int line, unsigned value) {
  stand_in::Offers& offers = state.offers[state.turn];
  offers.values[state.current->thread.lane] = value;
  pause(stand_in::Stop::in_simdgroup, line);
  return offers.values;
}

void stand_in_multiply(int line, float* d, const float* a, const float* b, const float* c) {
  stand_in::Offers& offers = state.offers[state.turn];
  const unsigned first = stand_in_element();
  for (unsigned i = 0; i < 2; ++i) {
    offers.a[first + i] = a[i];
    offers.b[first + i] = b[i];
  }
  pause(stand_in::Stop::in_simdgroup, line);
  for (unsigned i = 0; i < 2; ++i) {
    float sum = c[i];
    for (unsigned k = 0; k < 8; ++k) sum += offers.a[first / 8 * 8 + k] * offers.b[8 * k + first % 8 + i];
    d[i] = sum;
  }
}

void stand_in_barrier(int line) { pause(stand_in::Stop::at_barrier, line); }
unsigned stand_in_lane() { return state.current->thread.lane; }
unsigned stand_in_element() { return (state.current->thread.lane * 7 + 5) % 32 * 2; }

void stand_in_require(bool holds, int line, const char* what) {
  if (!holds) stand_in::require(false, state.dispatch->name + ", line " + std::to_string(line) + ": " + what);
}
