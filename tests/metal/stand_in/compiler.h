// Compiles MSL for the CPU, unchanged, with clang and the stand-in for metal_stdlib.
//
//   STAND_IN_FOLDER    where the work is done. Sources that already lie there as *.metal are compiled many at a time
//   STAND_IN_CLANG     the compiler
//   STAND_IN_SANITIZE  if set, with ASan and UBSan, whose runtime the program must have loaded
#pragma once

#include <vector>

#include "metal/stand_in/grid.h"

namespace stand_in {

struct Compiled {
  std::string name;
  Entry entry = nullptr;         // null if it failed
  std::vector<bool> is_pointer;  // for each member of the struct in buffer 0
  bool has_shared = false;
  std::string log;
};

Compiled compile(const std::string& source);

}  // namespace stand_in
