#include "gpu/kernels/portable/row_sweep.h"

#include <bit>
#include <numeric>

#include "base/sizes.h"
#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

constexpr int kSmallBlock = 128;
constexpr int kLargestBlock = 1024;
constexpr int kUsualRuns = 4;
constexpr int kMostValues = 32;  // of a thread: the largest block has 64 registers for each

}  // namespace

int widest_run(std::initializer_list<Tensor> tensors) {
  int64_t run = 8;
  for (const Tensor& t : tensors) {
    if (t) run = std::gcd(run, TensorKind(t).aligned ? std::gcd(t.cols, 16 / size_of(t.dtype)) : 1);
  }
  return static_cast<int>(run);
}

RowShape::RowShape(int64_t row_width, int widest) : width(row_width), run(widest) {
  if (width > INT32_MAX) fail(ErrorKind::unsupported, "a row of {} elements is too long for the GPU", width);
  const int64_t all_runs = width / run;
  const int64_t wanted = std::min<int64_t>(ceil_div(all_runs, kUsualRuns), kLargestBlock);
  threads = static_cast<int>(wanted > kWarpSize ? round_up(wanted, kWarpSize) : std::bit_ceil<uint64_t>(wanted));
  const int64_t needed = ceil_div(all_runs, threads);
  runs = needed * run <= kMostValues && needed <= 2 * kUsualRuns ? static_cast<int>(needed) : std::min(16 / run, 8);
}

BlockShape RowShape::block() const {
  const int size = threads > kWarpSize ? threads : kSmallBlock;
  return {.threads = size, .blocks_per_sm = kLargestBlock / size};
}

Grid RowShape::grid(int64_t rows) const { return {ceil_div(rows, block().threads / threads)}; }

RowSweep::RowSweep(KernelBuilder& k, const RowShape& shape) : k_(&k), shape_(shape) {
  const int rows = k.threads() / shape.threads;
  index_ = rows == 1 ? k.block_index() : k.block_index() * rows + k.thread_index() / shape.threads;
  real_ = rows == 1 ? Bool(true) : index_ < k.scalar<uint32_t>("rows");
}

U32 RowSweep::column(U32 start, int run) const {
  const U32 thread = k_->threads() == shape_.threads ? k_->thread_index() : k_->thread_index() % shape_.threads;
  return start + thread * shape_.run + run * shape_.threads * shape_.run;
}

Bool RowSweep::inside(U32 start, int run) const {
  const bool always = (run + 1) * shape_.threads * shape_.run <= (shape_.width - 1) % shape_.stretch() + 1;
  return always ? real_ : real_ & (column(start, run) < shape_.width);
}

void RowSweep::for_each_stretch(const std::function<void(U32)>& body) const {
  k_->loop(0, shape_.width, shape_.stretch(), body);
}

RowSweep::Values RowSweep::remember(const Values& compute) const {
  if (!shape_.fits_registers()) return compute;
  return [values = compute(0)](U32) { return values; };
}

Vals<float> RowSweep::load(const TensorRef& row, U32 start, float padding, Where where) const {
  Vals<float> values;
  const TensorRef first = row + column(start, 0);
  for (int i = 0; i < shape_.runs; ++i) {
    const auto fetch = [&] { return (first + i * shape_.threads * shape_.run).load(shape_.run, where); };
    for (const F32& v : k_->values_if<float>(inside(start, i), shape_.run, fetch, padding)) values.push_back(v);
  }
  return values;
}

Vals<float> RowSweep::clip(U32 start, Vals<float> values) const {
  for (int i = 0; i < std::ssize(values); ++i) values[i] = select(inside(start, i / shape_.run), values[i], 0.0F);
  return values;
}

void RowSweep::for_each_run(U32 start, const std::function<void(U32, int)>& body) const {
  for (int i = 0; i < shape_.runs; ++i) k_->when(inside(start, i), [&] { body(column(start, i), i * shape_.run); });
}

F32 RowSweep::sum(F32 value) const {
  return shape_.threads > kWarpSize ? block_sum(*k_, value) : warp_sum(value, {shape_.threads});
}

F32 RowSweep::max(F32 value) const {
  return shape_.threads > kWarpSize ? block_max(*k_, value) : warp_max(value, {shape_.threads});
}

}  // namespace bitmill::gpu
