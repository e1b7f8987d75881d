// Moves some rows of a layer into its format.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/half.h"
#include "base/sizes.h"
#include "io/packed/layer.h"

namespace bitmill::packed {
namespace {

constexpr int64_t kTaskRows = 128;  // 64 bytes of each row of AWQ's array
constexpr std::array kAwqOutputOfNibble = {0, 2, 4, 6, 1, 3, 5, 7};
constexpr std::array kAwqNibbleOfOutput = {0, 4, 1, 5, 2, 6, 3, 7};

template <class T>
T load(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(std::byte* data, int64_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

float load_float(const std::byte* data, int64_t index, Encoding encoding) {
  switch (encoding) {
    case Encoding::f16: return f16_to_float(load<uint16_t>(data, index));
    case Encoding::bf16: return bf16_to_float(load<uint16_t>(data, index));
    case Encoding::e8m0: return std::ldexp(1.0F, load<uint8_t>(data, index) - 127);
    default: return load<float>(data, index);
  }
}

void store_float(std::byte* data, int64_t index, Encoding encoding, float value) {
  if (encoding == Encoding::f32) return store(data, index, value);
  store<uint16_t>(data, index, encoding == Encoding::f16 ? float_to_f16(value) : float_to_bf16(value));
}

/// Nibble j of word i becomes nibble i of word j: quarters change places, then their quarters, then single nibbles.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  const auto swap_blocks = [&](int size, uint32_t low) {
    for (int i = 0; i < 8; i = (i + size + 1) & ~size) {
      const uint32_t difference = (words[i] >> 4 * size ^ words[i + size]) & low;
      words[i] ^= difference << 4 * size;
      words[i + size] ^= difference;
    }
  };
  swap_blocks(4, 0x0000FFFFU);
  swap_blocks(2, 0x00FF00FFU);
  swap_blocks(1, 0x0F0F0F0FU);
}

/// Rows [first, last) of the layer, into streams that start with `first`.
struct Task {
  const Layer& layer;
  int64_t first;
  int64_t last;
  std::array<std::byte*, kMaxStreams> to;

  void move_codes() const {
    const std::byte* from = layer.matrix.streams[0];
    const int64_t words = layer.matrix.row_bytes(0) / 4;
    if (layer.codes == Codes::awq) return move_awq_codes(from, words);
    if (layer.codes == Codes::rows && layer.column_order) {
      std::memcpy(to[0], from + first * words * 4, (last - first) * words * 4);
    } else if (layer.codes == Codes::int8) {
      for (int64_t i = 0; i < (last - first) * words; ++i)
        store(to[0], i, load<uint32_t>(from, first * words + i) ^ 0x80808080U);
    } else if (layer.codes == Codes::gptq) {
      constexpr int64_t kLine = 16;  // words of a cache line, so that each is written whole
      for (int64_t start = 0; start < words; start += kLine) {
        for (int64_t row = first; row < last; ++row) {
          for (int64_t word = start; word < std::min(start + kLine, words); ++word) {
            store(to[0], (row - first) * words + word, load<uint32_t>(from, word * layer.matrix.rows + row));
          }
        }
      }
    }
  }

  void move_awq_codes(const std::byte* from, int64_t words) const {
    for (int64_t word = 0; word < words; ++word) {
      for (int64_t column = first / 8; column * 8 < last; ++column) {
        std::array<uint32_t, 8> square{};
        for (int i = 0; i < 8; ++i) square[i] = load<uint32_t>(from, (word * 8 + i) * (layer.matrix.rows / 8) + column);
        transpose_nibbles(square);
        for (int i = 0; i < 8; ++i) {
          const int64_t row = column * 8 + kAwqOutputOfNibble[i];
          if (row >= first && row < last) store(to[0], (row - first) * words + word, square[i]);
        }
      }
    }
  }

  void sort_columns() const {
    const int bits = layer.matrix.format->code.bits();
    const int64_t bytes = layer.matrix.row_bytes(0);
    std::vector<std::byte> unsorted(bytes + 1);  // a code is read as two bytes
    for (std::byte* out = to[0]; out < to[0] + (last - first) * bytes;) {
      std::memcpy(unsorted.data(), out, bytes);
      uint64_t pending = 0;
      int used = 0;
      for (const int64_t column : *layer.column_order) {
        const uint64_t window = load<uint16_t>(&unsorted[column * bits / 8], 0);
        pending |= (window >> column * bits % 8 & ((1U << bits) - 1)) << used;
        used += bits;
        if (used < 32) continue;
        store(out, 0, static_cast<uint32_t>(pending));
        out += 4;
        pending >>= 32;
        used -= 32;
      }
    }
  }

  void move_scales() const {
    const Format& format = *layer.matrix.format;
    const Scales& from = layer.scales;
    const int64_t groups = layer.matrix.cols / format.group;
    const int64_t height = layer.matrix.rows / layer.experts;
    for (int64_t row = first; row < last; ++row) {
      const int64_t start = row / height * from.expert_stride + row % height / from.rows * from.row_stride;
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t source = group * format.group / from.cols;
        const float scale = load_float(from.data, start + source * from.col_stride, from.encoding);
        if (!std::isfinite(scale))
          fail(ErrorKind::bad_file, "tensor {} has the scale {} in row {}", layer.name, scale, row);
        const int64_t index = (row - first) * groups + group;
        store_float(to[1], index, format.scale.encoding, scale);
        if (format.has_zero_points) store(to[2], index, static_cast<uint8_t>(zero_of(layer, row, source)));
      }
    }
  }
};

}  // namespace

int32_t zero_of(const Layer& layer, int64_t row, int64_t group) {
  const Zeros& zeros = layer.zeros;
  const int bits = layer.matrix.format->code.bits();
  if (zeros.data == nullptr) return 1 << (bits - 1);
  const uint32_t mask = (1U << bits) - 1;
  const int64_t bit = (layer.codes == Codes::awq ? row / 8 * 8 + kAwqNibbleOfOutput[row % 8] : row) * bits;
  const auto word = [&](int64_t index) {
    return load<uint32_t>(zeros.data, group * zeros.group_stride + index * zeros.word_stride);
  };
  uint64_t window = word(bit / 32);
  if (bit % 32 + bits > 32) window |= uint64_t{word(bit / 32 + 1)} << 32;
  // GPTQModel takes the ones from the whole word, so that a zero of 0 borrows from its neighbour. This undoes that.
  if (zeros.less_one && 32 % bits == 0) return static_cast<int32_t>((window + UINT32_MAX / mask) >> bit % 32 & mask);
  const auto stored = static_cast<uint32_t>(window >> bit % 32 & mask);
  if (zeros.less_one && stored == mask) {
    fail(ErrorKind::unsupported, "has a 3-bit zero point of -1, on which GPTQ's writers disagree; save it as gptq_v2");
  }
  return static_cast<int32_t>(stored) + (zeros.less_one ? 1 : 0);
}

OwnedMatrix unpack_rows(const Layer& layer, int64_t first, int64_t count, int threads) {
  OwnedMatrix result{layer.matrix.row_range(first, count)};
  Matrix& matrix = result.matrix;
  const int first_stream = layer.codes == Codes::rows && !layer.column_order ? 1 : 0;  // such codes stay in the file
  result.storage =
      std::make_unique_for_overwrite<std::byte[]>(matrix.bytes() - first_stream * count * matrix.row_bytes(0));
  std::array<std::byte*, kMaxStreams> streams{};
  std::byte* next = result.storage.get();
  for (int s = first_stream; s < kMaxStreams && matrix.row_bytes(s) > 0; next += count * matrix.row_bytes(s++)) {
    matrix.streams[s] = streams[s] = next;
  }
  const auto run = [&](int64_t i) {
    Task task{layer, first + i * kTaskRows, first + std::min(count, (i + 1) * kTaskRows), streams};
    for (int s = first_stream; s < kMaxStreams; ++s) task.to[s] += i * kTaskRows * matrix.row_bytes(s);
    task.move_codes();
    if (layer.column_order) task.sort_columns();
    task.move_scales();
  };
  parallel_for(ceil_div(count, kTaskRows), run, threads);
  return result;
}

}  // namespace bitmill::packed
