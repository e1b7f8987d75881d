#include "backends/gpu/host_tiles.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "gpu/ir/target.h"

namespace bitmill::gpu {
namespace {

constexpr int kMostWords = 96;  // of a lane, in its planes and records
constexpr int kMostNumbers = 32;
constexpr int kQuad = 4;  // adjacent columns of a span, whose codes share a word in each plane
constexpr int kSmallTable = 16;
constexpr int kLineBytes = 64;
constexpr int kMatrixScaleShare = 16;

enum class Codes { one_plane, two_planes, small_table, large_table };

struct Simd4 {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
};
struct Simd8 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
};
struct Simd16 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
};

bool has_arithmetic(const Field& field) { return field.encoding == Encoding::integer || field.bits() > 8; }

}  // namespace

// Everything is inlined into one function for each instruction set. The plain loops over lanes are left to the
// compiler.
template <class Simd>
class HostTileKernel {
 public:
  [[gnu::always_inline]] static inline void multiply(const HostTiles& t, const std::byte* tile, const float* x,
                                                     float* sums) {
    HostTileKernel kernel(t, x);
    for (int k = t.layout_.k_tiles(t.cols_); k > 0; --k, tile += t.tile_bytes_) {
      kernel.ahead_ = tile + 2 * t.tile_bytes_;
      kernel.read_words(tile);
      kernel.decode_numbers();
      if (t.code_table_ < 0) {
        t.planes_.size() == 1 ? kernel.template add_groups<Codes::one_plane>()
                              : kernel.template add_groups<Codes::two_planes>();
      } else {
        1 << t.planes_[0].run.width == kSmallTable ? kernel.template add_groups<Codes::small_table>()
                                                   : kernel.template add_groups<Codes::large_table>();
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
  using Words = typename Simd::Words;
  static constexpr int kWidth = sizeof(Floats) / sizeof(float);
  static constexpr int kVectors = kWarpSize / kWidth;

  HostTileKernel(const HostTiles& tiles, const float* x) : t_(tiles), x_(x) {}

  /// From `kWords` of `T` for every `kShare` lanes to as many of each lane's words, or to a part of one.
  template <class T, int kWords, int kShare>
  [[gnu::always_inline]] inline void deinterleave(const std::byte* from, int first_word, int first_byte) {
    const auto* __restrict items = reinterpret_cast<const T*>(from);
    uint32_t* __restrict to = words_[first_word];
    const uint32_t kept = (1U << 8 * first_byte) - 1;
#pragma GCC unroll 1
    for (int item = 0; item < kWarpSize / kShare; ++item) {
      for (int i = 0; i < kWords; ++i) {
        for (int copy = 0; copy < kShare; ++copy) {
          uint32_t& word = to[i * kWarpSize + item * kShare + copy];
          const uint32_t bits = items[item * kWords + i];
          word = sizeof(T) == 4 ? bits : (word & kept) | bits << 8 * first_byte;
        }
      }
    }
  }

  /// An array with an item of `bytes` for every `kShare` lanes, which goes to their words from `byte` on.
  template <int kShare>
  [[gnu::always_inline]] inline void read_items(const std::byte* from, int bytes, int byte) {
    switch (bytes) {
      case 16: return deinterleave<uint32_t, 4, kShare>(from, byte / 4, 0);
      case 8: return deinterleave<uint32_t, 2, kShare>(from, byte / 4, 0);
      case 4: return deinterleave<uint32_t, 1, kShare>(from, byte / 4, 0);
      case 2: return deinterleave<uint16_t, 1, kShare>(from, byte / 4, byte % 4);
      default: return deinterleave<uint8_t, 1, kShare>(from, byte / 4, byte % 4);
    }
  }

  [[gnu::always_inline]] inline void read_words(const std::byte* tile) {
    for (const auto& [offset, bytes, share, byte] : t_.arrays_) {
      switch (share) {
        case 1: read_items<1>(tile + offset, bytes, byte); break;
        case 2: read_items<2>(tile + offset, bytes, byte); break;
        case 4: read_items<4>(tile + offset, bytes, byte); break;
        default: deinterleave<uint32_t, 2, kMatrixScaleShare>(tile + offset, byte / 4, 0);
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

  template <Codes kCodes>
  [[gnu::always_inline]] inline void add_groups() {
    constexpr int kPlanes = kCodes == Codes::two_planes ? 2 : 1;
    const HostTiles::Bits* at = t_.quads_.data();
    for (size_t group = 0; group < t_.groups_.size(); group += 2) {
      Floats dots[2][kVectors] = {};
      for (int quad = t_.group_quads_; quad > 0; --quad, x_ += kQuad * kWidth, at += 2 * kPlanes) {
        // A few at a time: a whole tile's lines at once are more than a core can have on their way, and it would wait.
        for (int line = t_.quad_lines_; line > 0; --line, ahead_ += kLineBytes) __builtin_prefetch(ahead_);
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kVectors; ++i) {
          add_quad<kCodes>(at + i / kVectors * kPlanes, i % kVectors * kWidth, dots[i / kVectors][i % kVectors]);
        }
      }
      const Floats& x_sum = vector_at<Floats>(std::exchange(x_, x_ + kWidth));
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kVectors; ++i) {
        add_scaled(t_.groups_[group + i / kVectors], i % kVectors * kWidth, dots[i / kVectors][i % kVectors], x_sum,
                   totals_[i / kVectors]);
      }
    }
  }

  template <Codes kCodes>
  [[gnu::always_inline]] inline void add_quad(const HostTiles::Bits* bits, int lane, Floats& dot) const {
    const Floats* x = &vector_at<Floats>(x_);
    Words codes = vector_at<Words>(&words_[bits[0].word][lane]) >> bits[0].shift;
    if constexpr (kCodes == Codes::small_table || kCodes == Codes::large_table) {
#pragma GCC unroll 4
      for (int i = 0; i < kQuad; ++i) {
        Floats weights;
        look_up<kCodes>(codes >> t_.quad_shifts_[i], weights);
        dot += weights * x[i];
      }
    } else {
      codes &= t_.byte_masks_[0];
      if constexpr (kCodes == Codes::two_planes) {
        const Words high = vector_at<Words>(&words_[bits[1].word][lane]) >> bits[1].shift & t_.byte_masks_[1];
        codes |= high << t_.low_bits_;
      }
      // The middle bytes stay where they are, which `spread` makes up for.
      const Words bytes[kQuad] = {codes & 0xFF, codes & 0xFF00, codes & 0xFF0000, codes >> 24};
#pragma GCC unroll 4
      for (int i = 0; i < kQuad; ++i) dot += __builtin_convertvector(reinterpret_cast<Ints>(bytes[i]), Floats) * x[i];
    }
  }

  /// By the low bits of `codes`.
  template <Codes kCodes>
  [[gnu::always_inline]] inline void look_up(const Words& codes, Floats& weights) const {
    const float* table = &t_.tables_[t_.code_table_];
#if !defined(__clang__)  // which has no shuffle by a variable
    if constexpr (kCodes == Codes::small_table && 2 * kWidth >= kSmallTable) {
      Floats low, high;
      std::memcpy(&low, table, sizeof low);
      std::memcpy(&high, table + kSmallTable - kWidth, sizeof high);
      weights = kWidth == kSmallTable ? __builtin_shuffle(low, codes) : __builtin_shuffle(low, high, codes);
      return;
    }
#endif
    const uint32_t mask = (1U << t_.low_bits_) - 1;
    for (int lane = 0; lane < kWidth; ++lane) weights[lane] = table[codes[lane] & mask];
  }

  template <class Vector>
  [[gnu::always_inline]] static inline const Vector& vector_at(const void* aligned) {
    return *static_cast<const Vector*>(aligned);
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
  const float* x_;
  const std::byte* ahead_ = nullptr;  // the next line to prefetch
  alignas(64) uint32_t words_[kMostWords][kWarpSize];
  alignas(64) float numbers_[kMostNumbers][kWarpSize];
  alignas(64) float totals_[2][kWarpSize] = {};
};

namespace {

void multiply_by_4(const HostTiles& tiles, const std::byte* from, const float* x, float* sums) {
  HostTileKernel<Simd4>::multiply(tiles, from, x, sums);
}

#if defined(__x86_64__)
[[gnu::target("avx2,fma")]] void multiply_by_8(const HostTiles& tiles, const std::byte* from, const float* x,
                                               float* sums) {
  HostTileKernel<Simd8>::multiply(tiles, from, x, sums);
}

[[gnu::target("avx512f,avx512vl,avx512bw,fma")]] void multiply_by_16(const HostTiles& tiles, const std::byte* from,
                                                                     const float* x, float* sums) {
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
    if (record.share > 4 && !record.entries.empty() && record.entries[0].field != &kMatrixScale) return false;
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

HostTiles::HostTiles(const TileLayout& layout, int64_t cols, int width)
    : layout_(layout),
      cols_(cols),
      width_(width),
      tile_bytes_(layout.bytes()),
      planes_(layout.planes()),
      records_(layout.records()),
      low_bits_(planes_[0].run.width),
      group_quads_(layout.group_cols() / kQuad),
      quad_lines_(ceil_div(tile_bytes_, kLineBytes * layout.span() / kQuad)),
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
  int words = place_codes();
  for (const Record& record : records_) {
    for (const auto& [first, bytes, offset] : record.pieces)
      arrays_.push_back({offset, bytes, record.share, 4 * words + first});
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

int HostTiles::place_codes() {
  int words = 0;
  quads_.resize(2 * planes_.size() * layout_.span() / kQuad);
  for (size_t p = 0; p < planes_.size(); ++p) {
    const Plane& plane = planes_[p];
    for (int i = 0; i < plane.words; i += plane.vector_words())
      arrays_.push_back({plane.offset + i * 4 * kWarpSize, 4 * plane.vector_words(), 1, 4 * (words + i)});
    for (int i = 0; i < 2 * layout_.span() / kQuad; ++i) {
      const int bit = plane.run.position(i / 2 * 2 * kQuad + i % 2);
      quads_[i * planes_.size() + p] = {words + bit / 32, bit % 32};
    }
    byte_masks_[p] = ((1U << plane.run.width) - 1) * 0x01010101U;
    words += plane.words;
  }
  for (int i = 0; i < kQuad; ++i) quad_shifts_[i] = planes_[0].run.position(2 * i);
  return words;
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

// A vector has one column of each of the four spans, repeated to its width. Each group's are followed by their sum.
void HostTiles::spread(std::span<const float> x, std::vector<Line>& to) const {
  using Four = Simd4::Floats;
  constexpr std::array kByteUnits{1.0F, 0x1p-8F, 0x1p-16F, 1.0F};
  const int span = layout_.span();
  const int64_t vectors = int64_t{layout_.k_tiles(cols_)} * (span + layout_.groups());
  to.resize(ceil_div(vectors * width_, std::ssize(Line().values)));
  auto* next = reinterpret_cast<Four*>(to.data());
  const int copies = width_ / 4;
  for (int64_t first = 0; first < cols_; first += layout_.cols()) {
    for (int64_t column = first; column < first + span; next += copies) {
      Four sum = {};
      for (int quad = 0; quad < group_quads_; ++quad, next += kQuad * copies) {
        for (int i = 0; i < kQuad; ++i, ++column) {
          const auto of = [&](int t) { return column + t * span < cols_ ? x[column + t * span] : 0.0F; };
          const Four values = {of(0), of(1), of(2), of(3)};
          const int place = code_table_ < 0 ? quad_shifts_[i] / 8 : i;
          std::fill_n(next + place * copies, copies, code_table_ < 0 ? values * kByteUnits[place] : values);
          sum += values;
        }
      }
      std::fill_n(next, copies, sum);
    }
  }
}

}  // namespace bitmill::gpu
