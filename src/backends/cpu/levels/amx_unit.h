// Intel's Advanced Matrix Extensions. kernels/emulated_matrix_unit.h says what each instruction does.
//
// The intrinsics are macros that paste a register's number as a token, so they cannot take a template's argument.
#pragma once

namespace bitmill::cpu::avx512 {

/// Has the thread's tile registers while it lives, each as 16 rows of 64 bytes.
class AmxUnit {
 public:
  AmxUnit() {
    static constexpr Config kConfig;
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  ~AmxUnit() { asm volatile("tilerelease"); }
  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;

  template <int Register>
  BITMILL_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Register));
  }
  template <int Register>
  BITMILL_INLINE void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Register), "r"(from), "r"(stride) : "memory");
  }
  template <int Register>
  BITMILL_INLINE void load_once(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Register), "r"(from), "r"(stride) : "memory");
  }
  template <int Register>
  BITMILL_INLINE void store(void* to, int64_t stride) const {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Register), "r"(to), "r"(stride) : "memory");
  }
  template <int C, int A, int B>
  BITMILL_INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }

 private:
  struct alignas(64) Config {
    uint8_t palette = 1;
    uint8_t start_row = 0;
    uint8_t reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
};

}  // namespace bitmill::cpu::avx512
