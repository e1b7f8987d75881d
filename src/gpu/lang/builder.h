// A kernel is a C++ function that makes a KernelBuilder, computes with its values, and returns `finish()`.
// Control flow takes lambdas and is recorded; an ordinary C++ loop unrolls.
#pragma once

#include <functional>
#include <string>

#include "gpu/lang/pointer.h"

namespace bitmill::gpu {

using Kernel = ir::Kernel;

struct BlockShape {
  int threads = 0;
  int blocks_per_sm = 1;  // caps the registers so that this many blocks fit
};

class KernelBuilder {
 public:
  using Body = std::function<void()>;

  KernelBuilder(std::string name, const Target& target, BlockShape shape);
  KernelBuilder(const KernelBuilder&) = delete;
  KernelBuilder& operator=(const KernelBuilder&) = delete;

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] int threads() const { return shape_.threads; }
  [[nodiscard]] int warps() const { return shape_.threads / kWarpSize; }

  // Parameters are declared by use, and matched with a launch's arguments by name.
  template <class T>
  Val<T> scalar(const std::string& name) {
    return {&recorder_, parameter(name, kTypeOf<T>)};
  }
  template <class T>
  Ptr<T> global(const std::string& name) {
    return Ptr<T>({&recorder_, parameter(name, ir::Type::u64)});
  }
  /// Memory that no kernel of the same program writes, which may be read before `await_previous_kernel`.
  template <class T>
  Ptr<T> constant(const std::string& name) {
    return global<T>(name).with(ir::Cache::constant);
  }

  template <class T>
  Ptr<T> shared(int count, int alignment = 16) {
    return Ptr<T>(allocate_shared(count * static_cast<int>(sizeof(T)), alignment));
  }
  [[nodiscard]] int shared_bytes() { return recorder_.kernel().shared_bytes; }

  template <class T>
  Var<T> variable(Val<T> initial = {}) {
    return {recorder_, initial};
  }
  template <class T>
  Vars<T> variables(int count, Val<T> initial = {}) {
    Vars<T> all;
    for (int i = 0; i < count; ++i) all.emplace_back(recorder_, initial);
    return all;
  }

  U32 thread_index() { return special(ir::Op::thread_index); }
  U32 block_index(int axis = 0) { return special(ir::Op::block_index, axis); }
  U32 block_count(int axis = 0) { return special(ir::Op::block_count, axis); }
  U32 lane() { return thread_index() % kWarpSize; }
  [[nodiscard]] U32 warp() const { return warp_; }

  void when(Bool condition, const Body& then, const Body& otherwise = {});
  /// Runs `body` at least once, and again while it returns true.
  void repeat(const std::function<Bool()>& body);
  /// for (i = begin; i < end; i += step)
  void loop(U32 begin, U32 end, U32 step, const std::function<void(U32)>& body);
  void loop(U32 count, const std::function<void(U32)>& body) { loop(0, count, 1, body); }
  /// What `compute` returns where `condition` holds; elsewhere it does not run, and every value is `otherwise`.
  template <class T>
  Vals<T> values_if(Bool condition, int count, const std::function<Vals<T>()>& compute, Val<T> otherwise = {}) {
    if (condition.raw().is_constant()) return condition.raw().bits != 0 ? compute() : Vals<T>(count, otherwise);
    const Vars<T> results = variables<T>(count, otherwise);
    when(condition, [&] { assign(results, compute()); });
    return read(results);
  }

  void sync_warp(Where where = Where::current()) { effect(ir::Op::sync_warp, {}, 0, where); }
  void sync_block(Where where = Where::current()) { sync_threads(0, threads(), where); }
  /// Among `count` threads, in whole warps, that name the same barrier, 1 to 15.
  void sync_threads(U32 barrier, int count, Where where = Where::current()) {
    effect(ir::Op::barrier, {barrier.raw(), U32(count).raw()}, 0, where);
  }
  void fence(Where where = Where::current()) { effect(ir::Op::fence, {}, 0, where); }

  /// Lets the next kernel start beside this one. Until `await_previous_kernel`, a kernel may read only constant
  /// memory and write only shared memory. The first block must wait, or the next kernel could overtake the previous
  /// one. After a kernel that releases only once it has waited, what earlier ones wrote may be read early too.
  void release_next_kernel(Where where = Where::current()) { effect(ir::Op::release_next_kernel, {}, 0, where); }
  void await_previous_kernel(Where where = Where::current()) { effect(ir::Op::await_previous_kernel, {}, 0, where); }

  void effect(ir::Op op, std::vector<ir::Value> src, int64_t imm, Where where) {
    recorder_.append({.op = op, .src = std::move(src), .imm = imm, .where = where});
  }
  Recorder& recorder() { return recorder_; }

  Kernel finish();

 private:
  ir::Value parameter(const std::string& name, ir::Type type);
  Address allocate_shared(int bytes, int alignment);
  U32 special(ir::Op op, int axis = 0) { return {&recorder_, Recorder::pure(&recorder_, op, ir::Type::u32, {}, axis)}; }

  Target target_;
  BlockShape shape_;
  Recorder recorder_;
  U32 warp_;
};

}  // namespace bitmill::gpu
