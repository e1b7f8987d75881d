#include "selftest/random.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "base/half.h"
#include "base/sizes.h"

namespace bitmill::selftest {
namespace {

constexpr int64_t kPoolWeights = 1 << 17;
/// E4M3 scales take the patterns below this, subnormals too, and a tensor scale brings them to size.
constexpr uint32_t kE4m3Scales = 0x40;

struct Moments {
  float mean = 0;
  float square = 0;

  [[nodiscard]] float variance() const { return square - mean * mean; }
};

/// Of a field whose bits are uniform below `end`.
Moments moments_of(const Field& field, uint32_t end) {
  Moments moments;
  for (uint32_t bits = 0; bits < end; ++bits) {
    const float value = std::isnan(field.value(bits)) ? 0 : field.value(bits);
    moments.mean += value / static_cast<float>(end);
    moments.square += value * value / static_cast<float>(end);
  }
  return moments;
}

/// Of a codebook's weights. Signs, or else the codebook's symmetry, make their mean zero.
Moments moments_of(const Field& code) {
  const Codebook& book = *code.codebook;
  Moments moments;
  for (const uint32_t entry : book.entries) {
    for (int i = 0; i < book.width; ++i) moments.square += std::pow(code.value(entry >> 4 * i & 7), 2.0F);
  }
  moments.square /= static_cast<float>(book.entries.size() * book.width);
  return moments;
}

uint32_t bits_near(Encoding encoding, float value) {
  switch (encoding) {
    case Encoding::f16: return float_to_f16(value);
    case Encoding::bf16: return float_to_bf16(value);
    case Encoding::e8m0: return static_cast<uint32_t>(127 + std::lround(std::log2(std::abs(value))));
    default: return std::bit_cast<uint32_t>(value);
  }
}

/// Turns a block of random bytes into a valid one. Any bits make a valid integer, so only the floats need setting.
class BlockMaker {
 public:
  BlockMaker(const Format& format, float deviation, Random& random) : f_(format), random_(random), step_(deviation) {
    if (f_.is_dense()) return;
    code_ = f_.code.codebook != nullptr ? moments_of(f_.code) : moments_of(f_.code, 1U << f_.code.bits());
    float variance = code_.variance() * (f_.has_zero_points ? 2.0F : 1.0F);
    if (f_.outer_scale || f_.scale.encoding == Encoding::e4m3) {
      const Moments scale = moments_of(f_.scale, f_.outer_scale ? 1U << f_.scale.bits() : kE4m3Scales);
      variance = code_.square * scale.square - std::pow(code_.mean * scale.mean, 2.0F);
      if (f_.outer_min) variance += code_.mean * code_.mean * scale.variance();
    }
    step_ = deviation / std::sqrt(variance);
  }

  [[nodiscard]] float tensor_scale() const { return f_.scale.encoding == Encoding::e4m3 ? step_ : 1; }

  void make(const std::array<std::byte*, kMaxStreams>& block, float size) {
    const auto set_bits = [&](const Field& field, int index, uint32_t bits) {
      if (field.pieces == 1) {
        std::memcpy(block[field.stream] + field.low.position(index) / 8, &bits, field.bits() / 8);
        return;
      }
      for (int bit = 0; bit < field.bits(); ++bit) {
        const int at = field.low.position(bit / field.low.width) + bit % field.low.width;
        std::byte& byte = block[field.stream][at / 8];
        byte = (byte & ~(std::byte{1} << at % 8)) | static_cast<std::byte>(bits >> bit & 1U) << at % 8;
      }
    };
    const auto set = [&](const Field& field, int index, float value) {
      if (field) set_bits(field, index, bits_near(field.encoding, value));
    };
    const auto set_pair = [&](const Field& scale, const Field& min, int index) {
      const float sign = f_.outer_min || random_.below(2) == 0 ? 1 : -1;
      const float value = sign * size * step_ * random_.uniform(0.5F, 1.5F);
      set(scale, index, value);
      if (f_.has_zero_points) return set_bits(min, index, random_.below(1U << f_.code.bits()));
      set(min, index, -f_.min_sign * value * code_.mean * random_.uniform(0.8F, 1.2F));
    };
    if (f_.is_dense()) return set(f_.code, 0, size * step_ * random_.normal());
    for (int i = 0; f_.code.encoding == Encoding::e4m3 && i < f_.block; ++i) {
      if (std::isnan(f_.code.value(f_.code.read(block[f_.code.stream], i)))) set_bits(f_.code, i, 0);
    }
    if (f_.outer_scale) return set_pair(f_.outer_scale, f_.outer_min, 0);
    for (int group = 0; group < f_.block / f_.group; ++group) {
      if (f_.scale.encoding == Encoding::e4m3) {
        set_bits(f_.scale, group, random_.below(kE4m3Scales));
      } else {
        set_pair(f_.scale, f_.min, group);
      }
    }
  }

 private:
  const Format& f_;
  Random& random_;
  float step_;  // the typical outermost scale
  Moments code_;
};

}  // namespace

uint64_t Random::bits() {
  uint64_t z = state_ += 0x9E3779B97F4A7C15U;
  z = (z ^ z >> 30U) * 0xBF58476D1CE4E5B9U;
  z = (z ^ z >> 27U) * 0x94D049BB133111EBU;
  return z ^ z >> 31U;
}

float Random::uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(bits() >> 40U) * 0x1p-24F;
}

float Random::normal() {
  const float radius = std::sqrt(-2 * std::log(1 - uniform(0, 1)));
  return radius * std::cos(uniform(0, 2 * std::numbers::pi_v<float>));
}

std::vector<float> Random::normals(int64_t count, float deviation, float mean) {
  std::vector<float> values(count);
  for (float& value : values) value = mean + deviation * normal();
  return values;
}

std::vector<int32_t> Random::permutation(int64_t count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

const Format& format_named(std::string_view name) {
  const Format* format = find_format(name);
  if (format == nullptr) fail(ErrorKind::invalid_argument, "unknown format '{}'", name);
  return *format;
}

float size_factor(const Format& format, Sizes sizes, int64_t row, int64_t column) {
  const bool narrow = (format.outer_scale ? format.outer_scale : format.scale).encoding == Encoding::f16;
  if (sizes == Sizes::usual || sizes == Sizes::by_matrix) return 1;
  if (sizes == Sizes::by_column)
    return column / (format.is_dense() ? 1 : 256) % 2 == 0 ? 1 : narrow ? 0x1p-12F : 0x1p-18F;
  const float small = narrow ? 0x1p-12F : 0x1p-40F;
  const float large = narrow ? 0x1p24F : 0x1p40F;
  return std::array<float, kSizeCycle>{small, large, 1, small, large}[row % kSizeCycle];
}

RandomMatrix::RandomMatrix(const Format& format, int64_t rows, int64_t cols, float deviation, Random& random,
                           Sizes sizes)
    : matrix_{&format, rows, cols} {
  const int64_t blocks = checked_mul(rows, cols / format.block);
  const int64_t pool = sizes != Sizes::usual ? blocks : std::min(blocks, kPoolWeights / format.block + 1);
  for (int s = 0; s < kMaxStreams; ++s) streams_[s].resize(blocks * format.block_bytes[s]);

  BlockMaker maker(format, deviation, random);
  matrix_.scale = maker.tensor_scale();
  for (int64_t i = 0; i < pool; ++i) {
    std::array<std::byte*, kMaxStreams> block{};
    for (int s = 0; s < kMaxStreams; ++s) {
      block[s] = streams_[s].data() + i * format.block_bytes[s];
      std::generate_n(block[s], format.block_bytes[s], [&] { return static_cast<std::byte>(random.bits()); });
    }
    maker.make(block, size_factor(format, sizes, i * format.block / cols, i * format.block % cols));
  }
  for (int s = 0; s < kMaxStreams; ++s) {
    std::vector<std::byte>& bytes = streams_[s];
    const size_t period = pool * format.block_bytes[s];
    for (size_t at = period; at < bytes.size(); at += period) {
      std::memcpy(&bytes[at], bytes.data(), std::min(period, bytes.size() - at));
    }
    matrix_.streams[s] = bytes.data();
  }
}

RandomWeights::RandomWeights(const WeightSpec& spec, Random& random)
    : source_{.experts = spec.experts, .gated = spec.gated} {
  std::vector<PartSpec> parts = spec.parts;
  if (spec.gated) parts.push_back(spec.parts.front());
  const float deviation = 1 / std::sqrt(static_cast<float>(spec.cols));
  // The up rows are one further on in the cycle of sizes than their gate rows.
  const auto first_row = [&](size_t part) {
    return spec.gated && spec.sizes == Sizes::by_row ? static_cast<int64_t>(part) : 0;
  };
  for (size_t i = 0; i < parts.size(); ++i) {
    const int64_t rows = first_row(i) + parts[i].rows + (spec.experts - 1) * kExpertStep;
    matrices_.emplace_back(format_named(parts[i].format), rows, spec.cols, deviation, random, spec.sizes);
  }
  for (int64_t expert = 0; expert < spec.experts; ++expert) {
    for (size_t i = 0; i < parts.size(); ++i) {
      source_.parts.push_back(matrices_[i].matrix().row_range(first_row(i) + expert * kExpertStep, parts[i].rows));
      if (spec.sizes == Sizes::by_matrix) source_.parts.back().scale *= random.uniform(0.5F, 2);
    }
  }
}

}  // namespace bitmill::selftest
