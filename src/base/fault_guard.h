// Keeps a process alive when a file that it has mapped is cut, as `cp` onto it does, or when its disk goes away.
//
// The system reports such a read by SIGBUS and in no other way. The handler puts zeros in the place of what is gone and
// marks the mapping, so that its reader can finish and then fail with an error.
//
// The library may be a guest in Python or a JVM. So the handler is there only while a file is mapped, acts only on
// addresses in those files, and hands every other SIGBUS to whatever handled it before. A handler that the host
// installs later comes first, and is never displaced.
#pragma once

#include <cstddef>
#include <span>

namespace bitmill {

class FaultGuard {
 public:
  /// `mapping` starts on a page, and must stay mapped as long as this object lasts.
  explicit FaultGuard(std::span<const std::byte> mapping);
  ~FaultGuard();
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;

  /// Whether any read has been given zeros.
  [[nodiscard]] bool tripped() const;

  struct Slot;

 private:
  Slot* slot_;
};

}  // namespace bitmill
