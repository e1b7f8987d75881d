// The part of DLPack 1's binary interface that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace bitmill::python::dl {

using Array = nanobind::dlpack::dltensor;
using Type = nanobind::dlpack::dtype;

constexpr int32_t kHost = 1;
constexpr int32_t kCuda = 2;
constexpr int32_t kPinnedHost = 3;
constexpr int32_t kManaged = 13;
constexpr uint64_t kReadOnly = 1;

/// What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with the Array.
struct Lent {
  uint32_t major, minor;
  void* owner;
  void (*give_back)(Lent*);
  uint64_t flags;
  Array array;
};

/// The C functions behind a type's `__dlpack_c_exchange_api__`. They return 0, or else set a Python exception.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* allocate;
  int (*lend)(void* object, Lent** out);
  void* wrap;
  void* view;
  int (*current_stream)(int32_t device_type, int32_t ordinal, void** out);
};

}  // namespace bitmill::python::dl
