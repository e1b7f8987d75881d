#include "python/native/call.h"

#include "base/error.h"
#include "python/native/unlocked.h"

namespace bitmill::python {
namespace {

/// Calls `copy(packed, strided, bytes)` for each contiguous run of `host`.
template <class Copy>
void for_each_run(const Tensor& host, void* packed, const Copy& copy) {
  const int64_t step = host.stride == host.cols ? host.rows : 1;
  const int64_t row_bytes = host.cols * size_of(host.dtype);
  for (int64_t row = 0; row < host.rows; row += step) {
    copy(static_cast<std::byte*>(packed) + row * row_bytes, host.row_range(row, step).data, step * row_bytes);
  }
}

}  // namespace

Tensor Call::operand(const char* name, nb::handle array, Row row, bool written) {
  if (array.is_none()) return {};
  const bool first = borrowed_.empty();
  const dl::Exchange* exchange = exchange_of(array);
  if (first) exchange_ = exchange;
  if (exchange != exchange_) exchange = nullptr;
  const Borrowed& borrowed = borrowed_.emplace_back(op_, name, array, exchange, stream_);

  const int place = borrowed.place();
  if (device_ == nullptr) device_ = &device_at(place);
  if (place != device_->place) {
    fail(ErrorKind::invalid_argument, "{}: {} is on {}, but the op runs on {}; move arrays and weights to one device",
         op_, name, name_of_place(place), device_->name);
  }
  if (written && borrowed.is_read_only()) fail(ErrorKind::invalid_argument, "{}: {} is read-only", op_, name);
  if (place == kOnHost || exchange == nullptr) {
    must_wait_ = true;
  } else if (first && exchange->current_stream(dl::kCuda, place, &stream_) != 0) {
    throw nb::python_error();
  }
  const Tensor tensor = borrowed.tensor(row);
  return device_->staged && tensor.rows * tensor.cols > 0 ? stage(tensor, written) : tensor;
}

Tensor Call::stage(const Tensor& host, bool written) {
  const Context& context = device_->context;
  const std::shared_ptr<void> copy = context.allocate(host.rows * host.cols * size_of(host.dtype));
  // An output goes in too, since an op may add to it.
  for_each_run(host, copy.get(), [&](void* to, const void* from, int64_t bytes) { context.upload(to, from, bytes); });
  staged_.push_back({host, copy, written});
  return {copy.get(), host.dtype, host.rows, host.cols};
}

void Call::run(const std::function<void(const Context&)>& op) {
  if (borrowed_.empty()) throw nb::type_error(fmt::format("{}: an array is needed, not None", op_).c_str());
  const Unlocked unlocked;
  const Context context = device_->context.on_stream(stream_);
  op(context);
  if (must_wait_) context.synchronize();
  for (const Staged& staged : staged_) {
    if (!staged.written) continue;
    for_each_run(staged.host, staged.copy.get(),
                 [&](const void* from, void* to, int64_t bytes) { context.download(to, from, bytes); });
  }
}

}  // namespace bitmill::python
