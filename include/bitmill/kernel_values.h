// The values and pointers of the kernel language; include "bitmill/kernel.h". Computing with them records instructions.
// A C++ number converts to a constant of its own kind, integer or float. Nothing else converts without being asked.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <source_location>
#include <type_traits>
#include <utility>

#include "bitmill/error.h"

namespace bitmill::kernel {

/// The checker names the C++ line that recorded an access or a barrier.
using Where = std::source_location;

/// Not part of the API, and changed at will: how the templates below reach the library.
namespace detail {

enum class Type : uint8_t { boolean, u32, s32, u64, f32 };
// clang-format off
enum class Op : uint8_t {
  add, sub, mul, div, rem, min, max, fma, neg, abs, bit_and, bit_or, bit_xor, bit_not, shl, shr,
  equal, not_equal, less, less_equal, select, convert, bitcast, exp2, log2, sqrt, rsqrt,
  to_f16, to_bf16, from_f16, from_bf16, shuffle, shuffle_xor, warp_sum, warp_max,
  variable, read, assign, advance, load, store, atomic_add,
};
// clang-format on

struct Recording;

/// A constant, a register, or a pointer: a register with `bits` as its offset.
struct BITMILL_API Term {
  std::shared_ptr<Recording> recording;
  Type type{};
  int32_t reg = -1;
  uint64_t bits = 0;

  static Term apply(Op op, Type result, std::initializer_list<Term> from, int size = 0, Where where = {});
};

template <class T, class... Any>
concept OneOf = (std::same_as<T, Any> || ...);
template <class T>
concept Number = OneOf<T, uint32_t, int32_t, uint64_t, float>;
template <class T>
concept Word = OneOf<T, uint32_t, int32_t, float>;

template <class T>
constexpr Type kType = std::same_as<T, bool>       ? Type::boolean
                       : std::same_as<T, uint32_t> ? Type::u32
                       : std::same_as<T, int32_t>  ? Type::s32
                       : std::same_as<T, uint64_t> ? Type::u64
                                                   : Type::f32;

}  // namespace detail

template <class T>
  requires detail::Number<T> || std::same_as<T, bool>
class Value;
using Bool = Value<bool>;
using U32 = Value<uint32_t>;
using S32 = Value<int32_t>;
using U64 = Value<uint64_t>;
using F32 = Value<float>;

namespace detail {

struct Access {
  template <class Handle>
  static Handle make(Term term) {
    return Handle(std::move(term));
  }
  template <class Handle>
  static const Term& term(const Handle& handle) {
    return handle.term_;
  }
};

template <class Handle, class Result, class... From>
Handle apply_at(Where where, Op op, int size, const From&... from) {
  return Access::make<Handle>(Term::apply(op, kType<Result>, {Access::term(from)...}, size, where));
}
template <class Result, class... From>
Value<Result> apply(Op op, const From&... from) {
  return apply_at<Value<Result>, Result>({}, op, 0, from...);
}

}  // namespace detail

/// What one thread holds. It is immutable, and usable within the `when` or loop that made it. The default is zero.
/// Bool has only `! & | ^`, and F32 no bitwise operators. Work out in C++ what involves only constants.
template <class T>
  requires detail::Number<T> || std::same_as<T, bool>
class Value {
  using Op = detail::Op;

 public:
  Value() = default;
  template <class Number>
    requires std::same_as<Number, T> ||
             (detail::OneOf<T, uint32_t, int32_t, uint64_t> && std::integral<Number> && !std::same_as<Number, bool>)
  Value(Number number) {
    if constexpr (sizeof(T) == 4) {
      term_.bits = std::bit_cast<uint32_t>(static_cast<T>(number));
    } else {
      term_.bits = static_cast<uint64_t>(number);
    }
  }

  friend Value operator+(const Value& a, const Value& b) { return detail::apply<T>(Op::add, a, b); }
  friend Value operator-(const Value& a, const Value& b) { return detail::apply<T>(Op::sub, a, b); }
  friend Value operator*(const Value& a, const Value& b) { return detail::apply<T>(Op::mul, a, b); }
  friend Value operator/(const Value& a, const Value& b) { return detail::apply<T>(Op::div, a, b); }
  friend Value operator%(const Value& a, const Value& b) { return detail::apply<T>(Op::rem, a, b); }
  friend Value operator&(const Value& a, const Value& b) { return detail::apply<T>(Op::bit_and, a, b); }
  friend Value operator|(const Value& a, const Value& b) { return detail::apply<T>(Op::bit_or, a, b); }
  friend Value operator^(const Value& a, const Value& b) { return detail::apply<T>(Op::bit_xor, a, b); }
  friend Value operator<<(const Value& a, const U32& b) { return detail::apply<T>(Op::shl, a, b); }
  friend Value operator>>(const Value& a, const U32& b) { return detail::apply<T>(Op::shr, a, b); }
  friend Value operator-(const Value& a) { return detail::apply<T>(Op::neg, a); }
  friend Value operator~(const Value& a) { return detail::apply<T>(Op::bit_not, a); }
  friend Bool operator==(const Value& a, const Value& b) { return detail::apply<bool>(Op::equal, a, b); }
  friend Bool operator!=(const Value& a, const Value& b) { return detail::apply<bool>(Op::not_equal, a, b); }
  friend Bool operator<(const Value& a, const Value& b) { return detail::apply<bool>(Op::less, a, b); }
  friend Bool operator<=(const Value& a, const Value& b) { return detail::apply<bool>(Op::less_equal, a, b); }
  friend Bool operator>(const Value& a, const Value& b) { return b < a; }
  friend Bool operator>=(const Value& a, const Value& b) { return b <= a; }
  friend Value min(const Value& a, const Value& b) { return detail::apply<T>(Op::min, a, b); }
  friend Value max(const Value& a, const Value& b) { return detail::apply<T>(Op::max, a, b); }
  friend Value abs(const Value& a) { return detail::apply<T>(Op::abs, a); }
  friend Value fma(const Value& a, const Value& b, const Value& c) { return detail::apply<T>(Op::fma, a, b, c); }
  friend Value select(const Bool& holds, const Value& a, const Value& b) {
    return detail::apply<T>(Op::select, holds, a, b);
  }

 private:
  friend struct detail::Access;
  explicit Value(detail::Term term) : term_(std::move(term)) {}
  detail::Term term_{nullptr, detail::kType<T>};
};

inline Bool operator!(const Bool& a) { return ~a; }

/// A float becomes the nearest integer, ties to even, and saturates.
template <detail::Number To, detail::Number From>
Value<To> convert(const Value<From>& v) {
  return detail::apply<To>(detail::Op::convert, v);
}
template <detail::Word To, detail::Word From>
Value<To> bitcast(const Value<From>& v) {
  return detail::apply<To>(detail::Op::bitcast, v);
}

// The hardware's approximations, which take subnormal numbers as zero.
inline F32 exp2(const F32& v) { return detail::apply<float>(detail::Op::exp2, v); }
inline F32 log2(const F32& v) { return detail::apply<float>(detail::Op::log2, v); }
inline F32 sqrt(const F32& v) { return detail::apply<float>(detail::Op::sqrt, v); }
inline F32 rsqrt(const F32& v) { return detail::apply<float>(detail::Op::rsqrt, v); }

// A 16-bit float is the low half of a U32, as a `Pointer<uint16_t>` loads and stores it.
inline U32 to_f16(const F32& v) { return detail::apply<uint32_t>(detail::Op::to_f16, v); }
inline U32 to_bf16(const F32& v) { return detail::apply<uint32_t>(detail::Op::to_bf16, v); }
inline F32 from_f16(const U32& bits) { return detail::apply<float>(detail::Op::from_f16, bits); }
inline F32 from_bf16(const U32& bits) { return detail::apply<float>(detail::Op::from_bf16, bits); }

/// The value of lane `source`. All 32 lanes of a warp must reach this and the next three together.
template <detail::Word T>
Value<T> shuffle(const Value<T>& v, const U32& source, Where where = Where::current()) {
  return detail::apply_at<Value<T>, T>(where, detail::Op::shuffle, 0, v, source);
}
/// The value of lane `lane ^ mask`.
template <detail::Word T>
Value<T> shuffle_xor(const Value<T>& v, const U32& mask, Where where = Where::current()) {
  return detail::apply_at<Value<T>, T>(where, detail::Op::shuffle_xor, 0, v, mask);
}
template <detail::Word T>
Value<T> warp_sum(const Value<T>& v, Where where = Where::current()) {
  return detail::apply_at<Value<T>, T>(where, detail::Op::warp_sum, 0, v);
}
template <detail::Word T>
Value<T> warp_max(const Value<T>& v, Where where = Where::current()) {
  return detail::apply_at<Value<T>, T>(where, detail::Op::warp_max, 0, v);
}

/// From `Builder::variable`. `*v` is its value now. Copies name the same variable.
template <class T>
class Variable {
 public:
  Value<T> operator*() const { return detail::apply<T>(detail::Op::read, *this); }
  void set(const Value<T>& value) const { detail::apply<T>(detail::Op::assign, *this, value); }

 private:
  friend struct detail::Access;
  explicit Variable(detail::Term term) : term_(std::move(term)) {}
  detail::Term term_;
};

/// Into global or shared memory. Offsets count elements. Narrow elements load and store as a U32.
template <class T>
  requires detail::Word<T> || detail::OneOf<T, uint8_t, uint16_t>
class Pointer {
  using Op = detail::Op;
  using Held = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

 public:
  template <std::integral Number>
  Pointer operator+(Number offset) const {
    return *this + U64(offset);
  }
  template <detail::OneOf<uint32_t, uint64_t> Number>
  Pointer operator+(const Value<Number>& offset) const {
    return detail::apply_at<Pointer, uint64_t>({}, Op::advance, sizeof(T), *this, offset);
  }
  template <class Other>
  [[nodiscard]] Pointer<Other> as() const {
    return detail::Access::make<Pointer<Other>>(term_);
  }

  [[nodiscard]] Value<Held> load(Where where = Where::current()) const {
    return detail::apply_at<Value<Held>, Held>(where, Op::load, sizeof(T), *this);
  }
  void store(const Value<Held>& value, Where where = Where::current()) const {
    detail::apply_at<Value<Held>, Held>(where, Op::store, sizeof(T), *this, value);
  }
  /// Gives the old value, and orders no other access.
  Value<Held> atomic_add(const Value<Held>& value, Where where = Where::current()) const
    requires detail::Word<T>
  {
    return detail::apply_at<Value<T>, T>(where, Op::atomic_add, sizeof(T), *this, value);
  }

 private:
  friend struct detail::Access;
  explicit Pointer(detail::Term term) : term_(std::move(term)) {}
  detail::Term term_;
};

}  // namespace bitmill::kernel
