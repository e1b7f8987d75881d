// Environment variables.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>

namespace bitmill {

/// The value of the first of `names` that is set and not empty, or an empty string.
inline std::string environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return {};
}

}  // namespace bitmill
