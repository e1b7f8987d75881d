#include "media/image/decode.h"

#include <algorithm>
#include <utility>

#include "media/image/codecs.h"

namespace bitmill {
namespace {

/// `full` times `share` / 255, rounded.
int part_of(int full, int share) { return (full * share + 127) / 255; }

/// In place. A JPEG file holds each ink inverted, so that 255 is none.
void drop_fourth_channel(std::vector<uint8_t>& bytes, bool is_black) {
  const size_t pixels = bytes.size() / 4;
  uint8_t* data = bytes.data();
  for (size_t i = 0; i < pixels; ++i) {
    const int fourth = data[4 * i + 3];
    for (size_t c = 0; c < 3; ++c) {
      data[3 * i + c] = static_cast<uint8_t>((is_black ? fourth : 255) - part_of(255 - data[4 * i + c], fourth));
    }
  }
  bytes.resize(3 * pixels);
}

Pixels turned_upright(const Pixels& stored, const ImageHeader& header) {
  const int turn = header.orientation;
  const bool from_right = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool from_bottom = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  Pixels upright{header.upright()};
  for (int64_t y = 0; y < upright.size.height; ++y) {
    for (int64_t x = 0; x < upright.size.width; ++x) {
      const auto [column, row] = turn < 5 ? std::pair(x, y) : std::pair(y, x);
      std::copy_n(stored.at(from_right ? stored.size.width - 1 - column : column,
                            from_bottom ? stored.size.height - 1 - row : row),
                  Pixels::kChannels, upright.at(x, y));
    }
  }
  return upright;
}

}  // namespace

Pixels decode_image(std::string_view file, std::string_view name) {
  const ImageHeader header = read_image_header(file, name);
  const auto decode = header.kind == ImageKind::jpeg  ? codecs::decode_jpeg
                      : header.kind == ImageKind::png ? codecs::decode_png
                                                      : codecs::decode_webp;
  codecs::Samples samples = decode(file, header, name);
  if (samples.channels == 4) drop_fourth_channel(samples.bytes, header.is_cmyk);
  Pixels stored{header.stored, std::move(samples.bytes)};
  if (header.orientation == 1) return stored;
  return turned_upright(stored, header);
}

}  // namespace bitmill
