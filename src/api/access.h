// What lies behind the public handles.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "api/sorted_columns.h"
#include "bitmill/ops.h"
#include "ops/device.h"

#define BITMILL_HIDDEN __attribute__((visibility("hidden")))

namespace bitmill {
namespace detail {

/// Constant i32 arrays on the device, of which the batch of any single sequence is made of slices. They are never
/// rewritten or freed, since a captured graph may go on reading them.
class IndexTables {
 public:
  explicit IndexTables(Device& device) : device_(device) {}

  /// Rows at positions [first, first + rows), with the sequence's pages in order.
  Batch batch(int64_t first, int64_t rows);

 private:
  Device& device_;
  std::mutex mutex_;
  std::vector<Buffer> tables_;
  int64_t size_ = 0;
};

struct ContextState {
  std::unique_ptr<Device> device;
  IndexTables indices{*device};
};

}  // namespace detail

struct BITMILL_HIDDEN Weight::State {
  Context context;
  std::optional<detail::SortedColumns> sorted;
  std::unique_ptr<Weights> weights;
};

struct BITMILL_HIDDEN PagedCache::State {
  Context context;
  std::shared_ptr<void> memory;
  KvCache cache;
};

struct detail::Access {
  static ContextState& state(const Context& context) { return *alive(context.state_); }
  static Device& device(const Context& context) { return *state(context).device; }
  static Stream stream(const Context& context) { return context.stream_; }
  static WeightView view(const Weight& w) { return {alive(w.state_)->weights.get(), w.expert_.value_or(0)}; }
  static const std::optional<SortedColumns>& sorted(const Weight& w) { return alive(w.state_)->sorted; }
  static bool is_one_expert(const Weight& w) { return w.expert_.has_value(); }
  static const PagedCache::State& state(const PagedCache& cache) { return *alive(cache.state_); }

  template <class T>
  static T* alive(const std::shared_ptr<T>& state) {
    if (!state) throw Error(ErrorKind::invalid_argument, "a handle was used after being moved from");
    return state.get();
  }
};

}  // namespace bitmill
