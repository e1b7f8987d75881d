// Writes GPU kernels in C++, with no CUDA toolkit. A kernel is a function that makes a Builder, computes with its
// values, and returns `finish()`. It describes one thread. Control flow takes lambdas; an ordinary C++ loop unrolls.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "bitmill/context.h"
#include "bitmill/kernel_values.h"

namespace bitmill::kernel {

/// In blocks. y is at most 65,535.
struct Grid {
  int64_t x = 1;
  int64_t y = 1;
};

/// An address in the device's memory for a `global`, or a number for a `scalar`.
struct Argument {
  std::string name;
  std::variant<const void*, int64_t, float> value;
};

/// Immutable, and safe to use from several threads. Copies share it.
class BITMILL_API Kernel {
 public:
  /// A whole module, which any card from Ampere on can run. It is for reading: the text changes between versions.
  [[nodiscard]] std::string ptx() const;

  /// Queues it in the stream of a `cuda` context, or runs it in the checker for `sim` and `sim:rtx`, where a race or a
  /// stray access throws. The first launch on a device compiles it, and keeps that device open while the kernel lives.
  void launch(const Context& context, Grid grid, const std::vector<Argument>& arguments) const;

 private:
  friend class Builder;
  struct State;
  explicit Kernel(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

/// For one thread at a time. A mistake throws `Error`, at the latest from `finish`.
class BITMILL_API Builder {
 public:
  using Body = std::function<void()>;

  /// A block has `threads`, a multiple of 32 up to 1,024. Names, here and below, are C identifiers.
  Builder(std::string_view name, int threads);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  // Parameters are declared by use, and matched with a launch's arguments by name.
  template <detail::Number T>
  Value<T> scalar(std::string_view name) {
    return detail::Access::make<Value<T>>(parameter(name, detail::kType<T>, false));
  }
  template <class T>
  Pointer<T> global(std::string_view name) {
    return detail::Access::make<Pointer<T>>(parameter(name, detail::Type::u64, true));
  }

  /// Aligned to 16 bytes, and not initialised. A block may have 99 KB in all.
  template <class T>
  Pointer<T> shared(int count) {
    return detail::Access::make<Pointer<T>>(shared_bytes(int64_t{count} * int64_t{sizeof(T)}));
  }

  template <class T>
  Variable<T> variable(const Value<T>& initial = {}) {
    const detail::Term self{recording_};
    return detail::Access::make<Variable<T>>(
        detail::Term::apply(detail::Op::variable, detail::kType<T>, {detail::Access::term(initial), self}));
  }

  U32 thread_index();
  /// Axis 0 is the grid's x, and 1 its y.
  U32 block_index(int axis = 0);
  U32 block_count(int axis = 0);

  void when(const Bool& condition, const Body& then, const Body& otherwise = {});
  /// for (i = begin; i < end; i += step)
  void loop(const U32& begin, const U32& end, const U32& step, const std::function<void(U32)>& body);
  /// Runs `body` at least once, and again while it returns true.
  void repeat(const std::function<Bool()>& body);

  // Every thread of the warp, or of the block, must come. Their earlier accesses are then seen by all of them.
  void sync_warp(Where where = Where::current());
  void sync_block(Where where = Where::current());

  /// After this, the builder and its values cannot be used.
  Kernel finish();

 private:
  detail::Term parameter(std::string_view name, detail::Type type, bool is_pointer);
  detail::Term shared_bytes(int64_t bytes);

  std::shared_ptr<detail::Recording> recording_;
};

}  // namespace bitmill::kernel
