// One description for every weight format:
//
//   weight = outer_scale * scale[group] * code + min_sign * outer_min * min[group]
//
// With zero points, the min counts in the group's own scale: weight = scale[group] * (code - min[group]).
// A code stands for one weight, or else it picks an entry of a codebook, which stands for 4 or 8.
//
// A description also says where each bit of those numbers lies in the file, so that decoders, encoders and repackers
// are written once and ask only about properties.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace bitmill {

/// GGUF keeps a block's bytes together, in one stream. MLX keeps codes, scales and biases in three arrays.
constexpr int kMaxStreams = 3;

/// A run of bits of each element of a field. In every known format its position within a block is linear in the
/// binary digits of the element's index. Bit 0 is the lowest of the block's first byte; a run may cross bytes.
struct BitRun {
  int width = 0;  // 0: absent
  int offset = 0;
  std::array<int, 8> strides{};  // what each binary digit of the index adds, lowest digit first

  [[nodiscard]] constexpr int position(int index) const {
    int bit = offset;
    for (int digit = 0; digit < 8; ++digit) bit += (index >> digit & 1) * strides[digit];
    return bit;
  }
};

enum class Encoding {
  none,
  integer,          // the bits as an unsigned number, less `Field::bias`
  odd,              // twice the bits, plus one
  twos_complement,  // 8 bits
  table,            // `Field::table[bits] * Field::unit`, 4 bits
  codebook,         // several weights, each `Field::table[digit + 8 * sign] * Field::unit`: see `Codebook`
  signs,            // see `Field::signs`
  trits,            // a digit in base 3, less `Field::bias`; five share a byte, and `low` has only the offset
  e4m3,
  e8m0,
  f16,
  bf16,
  f32,
};

/// The vectors that a code can pick. Nibble i of an entry is the digit of the vector's weight i.
struct Codebook {
  int width = 0;       // weights in a vector, 4 or 8
  int digit_bits = 0;  // at most 3
  std::span<const uint32_t> entries;
};

/// The entries of every codebook, end to end. A device needs one copy of them.
std::span<const uint32_t> all_codebook_entries();

/// One of the numbers of the formula.
struct Field {
  Encoding encoding = Encoding::none;
  int stream = 0;
  BitRun low;
  BitRun high;  // the bits above `low`, where the file keeps them apart
  int bias = 0;
  std::array<int8_t, 16> table{};
  float unit = 1;
  const Codebook* codebook = nullptr;
  int pieces = 1;  // a block's only number may be cut up: its pieces, lowest first, are then the elements of `low`

  explicit operator bool() const { return encoding != Encoding::none; }
  [[nodiscard]] int bits() const { return pieces * low.width + high.width; }
  /// The bits of element `index` of a block, and the number that such bits stand for.
  [[nodiscard]] uint32_t read(const std::byte* block, int index) const;
  [[nodiscard]] float value(uint32_t bits) const;
  /// Stores an element whose bits are still zero.
  void write(std::byte* block, int index, uint32_t bits) const;
  /// The signs of eight weights. Seven stored bits imply an eighth that makes their count even; one serves all eight.
  [[nodiscard]] uint32_t signs(uint32_t bits) const;
};

/// An absent scale is 1 and an absent min is 0. Formats are interned: compare them by address.
struct Format {
  std::string name;
  int gguf_type = -1;  // -1: not a GGUF type
  int block = 1;       // weights in a block; a row holds whole blocks
  int group = 1;       // weights that share a scale
  std::array<int, kMaxStreams> block_bytes{};
  Field code;   // indexed by the weight, or the vector, within the block
  Field scale;  // indexed by the group within the block
  Field min;
  Field outer_scale;  // one for the block
  Field outer_min;
  float min_sign = 1;
  Field sign;              // of a codebook's weights
  int sign_group = 8;      // weights for each element of `sign`
  bool read_only = false;  // the encoder does not write it
  bool has_zero_points = false;
  std::string_view runs_as;       // if set, no kernel reads this format: see recode.h
  bool e4m3_activations = false;  // its checkpoint was made for activations in E4M3, so a device may round them to that

  [[nodiscard]] bool is_dense() const { return !scale && runs_as.empty(); }
  /// Whether each weight's code is a small integer, times `code.unit`, and not a float.
  [[nodiscard]] bool has_integer_codes() const;
  /// The adjacent weights that one element of one of the format's fields applies to.
  [[nodiscard]] int weights_of(const Field& field) const;
  [[nodiscard]] int64_t row_bytes(int stream, int64_t cols) const { return cols / block * block_bytes[stream]; }
};

std::span<const Format> all_formats();
/// Those that kernels read, but of the integer formats' cross product only a few that stand for the rest.
std::span<const Format> typical_formats();

/// By name, ignoring case: "Q4_K", "BF16", "mlx-4-g64-bf16", "mlx-nvfp4". Null if there is none.
const Format* find_format(std::string_view name);
const Format* find_gguf_format(int gguf_type);
const Format* find_mlx_affine_format(int bits, int group, Encoding scales);

}  // namespace bitmill
