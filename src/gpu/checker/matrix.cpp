#include "gpu/checker/matrix.h"

#include <cstring>

#include "base/half.h"
#include "gpu/checker/e4m3.h"
#include "gpu/checker/lanes.h"

namespace bitmill::gpu::checker {
namespace {

using ir::MmaKind;

constexpr int kRows = 16;
constexpr int kColumns = 8;

template <MmaKind kKind>
struct Elements {
  static constexpr bool kInteger = kKind == MmaKind::u8_s8;
  static constexpr int kPerWord = kInteger || kKind == MmaKind::e4m3 ? 4 : 2;
  using Number = std::conditional_t<kInteger, uint32_t, float>;  // integer sums wrap

  template <bool kSigned>
  static Number unpack(uint32_t word, int index) {
    if constexpr (kInteger) {
      return kSigned ? static_cast<int32_t>(word << (24 - 8 * index)) >> 24 : word >> 8 * index & 0xFFU;
    } else if constexpr (kKind == MmaKind::e4m3) {
      return e4m3_to_float(word >> 8 * index & 0xFFU);
    } else {
      const auto half = static_cast<uint16_t>(word >> 16 * index);
      return kKind == MmaKind::f16 ? f16_to_float(half) : bf16_to_float(half);
    }
  }

  /// Element i of word w goes to [i][w].
  template <bool kSigned, int kWords>
  static void unpack_all(Number (*__restrict numbers)[kWords], const uint32_t* words) {
    for (int i = 0; i < kPerWord; ++i) {
      for (int w = 0; w < kWords; ++w) numbers[i][w] = unpack<kSigned>(words[w], i);
    }
  }
};

template <MmaKind kKind>
void multiply_tiles(const Fragment& a, const ProductTile* tiles, int count) {
  using E = Elements<kKind>;
  using Number = typename E::Number;

  uint32_t a_words[8 * kRows];  // [word along k][row]
  for (int r = 0; r < 4; ++r) {
    for (int t = 0; t < 4; ++t) {
      for (int g = 0; g < 8; ++g) a_words[(r / 2 * 4 + t) * kRows + r % 2 * 8 + g] = a[r][4 * g + t];
    }
  }
  Number a_numbers[E::kPerWord][8 * kRows];
  E::template unpack_all<false>(a_numbers, a_words);

  for (const ProductTile* tile = tiles; tile != tiles + count; ++tile) {
    uint32_t b_words[8 * kColumns];
    std::memcpy(b_words, tile->b.data(), sizeof b_words);
    Number b_numbers[E::kPerWord][8 * kColumns];
    E::template unpack_all<true>(b_numbers, b_words);

    Number sums[kColumns][kRows] = {};
    for (int w = 0; w < 8; ++w) {
      for (int n = 0; n < kColumns; ++n) {
        for (int row = 0; row < kRows; ++row) {
          Number sum = sums[n][row];
#pragma GCC unroll 4
          for (int i = 0; i < E::kPerWord; ++i) sum += a_numbers[i][w * kRows + row] * b_numbers[i][8 * n + w];
          sums[n][row] = sum;
        }
      }
    }

    for (int r = 0; r < 4; ++r) {
      Number in_lanes[kWarpSize];
      for (int g = 0; g < 8; ++g) {
#pragma GCC unroll 4
        for (int t = 0; t < 4; ++t) in_lanes[4 * g + t] = sums[2 * t + r % 2][r / 2 * 8 + g];
      }
      uint32_t row[kWarpSize] = {};
      if (tile->c[r] != nullptr) std::memcpy(row, tile->c[r], sizeof row);
      for (int lane = 0; lane < kWarpSize; ++lane) set_lane(row, lane, get_lane<Number>(row, lane) + in_lanes[lane]);
      std::memcpy(tile->d[r], row, sizeof row);
    }
  }
}

}  // namespace

void multiply(MmaKind kind, const Fragment& a, const ProductTile* tiles, int count) {
  static const std::array kFunctions{
      Vectorised<&multiply_tiles<MmaKind::f16>>::best(), Vectorised<&multiply_tiles<MmaKind::bf16>>::best(),
      Vectorised<&multiply_tiles<MmaKind::u8_s8>>::best(), Vectorised<&multiply_tiles<MmaKind::e4m3>>::best()};
  kFunctions[static_cast<int>(kind)](a, tiles, count);
}

}  // namespace bitmill::gpu::checker
