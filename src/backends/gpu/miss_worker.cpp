#include "backends/gpu/miss_worker.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>

namespace bitmill::gpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The watcher spins through the gaps between steps, and then looks less and less often.
constexpr auto kSpinTime = 30ms;
constexpr auto kLongestNap = 5ms;

// Even a slow CPU gets one of many misses, so that its speed is measured again. Only pulled experts enter the cache.
constexpr double kLeastShare = 0.1;
constexpr double kMostShare = 0.85;
constexpr double kNewestWeight = 0.1;  // in the running mean

}  // namespace

MissWorker::MissWorker(Runtime& runtime, int threads, std::optional<float> fixed_share)
    : memory_(runtime.allocate_host_visible(sizeof(Mailbox))),
      fixed_share_(fixed_share),
      pool_(threads),
      scratch_(threads) {
  for (Scratch& scratch : scratch_) {  // so that answering allocates nothing
    scratch.row.reserve(Mailbox::kMostCols);
    scratch.columns.reserve(Mailbox::kMostCols / 4);
  }
  watcher_ = std::thread([this] { watch(); });
}

MissWorker::~MissWorker() {
  stopped_ = true;
  watcher_.join();
}

void MissWorker::balance(HostStack& stack) const {
  const double even = std::clamp(stack.cpu_speed / (stack.cpu_speed + stack.link_speed), kLeastShare, kMostShare);
  *stack.share = fixed_share_.value_or(static_cast<float>(even));
}

void MissWorker::watch() {
  Mailbox& box = *mailbox();
  for (Clock::time_point last = Clock::now(); !stopped_;) {
    const uint32_t posted = __atomic_load_n(&box.posted, __ATOMIC_ACQUIRE);
    const Clock::time_point now = Clock::now();
    if (posted == box.done) {
      if (now - last > kSpinTime)
        std::this_thread::sleep_for(std::min<Clock::duration>((now - last) / 256, kLongestNap));
      continue;
    }
    HostStack* stack = nullptr;
    std::memcpy(static_cast<void*>(&stack), box.stack, sizeof box.stack);
    answer(*stack);
    last = Clock::now();
    const auto bytes = static_cast<double>(box.jobs * stack->segment.expert_tile_bytes());
    const double seconds = std::max(std::chrono::duration<double>(last - now).count(), 1e-9);
    stack->cpu_speed += kNewestWeight * (bytes / seconds - stack->cpu_speed);
    balance(*stack);
    __atomic_store_n(&box.done, posted, __ATOMIC_RELEASE);
  }
}

void MissWorker::answer(HostStack& stack) {
  Mailbox& box = *mailbox();
  const Segment& segment = stack.segment;
  const int64_t row_tiles = segment.row_tiles();
  const int64_t row_bytes = segment.row_tile_bytes();
  pool_.run(box.jobs * row_tiles, [&](int64_t task, int thread) {
    const int64_t job = task / row_tiles;
    const int64_t row = task % row_tiles;
    Scratch& scratch = scratch_[thread];
    if (scratch.job != jobs_before_ + job) read_input(stack, job, scratch);
    const std::byte* tiles = segment.matrix.streams[0] + (box.experts[job] * row_tiles + row) * row_bytes;
    stack.tiles.multiply(tiles, scratch.columns.data(), &box.sums[job][row * kTileRows]);
  });
  jobs_before_ += box.jobs;
}

void MissWorker::read_input(const HostStack& stack, int64_t job, Scratch& scratch) const {
  const Mailbox& box = *mailbox();
  const int64_t cols = stack.segment.matrix.cols;
  const float* x = box.inputs[job];
  float factor = stack.segment.matrix.scale;
  scratch.row.resize(cols);
  if (box.has_norm != 0) {
    std::array<float, 4> squares{};  // apart, so that the loop is vectorised
    for (int64_t i = 0; i < cols; i += 4) {
      for (int j = 0; j < 4; ++j) squares[j] += x[i + j] * x[i + j];
    }
    factor /= std::sqrt((squares[0] + squares[1] + squares[2] + squares[3]) / static_cast<float>(cols) + box.eps);
    for (int64_t i = 0; i < cols; ++i) scratch.row[i] = x[i] * box.gains[i] * factor;
  } else {
    for (int64_t i = 0; i < cols; ++i) scratch.row[i] = x[i] * factor;
  }
  stack.tiles.spread(scratch.row, scratch.columns);
  scratch.job = jobs_before_ + job;
}

}  // namespace bitmill::gpu
