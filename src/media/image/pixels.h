// An image in memory, and the ways of measuring it.
#pragma once

#include <cstdint>
#include <vector>

namespace bitmill {

struct Extent {
  int64_t width = 0;
  int64_t height = 0;

  bool operator==(const Extent&) const = default;
  [[nodiscard]] int64_t area() const { return width * height; }
};

struct Region {
  int64_t left = 0;
  int64_t top = 0;
  Extent size;
};

/// With Pillow's numbers, which checkpoints use too.
enum class Resampling { lanczos = 1, bilinear = 2, bicubic = 3 };

/// Rows from the top, with a byte each of red, green and blue for a pixel.
struct Pixels {
  static constexpr int64_t kChannels = 3;

  Extent size;
  std::vector<uint8_t> bytes = std::vector<uint8_t>(size.area() * kChannels);

  [[nodiscard]] uint8_t* at(int64_t x, int64_t y) { return bytes.data() + (y * size.width + x) * kChannels; }
  [[nodiscard]] const uint8_t* at(int64_t x, int64_t y) const {
    return bytes.data() + (y * size.width + x) * kChannels;
  }
};

}  // namespace bitmill
