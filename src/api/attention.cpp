// The public attention ops. Plain attention goes through a temporary paged cache, so that there is one set of kernels.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "api/access.h"
#include "base/error.h"
#include "base/sizes.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace bitmill {
namespace {

using detail::Access;

static_assert(PagedCache::kTokensPerPage == kPageTokens);
constexpr int64_t kMostKeys = int64_t{1} << 24;

Attention with_options(Attention op, const AttentionOptions& options) {
  op.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(op.cache.layout.head_dim)));
  op.variant = {options.causal, options.window, options.soft_cap};
  return op;
}

}  // namespace

// A table is 0, 1, 2, ... for positions and pages, followed by 0, 0, 0, 1, 0, 2, ... for `starts`.
Batch detail::IndexTables::batch(int64_t first, int64_t rows) {
  constexpr int64_t kSmallest = 1 << 16;
  const std::scoped_lock lock(mutex_);
  if (first + rows >= size_) {
    const auto size = std::max(kSmallest, static_cast<int64_t>(std::bit_ceil<uint64_t>(first + rows + 1)));
    std::vector<int32_t> values(3 * size);
    for (int32_t i = 0; i < size; ++i) values[i] = values[size + 2 * int64_t{i} + 1] = i;
    Buffer table = device_.allocate(std::ssize(values) * size_of(DType::i32));
    device_.upload(table.get(), values.data(), std::ssize(values) * size_of(DType::i32));
    device_.synchronize({});
    tables_.push_back(std::move(table));
    size_ = size;
  }
  const Tensor all{tables_.back().get(), DType::i32, 1, 3 * size_};
  return {all.col_range(first, rows), all.col_range(size_ + 2 * rows, 2),
          all.col_range(0, ceil_div(first + rows, kPageTokens)), rows == 1 ? 1 : 0};
}

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
               int64_t head_dim, const AttentionOptions& options) {
  if (q.rows == 0 && y.rows == 0 && q.cols > 0) return;
  Device& device = Access::device(context);
  Operands in("attention", device, Addresses::trusted);  // The ops below are validated in full.
  in.input("q", q, {});
  in.input("k", k, {});
  in.input("v", v, {.rows = k.rows, .cols = k.cols});
  in.output("y", y, {.rows = q.rows, .cols = q.cols});
  in.require(head_dim > 0 && k.cols % head_dim == 0, "k has {} columns, which are not whole heads of {}", k.cols,
             head_dim);
  in.require(k.rows <= kMostKeys, "k has {} rows, more than {}", k.rows, kMostKeys);
  in.require(q.rows <= k.rows || (!options.causal && options.window == 0),
             "q has {} rows and k only {}, so causal and window have no meaning", q.rows, k.rows);

  KvCache cache{nullptr, ceil_div(k.rows, kPageTokens), {k.cols / head_dim, head_dim}};
  validate(cache.layout);
  const Buffer pages =
      device.allocate_queued(cache.pages * device.kv_page_bytes(cache.layout), Access::stream(context));
  cache.data = pages.get();
  detail::IndexTables& indices = Access::state(context).indices;
  std::vector<Op> ops{Attention{.k = k, .v = v, .cache = cache, .batch = indices.batch(0, k.rows)}};
  // A query needs a position within the sequence, so those beyond the number of keys take further ops.
  for (int64_t first = 0; first < q.rows; first += k.rows) {
    const int64_t rows = std::min(k.rows, q.rows - first);
    const Attention op{.q = q.row_range(first, rows),
                       .y = y.row_range(first, rows),
                       .cache = cache,
                       .batch = indices.batch(k.rows - rows, rows)};
    ops.emplace_back(with_options(op, options));
  }
  device.run(ops, Access::stream(context));
}

PagedCache::PagedCache(const Context& context, int64_t pages, int64_t kv_heads, int64_t head_dim,
                       const PagedCacheOptions& options) {
  const KvLayout layout{kv_heads, head_dim, options.int8 ? KvType::int8 : KvType::f16};
  validate(layout);
  if (pages < 1) fail(ErrorKind::invalid_argument, "attention: a cache needs at least one page, not {}", pages);
  const std::shared_ptr<void> memory =
      context.allocate(checked_mul(pages, Access::device(context).kv_page_bytes(layout)));
  state_ = std::make_shared<State>(State{context, memory, {memory.get(), pages, layout}});
}

void paged_attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                     const PagedCache& cache, const PagedBatch& batch, const AttentionOptions& options) {
  Device& device = Access::device(context);
  const auto& state = Access::state(cache);
  if (&Access::device(state.context) != &device) {
    fail(ErrorKind::invalid_argument, "attention: the cache was made with another context");
  }
  const int64_t sequences = batch.page_table.rows;
  const Batch rows{batch.positions, batch.starts, batch.page_table, sequences == batch.positions.cols ? sequences : 0};
  const Op op = with_options({q, k, v, y, state.cache, rows}, options);
  device.run({&op, 1}, Access::stream(context));
}

}  // namespace bitmill
