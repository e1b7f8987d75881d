// Overrides a tuning constant from the environment.
#pragma once

#include <cstdlib>

namespace bitmill::gpu {

inline int knob(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : fallback;
}

}  // namespace bitmill::gpu
