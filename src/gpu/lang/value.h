// Typed values and variables. Arithmetic on them records instructions. A C++ number converts to a constant of the
// same kind, integer or float; nothing else converts without being asked.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <source_location>
#include <type_traits>
#include <vector>

#include "base/sizes.h"
#include "gpu/lang/recorder.h"

namespace bitmill::gpu {

using Where = std::source_location;

/// Two f16 in one register.
struct HalfPair {
  uint32_t bits;
};

template <class T>
constexpr ir::Type kTypeOf = std::is_same_v<T, bool>       ? ir::Type::pred
                             : std::is_same_v<T, int32_t>  ? ir::Type::s32
                             : std::is_same_v<T, uint64_t> ? ir::Type::u64
                             : std::is_same_v<T, float>    ? ir::Type::f32
                             : std::is_same_v<T, HalfPair> ? ir::Type::f16x2
                                                           : ir::Type::u32;

template <class T>
class Val;
using Bool = Val<bool>;
using U32 = Val<uint32_t>;
using S32 = Val<int32_t>;
using U64 = Val<uint64_t>;
using F32 = Val<float>;
using F16x2 = Val<HalfPair>;

/// Records a pure op.
template <class Result, class... Sources>
Val<Result> record(ir::Op op, const Val<Sources>&... sources) {
  Recorder* recorder = nullptr;
  ((recorder = recorder != nullptr ? recorder : sources.recorder()), ...);
  return {recorder, Recorder::pure(recorder, op, kTypeOf<Result>, {sources.raw()...})};
}

/// An immutable value, usable in the scope that made it. The default is zero.
template <class T>
class Val {
 public:
  Val() = default;
  Val(Recorder* recorder, ir::Value raw) : recorder_(recorder), raw_(raw) {}

  template <class Number>
    requires(std::is_integral_v<T> && std::is_integral_v<Number> &&
             std::is_same_v<T, bool> == std::is_same_v<Number, bool>) ||
            (!std::is_integral_v<T> && std::is_same_v<T, Number>)
  Val(Number number) {
    if constexpr (sizeof(T) == 4) {
      raw_.bits = std::bit_cast<uint32_t>(static_cast<T>(number));
    } else {
      raw_.bits = static_cast<uint64_t>(number);
    }
  }

  [[nodiscard]] Recorder* recorder() const { return recorder_; }
  [[nodiscard]] const ir::Value& raw() const { return raw_; }

  friend Val operator+(Val a, Val b) { return record<T>(ir::Op::add, a, b); }
  friend Val operator-(Val a, Val b) { return record<T>(ir::Op::sub, a, b); }
  friend Val operator*(Val a, Val b) { return record<T>(ir::Op::mul, a, b); }
  friend Val operator/(Val a, Val b) { return record<T>(ir::Op::div, a, b); }
  friend Val operator%(Val a, Val b) { return record<T>(ir::Op::rem, a, b); }
  friend Val operator&(Val a, Val b) { return record<T>(ir::Op::bit_and, a, b); }
  friend Val operator|(Val a, Val b) { return record<T>(ir::Op::bit_or, a, b); }
  friend Val operator^(Val a, Val b) { return record<T>(ir::Op::bit_xor, a, b); }
  friend Val operator<<(Val a, U32 b) { return record<T>(ir::Op::shl, a, b); }
  friend Val operator>>(Val a, U32 b) { return record<T>(ir::Op::shr, a, b); }
  friend Val operator-(Val a) { return record<T>(ir::Op::neg, a); }
  friend Val operator~(Val a) { return record<T>(ir::Op::bit_not, a); }
  friend Bool operator==(Val a, Val b) { return record<bool>(ir::Op::equal, a, b); }
  friend Bool operator!=(Val a, Val b) { return record<bool>(ir::Op::not_equal, a, b); }
  friend Bool operator<(Val a, Val b) { return record<bool>(ir::Op::less, a, b); }
  friend Bool operator<=(Val a, Val b) { return record<bool>(ir::Op::less_equal, a, b); }
  friend Bool operator>(Val a, Val b) { return b < a; }
  friend Bool operator>=(Val a, Val b) { return b <= a; }
  friend Val min(Val a, Val b) { return record<T>(ir::Op::min, a, b); }
  friend Val max(Val a, Val b) { return record<T>(ir::Op::max, a, b); }
  friend Val abs(Val a) { return record<T>(ir::Op::abs, a); }
  friend Val fma(Val a, Val b, Val c) { return c.raw_ == Val().raw_ ? a * b : record<T>(ir::Op::fma, a, b, c); }
  friend Val select(Bool condition, Val a, Val b) { return record<T>(ir::Op::select, condition, a, b); }

 private:
  Recorder* recorder_ = nullptr;  // may be null for a constant
  ir::Value raw_{kTypeOf<T>};
};

inline Bool operator!(Bool a) { return ~a; }

template <class T>
using Vals = std::vector<Val<T>>;

template <class To, class From>
Val<To> convert(Val<From> v) {
  return record<To>(ir::Op::convert, v);
}

template <class To, class From>
Val<To> bitcast(Val<From> v) {
  return record<To>(ir::Op::bitcast, v);
}

inline U64 mul_wide(U32 a, U32 b) { return record<uint64_t>(ir::Op::mul_wide, a, b); }
/// Nibble i of `selector` picks byte i of the result from the eight bytes of (low, high).
inline U32 permute(U32 low, U32 high, U32 selector) { return record<uint32_t>(ir::Op::permute, low, high, selector); }
inline U32 count_bits(U32 v) { return record<uint32_t>(ir::Op::count_bits, v); }
inline U32 count_leading_zeros(U32 v) { return record<uint32_t>(ir::Op::count_leading_zeros, v); }
using bitmill::ceil_div;  // which the overload below would hide
inline U32 ceil_div(U32 v, U32 step) { return (v + (step - 1)) / step; }

inline F32 round(F32 v) { return record<float>(ir::Op::round, v); }
inline F32 exp2(F32 v) { return record<float>(ir::Op::exp2, v); }
inline F32 log2(F32 v) { return record<float>(ir::Op::log2, v); }
inline F32 reciprocal(F32 v) { return record<float>(ir::Op::reciprocal, v); }
inline F32 rsqrt(F32 v) { return record<float>(ir::Op::rsqrt, v); }
inline F32 sqrt(F32 v) { return record<float>(ir::Op::sqrt, v); }
/// Accurate only within about pi of zero.
inline F32 sin(F32 v) { return record<float>(ir::Op::sin, v); }
inline F32 cos(F32 v) { return record<float>(ir::Op::cos, v); }

inline F16x2 pack_f16(F32 low, F32 high) { return record<HalfPair>(ir::Op::pack_f16, low, high); }
inline U32 pack_bf16(F32 low, F32 high) { return record<uint32_t>(ir::Op::pack_bf16, low, high); }
/// In the low 16 bits. For Hopper alone.
inline U32 pack_e4m3(F32 low, F32 high) { return record<uint32_t>(ir::Op::pack_e4m3, low, high); }
inline F32 unpack_bf16(U32 pair, int half) { return bitcast<float>(half == 0 ? pair << 16 : pair & 0xFFFF0000U); }
inline F32 unpack_f16(U32 pair, int half) {
  Recorder* recorder = pair.recorder();
  return {recorder, Recorder::pure(recorder, ir::Op::unpack_f16, ir::Type::f32, {bitcast<HalfPair>(pair).raw()}, half)};
}

/// A mutable variable, from `KernelBuilder::variable`. `*v` is its value now. Copies name the same variable.
template <class T>
class Var {
 public:
  Var(Recorder& recorder, Val<T> initial) : recorder_(&recorder), raw_(recorder.new_register(kTypeOf<T>)) {
    set(initial);
  }

  Val<T> operator*() const { return {recorder_, recorder_->produce({ir::Op::read, {}, {raw_}}, raw_.type, 1)[0]}; }
  void set(Val<T> value) const { recorder_->append({ir::Op::assign, {raw_}, {value.raw()}}); }
  void add(Val<T> value) const { set(**this + value); }

  [[nodiscard]] const ir::Value& raw() const { return raw_; }

 private:
  Recorder* recorder_;
  ir::Value raw_;
};

template <class T>
using Vars = std::vector<Var<T>>;

template <class T>
Vals<T> read(const Vars<T>& variables) {
  Vals<T> values;
  for (const Var<T>& v : variables) values.push_back(*v);
  return values;
}

template <class T>
void assign(const Vars<T>& variables, const Vals<T>& values) {
  for (size_t i = 0; i < variables.size(); ++i) variables[i].set(values.at(i));
}

template <class Item>
std::vector<Item> slice(const std::vector<Item>& items, int first, int count) {
  return {items.begin() + first, items.begin() + first + count};
}

template <class T>
Vals<T> typed(Recorder* recorder, const std::vector<ir::Value>& raw) {
  Vals<T> values;
  for (const ir::Value& v : raw) values.emplace_back(recorder, v);
  return values;
}

}  // namespace bitmill::gpu
