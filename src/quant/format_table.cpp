// The formats. Positions are in bits from the start of a block.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <iterator>
#include <vector>

#include "quant/codebooks.h"
#include "quant/format.h"

namespace bitmill {
namespace {

constexpr int at_byte(int byte) { return 8 * byte; }

/// Elements one after another.
constexpr BitRun packed(int width, int offset) {
  BitRun run{width, offset};
  for (int digit = 0; digit < 8; ++digit) run.strides[digit] = width << digit;
  return run;
}

/// GGUF's way with narrow codes: `lanes` elements go to successive bytes, the next `lanes` to the next bits of the same
/// bytes, and so on until those bytes are full.
constexpr BitRun striped(int width, int lanes, int offset) {
  BitRun run{width, offset};
  for (int digit = 0; digit < 8; ++digit) {
    const int index = 1 << digit;
    const int per_stripe = lanes * 8 / width;
    run.strides[digit] = index < lanes ? 8 * index : index < per_stripe ? index / lanes * width : index * width;
  }
  return run;
}

constexpr Field whole(BitRun low, BitRun high = {}, int bias = 0) {
  return {.encoding = Encoding::integer, .low = low, .high = high, .bias = bias};
}

constexpr Field number(Encoding encoding, int offset, int stream = 0) {
  const int width = encoding == Encoding::f32 ? 32 : encoding == Encoding::f16 || encoding == Encoding::bf16 ? 16 : 8;
  return {.encoding = encoding, .stream = stream, .low = packed(width, offset)};
}

constexpr Field half(int byte) { return number(Encoding::f16, at_byte(byte)); }

constexpr Field e2m1(BitRun run) {
  return {.encoding = Encoding::table,
          .low = run,
          .table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
          .unit = 0.5F};
}

constexpr Field non_linear(BitRun run) {
  return {.encoding = Encoding::table,
          .low = run,
          .table = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// Q4_K and Q5_K keep eight 6-bit scales and mins in bytes 4 to 15. The first four of each lie whole in bytes 4-7 and
// 8-11. The others have their low nibbles in bytes 12-15 and their top bits above the first four.
constexpr Field kSixBitScales = whole({4, at_byte(4), {8, 16, 64}}, {2, at_byte(4) + 4, {8, 16, 2}});
constexpr Field kSixBitMins = whole({4, at_byte(8), {8, 16, 36}}, {2, at_byte(8) + 4, {8, 16, 2}});

std::vector<Format> gguf_formats() {
  using enum Encoding;
  // clang-format off
  return {
      // name, GGUF type, block, group, bytes; code; scale, min, outer scale, outer min, sign of the min
      {"F32", 0, 1, 1, {4}, number(f32, 0)},
      {"F16", 1, 1, 1, {2}, number(f16, 0)},
      {"BF16", 30, 1, 1, {2}, number(bf16, 0)},
      {"Q4_0", 2, 32, 32, {18}, whole(striped(4, 16, at_byte(2)), {}, 8), half(0)},
      {"Q4_1", 3, 32, 32, {20}, whole(striped(4, 16, at_byte(4))), half(0), half(2)},
      {"Q5_0", 6, 32, 32, {22}, whole(striped(4, 16, at_byte(6)), packed(1, at_byte(2)), 16), half(0)},
      {"Q5_1", 7, 32, 32, {24}, whole(striped(4, 16, at_byte(8)), packed(1, at_byte(4))), half(0), half(2)},
      {"Q8_0", 8, 32, 32, {34}, number(twos_complement, at_byte(2)), half(0)},
      {"Q2_K", 10, 256, 16, {84}, whole(striped(2, 32, at_byte(16))),
       whole(striped(4, 16, 0)), whole(striped(4, 16, 4)), half(80), half(82), -1},
      {"Q3_K", 11, 256, 16, {110}, whole(striped(2, 32, at_byte(32)), striped(1, 32, 0), 4),
       whole(striped(4, 8, at_byte(96)), striped(2, 4, at_byte(104)), 32), {}, half(108)},
      {"Q4_K", 12, 256, 32, {144}, whole(striped(4, 32, at_byte(16))),
       kSixBitScales, kSixBitMins, half(0), half(2), -1},
      {"Q5_K", 13, 256, 32, {176}, whole(striped(4, 32, at_byte(48)), striped(1, 32, at_byte(16))),
       kSixBitScales, kSixBitMins, half(0), half(2), -1},
      {"Q6_K", 14, 256, 16, {210}, whole(striped(4, 64, 0), striped(2, 32, at_byte(128)), 32),
       number(twos_complement, at_byte(192)), {}, half(208)},
      {"IQ4_NL", 20, 32, 32, {18}, non_linear(striped(4, 16, at_byte(2))), half(0)},
      {"IQ4_XS", 23, 256, 32, {136}, non_linear(striped(4, 16, at_byte(8))),
       whole(packed(4, at_byte(4)), packed(2, at_byte(2)), 32), {}, half(0)},
      {"MXFP4", 39, 32, 32, {17}, e2m1(striped(4, 16, at_byte(1))), number(e8m0, 0)},
  };
  // clang-format on
}

/// A set sign bit negates a weight.
Field signed_vectors(CodebookName name, std::initializer_list<int8_t> magnitudes, float unit, BitRun low,
                     BitRun high = {}) {
  Field field{
      .encoding = Encoding::codebook, .low = low, .high = high, .unit = unit, .codebook = &codebook_named(name)};
  for (int digit = 0; const int8_t magnitude : magnitudes) {
    field.table[digit] = magnitude;
    field.table[8 + digit++] = static_cast<int8_t>(-magnitude);
  }
  return field;
}

/// IQ1's weights are -1, 0 or 1, plus an eighth that a set sign bit makes minus an eighth.
Field shifted_vectors(BitRun low, BitRun high) {
  return {.encoding = Encoding::codebook,
          .low = low,
          .high = high,
          .table = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7},
          .unit = 0.125F,
          .codebook = &codebook_named(CodebookName::iq1)};
}

constexpr Field odd_scales(BitRun run) { return {.encoding = Encoding::odd, .low = run}; }
constexpr Field sign_bits(BitRun run) { return {.encoding = Encoding::signs, .low = run}; }

/// `per_word` elements side by side at the start of each word, and words `word_stride` apart.
constexpr BitRun in_words(int width, int per_word, int word_stride, int offset) {
  BitRun run{width, offset};
  for (int digit = 0; digit < 8; ++digit) {
    run.strides[digit] = 1 << digit < per_word ? width << digit : (word_stride << digit) / per_word;
  }
  return run;
}

/// The formats that bitmill runs but, except for IQ3_S, does not write.
void add_read_only_formats(std::vector<Format>& formats) {
  using enum Encoding;
  using enum CodebookName;
  const auto iq2 = [](CodebookName name, BitRun low, BitRun high = {}) {
    return signed_vectors(name, {8, 25, 43}, 0.125F, low, high);
  };
  const auto every = [](int stride, int width, int offset) { return in_words(width, 1, stride, offset); };
  const Field spread_half{.encoding = f16, .low = every(16, 4, at_byte(48) + 12), .pieces = 4};
  const Field binary{
      .encoding = codebook, .low = packed(8, at_byte(2)), .table = {-1, 1}, .codebook = &codebook_named(bits)};
  const Field eight_trits{.encoding = codebook,
                          .low = packed(8, 0),
                          .high = packed(4, at_byte(32)),
                          .table = {-1, 0, 1, 0, 0, 0, 0, 0, 1, 0, -1},
                          .codebook = &codebook_named(ternary)};
  // clang-format off
  const Format rows[] = {
      // name, GGUF type, block, group, bytes; code; scale, min, outer scale, outer min, sign of the min; signs
      {"IQ3_S", 21, 256, 32, {110},
       signed_vectors(iq3_s, {1, 3, 5, 7, 9, 11, 13, 15}, 1, packed(8, at_byte(2)), packed(1, at_byte(66))),
       odd_scales(packed(4, at_byte(106))), {}, half(0), {}, 1, sign_bits(packed(8, at_byte(74)))},
      {"IQ3_XXS", 18, 256, 32, {98},
       signed_vectors(iq3_xxs, {4, 12, 20, 28, 36, 44, 52, 62}, 0.25F, packed(8, at_byte(2))),
       odd_scales(every(32, 4, at_byte(66) + 28)), {}, half(0), {}, 1, sign_bits(in_words(7, 4, 32, at_byte(66)))},
      {"IQ2_S", 22, 256, 16, {82}, iq2(iq2_s, packed(8, at_byte(2)), packed(2, at_byte(66))),
       odd_scales(packed(4, at_byte(74))), {}, half(0), {}, 1, sign_bits(packed(8, at_byte(34)))},
      {"IQ2_XS", 17, 256, 16, {74}, iq2(iq2_xs, every(16, 9, at_byte(2))),
       odd_scales(packed(4, at_byte(66))), {}, half(0), {}, 1, sign_bits(every(16, 7, at_byte(2) + 9))},
      {"IQ2_XXS", 16, 256, 32, {66}, iq2(iq2_xxs, in_words(8, 4, 64, at_byte(2))),
       odd_scales(every(64, 4, at_byte(6) + 28)), {}, half(0), {}, 1, sign_bits(in_words(7, 4, 64, at_byte(6)))},
      {"IQ1_M", 29, 256, 16, {56}, shifted_vectors(packed(8, 0), every(4, 3, at_byte(32))),
       odd_scales(in_words(3, 4, 16, at_byte(48))), {}, spread_half, {}, 1, sign_bits(every(4, 1, at_byte(32) + 3))},
      {"IQ1_S", 19, 256, 32, {50}, shifted_vectors(packed(8, at_byte(2)), in_words(3, 4, 16, at_byte(34))),
       odd_scales(every(16, 3, at_byte(34) + 12)), {}, half(0), {}, 1, sign_bits(every(16, 1, at_byte(34) + 15)), 32},
      {"TQ2_0", 35, 256, 256, {66}, whole(striped(2, 32, 0), {}, 1), half(64)},
      {"ternary", -1, 256, 256, {54}, eight_trits, half(52), {}, {}, {}, 1, sign_bits(packed(1, at_byte(48)))},
      {"Q2_0", 42, 64, 64, {18}, whole(packed(2, at_byte(2)), {}, 1), half(0)},
      {"Q1_0", 41, 128, 128, {18}, binary, half(0)},
      {"NVFP4", 40, 64, 16, {36}, e2m1(striped(4, 8, at_byte(4))), number(e4m3, 0)},
      {"FP8", -1, 64, 64, {64, 4}, number(e4m3, 0), number(f32, 0, 1)},
      {.name = "FP8-A8", .block = 128, .group = 128, .block_bytes = {128, 4}, .code = number(e4m3, 0),
       .scale = number(f32, 0, 1), .e4m3_activations = true},
  };
  // clang-format on
  for (const Format& row : rows) formats.emplace_back(row).read_only = row.name != "IQ3_S";
}

void add_mlx_formats(std::vector<Format>& formats) {
  using enum Encoding;
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const int group : {32, 64, 128}) {
      for (const auto& [type, type_name] : {std::pair{f16, "f16"}, {bf16, "bf16"}, {f32, "f32"}}) {
        const int size = type == f32 ? 4 : 2;
        formats.push_back({.name = fmt::format("mlx-{}-g{}-{}", bits, group, type_name),
                           .block = group,
                           .group = group,
                           .block_bytes = {group * bits / 8, size, size},
                           .code = whole(packed(bits, 0)),
                           .scale = number(type, 0, 1),
                           .min = number(type, 0, 2)});
      }
    }
  }
  formats.push_back({"mlx-mxfp4", -1, 32, 32, {16, 1}, e2m1(packed(4, 0)), number(e8m0, 0, 1)});
  formats.push_back({"mlx-nvfp4", -1, 16, 16, {8, 1}, e2m1(packed(4, 0)), number(e4m3, 0, 1)});
  formats.push_back({"mlx-mxfp8", -1, 32, 32, {32, 1}, number(e4m3, 0), number(e8m0, 0, 1)});
}

/// What GPTQ, AWQ and compressed-tensors become: intB is code - 2^(B-1), and uintB has a zero point for each group.
std::vector<Format> integer_formats() {
  using enum Encoding;
  std::vector<Format> formats;
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const int group : {32, 64, 128}) {
      for (const auto& [type, type_name] : {std::pair{f16, "f16"}, {bf16, "bf16"}, {f32, "f32"}}) {
        Format format{.name = fmt::format("int{}-g{}-{}", bits, group, type_name),
                      .block = group,
                      .group = group,
                      .block_bytes = {group * bits / 8, type == f32 ? 4 : 2},
                      .code = whole(packed(bits, 0), {}, 1 << (bits - 1)),
                      .scale = number(type, 0, 1),
                      .read_only = true};
        formats.push_back(format);
        format.name = fmt::format("u{}", format.name);
        format.block_bytes[2] = 1;
        format.code.bias = 0;
        format.min = number(integer, 0, 2);
        format.min_sign = -1;
        format.has_zero_points = true;
        formats.push_back(std::move(format));
      }
    }
  }
  return formats;
}

void add_recoded_formats(std::vector<Format>& formats) {
  const Field trits{.encoding = Encoding::trits, .bias = 1};
  formats.push_back({"TQ1_0", 34, 256, 256, {54}, trits, half(52)});
  formats.back().runs_as = "ternary";
  formats.back().read_only = true;
  formats.push_back({"F8_E4M3", 43, 1, 1, {1}, number(Encoding::e4m3, 0)});
  formats.back().runs_as = "FP8";
  formats.back().read_only = true;
}

struct FormatTable {
  std::vector<Format> formats = gguf_formats();
  size_t typical = 0;  // these come first

  FormatTable() {
    add_mlx_formats(formats);
    add_read_only_formats(formats);
    constexpr std::array kTypical{"int4-g128-f16", "int8-g64-bf16", "uint4-g32-f16", "uint3-g128-f32"};
    const auto is_typical = [&](const Format& format) { return std::ranges::count(kTypical, format.name) > 0; };
    const std::vector<Format> integers = integer_formats();
    std::ranges::copy_if(integers, std::back_inserter(formats), is_typical);
    typical = formats.size();
    std::ranges::remove_copy_if(integers, std::back_inserter(formats), is_typical);
    add_recoded_formats(formats);
  }
};

const FormatTable& format_table() {
  static const FormatTable table;
  return table;
}

}  // namespace

std::span<const Format> all_formats() { return format_table().formats; }
std::span<const Format> typical_formats() { return all_formats().first(format_table().typical); }

}  // namespace bitmill
