// A (token, choice) pair's element of a router's result.
#pragma once

#include <string>

#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// Of the tensor `name`, which has as many columns as the argument "cols" says.
template <class T>
Val<T> of_pair(KernelBuilder& k, const std::string& name, U32 pair) {
  const U32 cols = k.scalar<uint32_t>("cols");
  return (k.global<T>(name) + mul_wide(pair / cols, k.scalar<uint32_t>(name + "_stride")) + pair % cols).load();
}

}  // namespace bitmill::gpu
