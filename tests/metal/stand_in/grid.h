// Runs a compiled kernel's grid on the CPU.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "metal/stand_in/threads.h"

namespace stand_in {

using Entry = void (*)(const StandInThread*);

struct Dispatch {
  std::string name;
  Entry entry = nullptr;
  const void* buffer = nullptr;
  size_t shared_bytes = 0;
  std::array<unsigned, 3> groups{};
  unsigned threads = 0;
};

/// One at a time.
void run_grid(const Dispatch& dispatch);

/// Ends the program, as Metal's validation layer does, unless `holds`.
void require(bool holds, const std::string& what);

}  // namespace stand_in
