#include "backends/gpu/host_tiles.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/sizes.h"
#include "gpu/ir/target.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostWords = 96;  // of a lane, in its planes and records
constexpr int kMostNumbers = 32;

struct Simd4 {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
};
struct Simd8 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
};
struct Simd16 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
};

bool has_arithmetic(const Field& field) { return field.encoding == Encoding::integer || field.bits() > 8; }

}  // namespace

// Everything is inlined into one function for each instruction set. The plain loops over lanes are left to the
// compiler.
template <class Simd>
class HostTileKernel {
 public:
  [[gnu::always_inline]] static inline void multiply(const HostTiles& t, const std::byte* tile,
                                                     const HostTiles::Column* x, float* sums) {
    HostTileKernel kernel(t);
    const int span = t.layout_.span();
    for (int k = 0; k < t.layout_.k_tiles(t.cols_); ++k, tile += t.tile_bytes_, x += span) {
      kernel.read_words(tile);
      kernel.decode_numbers();
      if (t.code_table_ >= 0) {
        kernel.template add_groups<1, true>(x);
      } else if (t.planes_.size() == 1) {
        kernel.template add_groups<1, false>(x);
      } else {
        kernel.template add_groups<2, false>(x);
      }
    }
    for (int row = 0; row < kTileRows; ++row) {
      const float* quarters = &kernel.totals_[row / 8][row % 8 * 4];
      sums[row] = quarters[0] + quarters[1] + quarters[2] + quarters[3];
    }
  }

 private:
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  static constexpr int kWidth = sizeof(Floats) / sizeof(float);
  static constexpr int kVectors = kWarpSize / kWidth;

  explicit HostTileKernel(const HostTiles& tiles) : t_(tiles) {}

  template <int kWords>
  [[gnu::always_inline]] inline void deinterleave(const std::byte* from, int first_word) {
    uint32_t lanes[kWarpSize][kWords];
    std::memcpy(lanes, from, sizeof lanes);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < kWords; ++i) words_[first_word + i][lane] = lanes[lane][i];
    }
  }

  /// Adds `T` at `from` of each piece to a word of the lanes that share it.
  template <class T>
  [[gnu::always_inline]] inline void read_piece(const std::byte* from, int stride, int share, int first_byte,
                                                uint32_t* word) {
    const int share_bits = std::countr_zero(static_cast<unsigned>(share));
    for (int lane = 0; lane < kWarpSize; ++lane) {
      T bits = 0;
      std::memcpy(&bits, from + (lane >> share_bits) * stride, sizeof bits);
      word[lane] = (first_byte == 0 ? 0 : word[lane]) | uint32_t{bits} << 8 * first_byte;
    }
  }

  [[gnu::always_inline]] inline void read_words(const std::byte* tile) {
    for (int line = 0; line < t_.tile_bytes_; line += 64) __builtin_prefetch(tile + t_.tile_bytes_ + line);
    int word = 0;
    for (const Plane& plane : t_.planes_) {
      const int each = plane.vector_words();
      for (int i = 0; i < plane.words; i += each, word += each) {
        const std::byte* from = tile + plane.offset + i * 4 * kWarpSize;
        each == 4 ? deinterleave<4>(from, word) : each == 2 ? deinterleave<2>(from, word) : deinterleave<1>(from, word);
      }
    }
    for (size_t r = 0; r < t_.records_.size(); ++r) {
      const int share = t_.records_[r].share;
      for (const auto& [first, bytes, offset] : t_.records_[r].pieces) {
        auto* words = &words_[t_.record_words_[r] + first / 4];
        for (int i = 0; i < bytes / 4; ++i) read_piece<uint32_t>(tile + offset + 4 * i, bytes, share, 0, words[i]);
        if (bytes == 2) read_piece<uint16_t>(tile + offset, bytes, share, first % 4, words[0]);
        if (bytes == 1) read_piece<uint8_t>(tile + offset, bytes, share, first % 4, words[0]);
      }
    }
  }

  [[gnu::always_inline]] inline void decode_numbers() {
    for (size_t n = 0; n < t_.numbers_.size(); ++n) {
      const HostTiles::Number& number = t_.numbers_[n];
      const Field& field = *number.field;
      const int shift = number.bits.shift;
      const uint32_t mask = UINT32_MAX >> (32 - field.bits());
      uint32_t bits[kWarpSize];
      for (int i = 0; i < kWarpSize; ++i) bits[i] = words_[number.bits.word][i] >> shift & mask;
      if (shift + field.bits() > 32) {
        for (int i = 0; i < kWarpSize; ++i) bits[i] |= words_[number.bits.word + 1][i] << (32 - shift) & mask;
      }
      float* to = numbers_[n];
      const int bias = field.bias;
      if (number.table >= 0) {
        const float* table = &t_.tables_[number.table];
        for (int i = 0; i < kWarpSize; ++i) to[i] = table[bits[i]];
      } else if (field.encoding == Encoding::integer) {
        for (int i = 0; i < kWarpSize; ++i) to[i] = static_cast<float>(static_cast<int32_t>(bits[i]) - bias);
      } else if (field.encoding ==
                 Encoding::f16) {  // as a whole number times a power of two, so that none is subnormal
        for (int i = 0; i < kWarpSize; ++i) {
          const uint32_t exponent = bits[i] >> 10 & 31;
          const auto whole = static_cast<int32_t>((bits[i] & 1023) | std::min(exponent, 1U) << 10);
          to[i] = static_cast<float>(whole) *
                  std::bit_cast<float>((std::max(exponent, 1U) + 102) << 23 | bits[i] >> 15 << 31);
        }
      } else {
        const int up = 32 - field.bits();
        for (int i = 0; i < kWarpSize; ++i) to[i] = std::bit_cast<float>(bits[i] << up);
      }
    }
  }

  template <int kPlanes, bool kTable>
  [[gnu::always_inline]] inline void add_groups(const HostTiles::Column* x) {
    const int group_cols = t_.layout_.group_cols();
    const int low_bits = t_.planes_[0].run.width;
    const int low_mask = (1 << low_bits) - 1;
    const int high_mask = (1 << t_.planes_[kPlanes - 1].run.width) - 1;
    const float* table = kTable ? &t_.tables_[t_.code_table_] : nullptr;
    const HostTiles::Bits* at = t_.codes_.data();
    for (size_t group = 0; group < t_.groups_.size(); group += 2) {
      Floats dots[2][kVectors] = {};
      Floats x_sum = {};
      for (int column = 0; column < group_cols; ++column, ++x, at += 2 * kPlanes) {
        Floats inputs;
        std::memcpy(&inputs, x->values.data(), sizeof inputs);
        x_sum += inputs;
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kVectors; ++i) {
          const HostTiles::Bits* bits = at + i / kVectors * kPlanes;
          Ints code;
          std::memcpy(&code, &words_[bits[0].word][i % kVectors * kWidth], sizeof code);
          code = code >> bits[0].shift & low_mask;
          if constexpr (kPlanes == 2) {
            Ints high;
            std::memcpy(&high, &words_[bits[1].word][i % kVectors * kWidth], sizeof high);
            code |= (high >> bits[1].shift & high_mask) << low_bits;
          }
          Floats weights = __builtin_convertvector(code, Floats);
          for (int lane = 0; kTable && lane < kWidth; ++lane) weights[lane] = table[code[lane]];
          dots[i / kVectors][i % kVectors] += weights * inputs;
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kVectors; ++i) {
        add_scaled(t_.groups_[group + i / kVectors], i % kVectors * kWidth, dots[i / kVectors][i % kVectors], x_sum,
                   totals_[i / kVectors]);
      }
    }
  }

  [[gnu::always_inline]] inline void add_scaled(const HostTiles::Group& group, int lane, const Floats& dot,
                                                const Floats& x_sum, float* totals) {
    Floats sum = dot - x_sum * t_.code_bias_;
    scale_by(sum, group.scale, lane);
    scale_by(sum, group.outer_scale, lane);
    if (group.min >= 0) {
      Floats offset = x_sum * t_.layout_.format().min_sign;
      scale_by(offset, group.min, lane);
      scale_by(offset, t_.layout_.format().has_zero_points ? group.scale : group.outer_min, lane);
      sum += offset;
    }
    scale_by(sum, group.matrix_scale, lane);
    Floats total;
    std::memcpy(&total, totals + lane, sizeof total);
    total += sum;
    std::memcpy(totals + lane, &total, sizeof total);
  }

  [[gnu::always_inline]] inline void scale_by(Floats& values, int number, int lane) const {
    if (number < 0) return;
    Floats factors;
    std::memcpy(&factors, &numbers_[number][lane], sizeof factors);
    values *= factors;
  }

  const HostTiles& t_;
  alignas(64) uint32_t words_[kMostWords][kWarpSize];
  alignas(64) float numbers_[kMostNumbers][kWarpSize];
  alignas(64) float totals_[2][kWarpSize] = {};
};

namespace {

void multiply_by_4(const HostTiles& tiles, const std::byte* from, const HostTiles::Column* x, float* sums) {
  HostTileKernel<Simd4>::multiply(tiles, from, x, sums);
}

#if defined(__x86_64__)
[[gnu::target("avx2,fma")]] void multiply_by_8(const HostTiles& tiles, const std::byte* from,
                                               const HostTiles::Column* x, float* sums) {
  HostTileKernel<Simd8>::multiply(tiles, from, x, sums);
}

[[gnu::target("avx512f,avx512vl,avx512bw,fma")]] void multiply_by_16(const HostTiles& tiles, const std::byte* from,
                                                                     const HostTiles::Column* x, float* sums) {
  HostTileKernel<Simd16>::multiply(tiles, from, x, sums);
}
#endif

}  // namespace

bool HostTiles::supports(const TileLayout& layout) {
  const Format& format = layout.format();
  if (!format.scale || format.code.codebook != nullptr || format.code.bits() > 8) return false;
  const bool is_integer =
      format.code.encoding == Encoding::integer || format.code.encoding == Encoding::twos_complement;
  if (layout.planes().size() > (is_integer ? 2 : 1)) return false;
  int words = 0;
  size_t numbers = 0;
  for (const Plane& plane : layout.planes()) words += plane.words;
  for (const Record& record : layout.records()) {
    numbers += record.entries.size();
    if (!record.pieces.empty()) words += ceil_div(record.pieces.back().first_byte + record.pieces.back().bytes, 4);
  }
  return words <= kMostWords && numbers <= kMostNumbers;
}

std::vector<int> HostTiles::widths() {
  std::vector<int> all;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) all.push_back(16);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) all.push_back(8);
#endif
  all.push_back(4);
  return all;
}

HostTiles::HostTiles(const TileLayout& layout, int64_t cols, [[maybe_unused]] int width)
    : layout_(layout),
      cols_(cols),
      tile_bytes_(layout.bytes()),
      planes_(layout.planes()),
      records_(layout.records()),
      kernel_(multiply_by_4) {
  invariant(supports(layout), "the CPU can read these tiles");
#if defined(__x86_64__)
  if (width > 4) kernel_ = width == 16 ? multiply_by_16 : multiply_by_8;
#endif
  const Format& f = layout.format();
  if (f.code.encoding == Encoding::integer) {
    code_bias_ = static_cast<float>(f.code.bias);
  } else if (f.code.encoding == Encoding::twos_complement) {
    code_bias_ = 128;  // which tiles add
  } else {
    code_table_ = add_table(f.code);
  }
  int words = 0;
  for (int element = 0; element < 2 * layout.span(); ++element) {
    words = 0;
    for (const Plane& plane : planes_) {
      const int bit = plane.run.position(element);
      codes_.push_back({words + bit / 32, bit % 32});
      words += plane.words;
    }
  }
  for (const Record& record : records_) {
    record_words_.push_back(words);
    int bits = 0;
    for (const Record::Entry& entry : record.entries) {
      const bool is_like_last = !numbers_.empty() && numbers_.back().field == entry.field;
      const int table = is_like_last                   ? numbers_.back().table
                        : has_arithmetic(*entry.field) ? -1
                                                       : add_table(*entry.field);
      numbers_.push_back({entry.field, {words + entry.bit / 32, entry.bit % 32}, table});
      bits = entry.bit + entry.field->bits();
    }
    words += ceil_div(bits, 32);
  }
  for (int column = 0; column < layout.span(); column += layout.group_cols()) {
    for (int half = 0; half < 2; ++half) {
      const auto of = [&](const Field& field) { return number_of(field, half, column); };
      groups_.push_back({of(f.scale), of(f.min), of(f.outer_scale), of(f.outer_min), of(kMatrixScale)});
    }
  }
}

int HostTiles::add_table(const Field& field) {
  const auto first = static_cast<int>(tables_.size());
  for (uint32_t bits = 0; bits < 1U << field.bits(); ++bits) tables_.push_back(field.value(bits));
  return first;
}

int HostTiles::number_of(const Field& field, int half, int column) const {
  int index = 0;
  for (const Record& record : records_) {
    for (const Record::Entry& entry : record.entries) {
      if (entry.field == &field && entry.half == half && entry.column == column - column % layout_.cols_of(field))
        return index;
      ++index;
    }
  }
  return -1;
}

void HostTiles::spread(std::span<const float> x, std::vector<Column>& to) const {
  const int span = layout_.span();
  to.resize(static_cast<size_t>(layout_.k_tiles(cols_)) * span);
  auto next = to.begin();
  for (int64_t first = 0; first < cols_; first += layout_.cols()) {
    for (int64_t column = first; column < first + span; ++column, ++next) {
      float quarters[4];
      for (int t = 0; t < 4; ++t) quarters[t] = column + t * span < cols_ ? x[column + t * span] : 0;
      for (int i = 0; i < 16; ++i) next->values[i] = quarters[i % 4];
    }
  }
}

}  // namespace bitmill::gpu
