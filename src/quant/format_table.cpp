// The formats. Positions are in bits from the start of a block.
#include <fmt/core.h>

#include <vector>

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

}  // namespace

std::span<const Format> all_formats() {
  static const std::vector<Format> formats = [] {
    std::vector<Format> all = gguf_formats();
    add_mlx_formats(all);
    return all;
  }();
  return formats;
}

}  // namespace bitmill
