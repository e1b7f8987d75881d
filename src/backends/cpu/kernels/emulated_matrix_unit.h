// AMX's instructions in vector code, so that any processor can test the kernel that uses them. The registers of sums
// and of weights are one vector wide, which AMX too can be configured for.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace bitmill::cpu::BITMILL_LEVEL {

class EmulatedMatrixUnit {
 public:
  /// tilezero
  template <int Register>
  void zero() {
    std::memset(rows_[Register], 0, sizeof rows_[Register]);
  }

  /// tileloadd: each row lies `stride` bytes after the one before.
  template <int Register>
  void load(const void* from, int64_t stride) {
    for (int r = 0; r < kMatrixRows; ++r) {
      std::memcpy(rows_[Register][r], static_cast<const std::byte*>(from) + r * stride, row_bytes(Register));
    }
  }

  /// tileloaddt1: the same, with a hint that the first-level cache need not keep it.
  template <int Register>
  void load_once(const void* from, int64_t stride) {
    load<Register>(from, stride);
  }

  /// tilestored
  template <int Register>
  void store(void* to, int64_t stride) const {
    for (int r = 0; r < kMatrixRows; ++r) {
      std::memcpy(static_cast<std::byte*>(to) + r * stride, rows_[Register][r], row_bytes(Register));
    }
  }

  /// tdpbf16ps: element n of row m of C gains, for each k, the dot product of the bf16 pairs A[m][k] and B[k][n].
  template <int C, int A, int B>
  void multiply() {
    for (int m = 0; m < kMatrixRows; ++m) {
      F sums = BITMILL_LEVEL::load<F>(rows_[C][m]);
      for (int k = 0; k < kMatrixRows; ++k) {
        const U a = U{} + rows_[A][m][k];
        const U b = BITMILL_LEVEL::load<U>(rows_[B][k]);
        sums = fma(F(a & 0xFFFF0000U), F(b & 0xFFFF0000U), fma(F(a << 16), F(b << 16), sums));
      }
      BITMILL_LEVEL::store(rows_[C][m], sums);
    }
  }

 private:
  static constexpr int row_bytes(int index) { return index == 4 || index == 5 ? 4 * kMatrixRows : kVectorBytes; }

  uint32_t rows_[8][kMatrixRows][kMaxLanes] = {};
};

}  // namespace bitmill::cpu::BITMILL_LEVEL
