#include "backends/gpu/miss_worker.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <utility>

namespace bitmill::gpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The watcher spins through the gaps between steps, and then looks less and less often.
constexpr auto kSpinTime = 30ms;
constexpr auto kLongestNap = 5ms;

constexpr auto kRetryTime = 250ms;

}  // namespace

MissWorker::MissWorker(Runtime& runtime, int threads, std::optional<float> fixed_share)
    : runtime_(runtime),
      memory_(runtime.allocate_host_visible(sizeof(Mailbox))),
      fixed_share_(fixed_share),
      pool_(threads),
      scratch_(threads) {
  for (Scratch& scratch : scratch_) {  // so that answering allocates nothing
    scratch.row.reserve(Mailbox::kMostCols);
    scratch.spread.reserve(Mailbox::kMostCols / 3);  // a line for each four columns, and their sums
  }
  watcher_ = std::thread([this] { watch(); });
}

MissWorker::~MissWorker() {
  stopped_ = true;
  watcher_.join();
}

HostStack MissWorker::adopt(const Segment& segment) {
  const Matrix& matrix = segment.matrix;
  for (ExpertKind& kind : kinds_) {
    if (kind.layout == *segment.tiles && kind.rows == matrix.rows && kind.cols == matrix.cols) return {segment, &kind};
  }
  ExpertKind kind{
      *segment.tiles, matrix.rows, matrix.cols, {*segment.tiles, matrix.cols}, runtime_.allocate_host_visible(4)};
  *kind.share() = fixed_share_.value_or(MissSplit::kEven);
  const std::scoped_lock lock(mutex_);
  return {segment, &kinds_.emplace_back(std::move(kind))};
}

void MissWorker::watch() {
  Mailbox& box = *mailbox();
  for (Clock::time_point last = Clock::now(), retried = last; !stopped_;) {
    const uint32_t posted = __atomic_load_n(&box.posted, __ATOMIC_ACQUIRE);
    const Clock::time_point now = Clock::now();
    if (posted == box.done) {
      if (!fixed_share_ && now - retried > kRetryTime) {
        try_idle_kinds_again();
        retried = now;
      }
      if (now - last > kSpinTime)
        std::this_thread::sleep_for(std::min<Clock::duration>((now - last) / 256, kLongestNap));
      continue;
    }
    const HostStack* stack = nullptr;
    std::memcpy(static_cast<void*>(&stack), box.stack, sizeof box.stack);
    answer(*stack);
    last = Clock::now();
    ExpertKind& kind = *stack->kind;
    const auto bytes = static_cast<double>(box.jobs * stack->segment.expert_tile_bytes());
    const double speed = bytes / std::max(std::chrono::duration<double>(last - now).count(), 1e-9);
    if (!fixed_share_) *kind.share() = kind.split.after_post(*kind.share(), box.jobs, speed, link_speed_);
    kind.has_posted = true;
    __atomic_store_n(&box.done, posted, __ATOMIC_RELEASE);
  }
}

// A CPU that was busy for a while has a share too small for any post, and only a post can show that it is free again.
void MissWorker::try_idle_kinds_again() {
  const std::scoped_lock lock(mutex_);
  for (ExpertKind& kind : kinds_) {
    if (!std::exchange(kind.has_posted, false)) *kind.share() = std::max(*kind.share(), MissSplit::kEven);
  }
}

void MissWorker::answer(const HostStack& stack) {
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
    stack.kind->tiles.multiply(tiles, scratch.spread.data(), &box.sums[job][row * kTileRows]);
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
  stack.kind->tiles.spread(scratch.row, scratch.spread);
  scratch.job = jobs_before_ + job;
}

}  // namespace bitmill::gpu
