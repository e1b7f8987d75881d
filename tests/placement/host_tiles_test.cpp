// The CPU's product with the GPU's tiles, against the reference decoder.
#include "backends/gpu/host_tiles.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "backends/devices.h"
#include "gpu/kernels/tiles/weights.h"
#include "placement/random_qwen.h"
#include "quant/encode.h"

namespace bitmill::gpu {
namespace {

/// For the integer formats that the encoder does not write.
OwnedMatrix random_integers(const Format& format, int64_t cols, std::mt19937& random) {
  OwnedMatrix made{{&format, kTileRows, cols}, nullptr};
  made.storage = std::make_unique<std::byte[]>(made.matrix.bytes());
  std::byte* next = made.storage.get();
  for (int s = 0; s < kMaxStreams; next += kTileRows * made.matrix.row_bytes(s++)) {
    made.matrix.streams[s] = next;
    for (const Field* field : {&format.code, &format.scale, &format.min}) {
      if (!*field || field->stream != s) continue;
      const int count = format.block / format.weights_of(*field);
      for (int64_t i = 0; i < kTileRows * cols / format.block * count; ++i) {
        uint32_t bits = 0;
        do {
          bits = random() >> (32 - field->bits());
        } while (field == &format.scale ? !(field->value(bits) > 0.25F && field->value(bits) < 2)
                                        : std::isnan(field->value(bits)));
        field->write(next + i / count * format.block_bytes[s], static_cast<int>(i % count), bits);
      }
    }
  }
  return made;
}

TEST(HostTiles, AgreeWithTheDecodedWeightsInEveryFormatThatTheyTake) {
  const auto device = open_device("sim");
  std::mt19937 random(1);
  int tested = 0;
  for (const Format& format : typical_formats()) {
    // A tile of each width that the format has; the narrowest with padding, and three of the widest.
    for (const int64_t cols : std::set{std::max(format.block, 32), std::max(format.block, 128), 768}) {
      if (format.is_dense() || !HostTiles::supports(TileLayout(format, cols))) continue;
      ++tested;
      std::vector<float> values((kTileRows + 1) * cols);
      for (float& value : values) value = std::normal_distribution<float>(0.002F, 0.01F)(random);
      const std::span<const float> x = std::span(values).last(cols);
      const Matrix plain{find_format("F32"), kTileRows, cols, {reinterpret_cast<const std::byte*>(values.data())}};
      const OwnedMatrix quantized =
          format.read_only ? random_integers(format, cols, random) : quantize(plain, format, 1);
      std::vector<float> wanted;
      std::vector<float> row(cols);
      for (int i = 0; i < kTileRows; ++i) {
        decode_row(quantized.matrix, i, row);
        wanted.push_back(static_cast<float>(std::inner_product(row.begin(), row.end(), x.begin(), 0.0)));
      }

      const auto weights = device->prepare({.parts = {quantized.matrix}});
      const Segment& segment = segments_of({weights.get()})[0];
      std::vector<std::byte> bytes(segment.expert_tile_bytes());
      device->download(bytes.data(), segment.matrix.streams[0], std::ssize(bytes));
      for (const int width : HostTiles::widths()) {
        const HostTiles tiles(*segment.tiles, cols, width);
        std::vector<HostTiles::Line> columns;
        tiles.spread(x, columns);
        std::vector<float> sums(kTileRows);
        tiles.multiply(bytes.data(), columns.data(), sums.data());
        for (float& sum : sums) sum *= segment.matrix.scale;
        EXPECT_LT(relative_error(sums, wanted), 1e-5) << format.name << " " << width;
      }
    }
  }
  EXPECT_GT(tested, 45);
}

}  // namespace
}  // namespace bitmill::gpu
