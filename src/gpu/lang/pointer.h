// Pointers into global and shared memory. A pointer keeps its constant offset apart from its register, because ptxas
// folds an offset into an instruction only when it is handed one.
#pragma once

#include <algorithm>

#include "gpu/lang/value.h"

namespace bitmill::gpu {

/// The untyped part of a pointer.
struct Address {
  Recorder* recorder = nullptr;
  ir::Value base;  // u64 in global memory, u32 in shared
  int64_t offset = 0;
  ir::Cache cache = ir::Cache::normal;

  [[nodiscard]] Address advanced(U32 index, int element_bytes) const;
  [[nodiscard]] Address advanced(U64 index, int element_bytes) const;
  /// With the offset added in.
  [[nodiscard]] ir::Value value() const;

  [[nodiscard]] std::vector<ir::Value> load(ir::Type type, int element_bytes, int count, Where where) const;
  void store(const std::vector<ir::Value>& values, int element_bytes, Where where) const;
};

/// T is uint8_t, uint16_t, uint32_t, int32_t or float. Narrow elements load as U32. Offsets count elements.
template <class T>
class Ptr {
 public:
  using Register = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

  Ptr() = default;
  explicit Ptr(Address address) : address_(address) {}

  template <std::integral Number>
  Ptr operator+(Number index) const {
    return *this + U64(index);
  }
  Ptr operator+(U32 index) const { return Ptr(address_.advanced(index, sizeof(T))); }
  Ptr operator+(U64 index) const { return Ptr(address_.advanced(index, sizeof(T))); }

  template <class Other>
  [[nodiscard]] Ptr<Other> as() const {
    return Ptr<Other>(address_);
  }
  [[nodiscard]] Ptr with(ir::Cache cache) const {
    return Ptr({address_.recorder, address_.base, address_.offset, cache});
  }

  [[nodiscard]] Val<Register> load(Where where = Where::current()) const { return load(1, where)[0]; }
  /// Uses the widest accesses that divide `count`, up to 16 bytes, and needs their alignment.
  [[nodiscard]] Vals<Register> load(int count, Where where = Where::current()) const {
    return typed<Register>(address_.recorder, address_.load(kTypeOf<Register>, sizeof(T), count, where));
  }

  void store(Val<Register> value, Where where = Where::current()) const {
    address_.store({value.raw()}, sizeof(T), where);
  }
  void store(const Vals<Register>& values, Where where = Where::current()) const {
    std::vector<ir::Value> raw;
    for (const auto& v : values) raw.push_back(v.raw());
    address_.store(raw, sizeof(T), where);
  }

  /// Returns the old value. Through a coherent pointer it also orders the accesses around it.
  Val<T> atomic_add(Val<T> value, Where where = Where::current()) const {  // NOLINT(modernize-use-nodiscard)
    const auto mode = static_cast<uint8_t>(address_.cache);
    const ir::Inst inst{ir::Op::atomic_add, {}, {address_.base, value.raw()}, address_.offset, 0, mode, 4, where};
    return {address_.recorder, address_.recorder->produce(inst, kTypeOf<T>, 1)[0]};
  }

  [[nodiscard]] const Address& address() const { return address_; }

 private:
  Address address_;
};

using Bytes = Ptr<uint8_t>;

}  // namespace bitmill::gpu
