// How the checker holds a warp's registers, and what its parts throw when a kernel breaks a rule.
#pragma once

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <source_location>
#include <string>
#include <type_traits>

#include "gpu/ir/ir.h"

namespace bitmill::gpu::checker {

/// One bit for each lane.
using Mask = uint32_t;
constexpr Mask kAllLanes = ~Mask{0};

template <class Visit>
void for_each_lane(Mask lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// A register is a row of 32 words, one for each lane. A u64 is two rows, low then high. True is all ones.
// A matrix is two rows as well, which hold its elements in order.

constexpr bool has_two_rows(ir::Type type) { return type == ir::Type::u64 || type == ir::Type::matrix; }

template <class T>
T get_lane(const uint32_t* row, int lane) {
  if constexpr (sizeof(T) == 8) {
    return row[lane] | uint64_t{row[lane + kWarpSize]} << 32;
  } else {
    return std::bit_cast<T>(row[lane]);
  }
}

template <class T>
void set_lane(uint32_t* row, int lane, T value) {
  if constexpr (std::is_same_v<T, bool>) {
    row[lane] = value ? ~0U : 0U;
  } else if constexpr (std::is_same_v<T, float>) {
    row[lane] = std::isnan(value) ? 0x7FFFFFFFU : std::bit_cast<uint32_t>(value);  // the only NaN that a GPU makes
  } else {
    row[lane] = static_cast<uint32_t>(value);
    if constexpr (sizeof(T) == 8) row[lane + kWarpSize] = static_cast<uint32_t>(value >> 32);
  }
}

/// A broken rule. The block that catches it adds the kernel, the thread and the line.
struct Finding {
  int lane = 0;
  std::string what;
};

[[noreturn]] void throw_finding(int lane, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void report(int lane, fmt::format_string<const Args&...> format, const Args&... args) {
  throw_finding(lane, format, fmt::make_format_args(args...));
}

/// `Body`, compiled with wide vectors if this CPU has them.
template <auto Body>
struct Vectorised;

template <class... Args, void (*Body)(Args...)>
struct Vectorised<Body> {
#ifdef __x86_64__
  [[gnu::target("avx2,fma,popcnt"), gnu::flatten]] static void wide(Args... args) { Body(args...); }
  static auto best() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &wide : Body; }
#else
  static auto best() { return Body; }
#endif
};

}  // namespace bitmill::gpu::checker
