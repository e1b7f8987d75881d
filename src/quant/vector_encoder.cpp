// The encoder for a codebook of four magnitudes, with a sign bit for each weight and an odd scale for each group:
// IQ3_S.
//
// Most points of the grid are not in the codebook, so rounding is a search. While scales are tried it looks only at the
// entries nearest to the weights' cell of the grid. The last pass, which decides the codes, looks at all.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/half.h"
#include "quant/encoder.h"

namespace bitmill {
namespace vector_search {

#include "quant/lanes/emphasis.h"

constexpr int kWidth = 4, kDigits = 8, kGroup = 32, kGroups = BlockPlan::kMaxBlock / kGroup;
constexpr int kNeighbours = 16;
constexpr float kLargestScale = 31;

using Four = float __attribute__((vector_size(16)));
using FourIndices = int32_t __attribute__((vector_size(16)));

/// Four entries of the codebook, side by side.
struct Entries {
  std::array<Four, kWidth> values;
  FourIndices indices;
};

class Codes {
 public:
  explicit Codes(const Field& code) : code_(code) {
    std::vector<int> indices(code.codebook->entries.size());
    std::iota(indices.begin(), indices.end(), 0);
    append(indices, all_);
    // A cell lies between two digits on each axis.
    for (int cell = 0; cell < kCells; ++cell) {
      std::vector<std::pair<float, int>> by_distance;
      for (const Entries& four : all_) {
        Four distance{};
        for (int i = 0, rest = cell; i < kWidth; ++i, rest /= kDigits - 1) {
          const Four apart = four.values[i] - static_cast<float>(2 * (rest % (kDigits - 1)) + 2);
          distance += apart * apart;
        }
        for (int lane = 0; lane < 4; ++lane) by_distance.emplace_back(float{distance[lane]}, int{four.indices[lane]});
      }
      std::partial_sort(by_distance.begin(), by_distance.begin() + kNeighbours, by_distance.end());
      for (int i = 0; i < kNeighbours; ++i) indices[i] = by_distance[i].second;
      append(std::span(indices).first(kNeighbours), neighbours_);
    }
  }

  [[nodiscard]] float value(int index, int i) const { return all_[index / 4].values[i][index % 4]; }

  /// The entry of least error, for sizes in units of the scale.
  [[nodiscard]] int nearest(const std::array<float, kWidth>& sizes, const float* emphasis, bool among_all) const {
    int cell = 0;
    for (int i = kWidth - 1; i >= 0; --i) {
      cell = cell * (kDigits - 1) + static_cast<int>(std::clamp((sizes[i] - 1) / 2, 0.0F, kDigits - 2.0F));
    }
    Four least = std::numeric_limits<float>::infinity() - Four{};
    FourIndices best{};
    for (const Entries& four :
         among_all ? all_ : std::span(neighbours_).subspan(cell * kNeighbours / 4, kNeighbours / 4)) {
      Four error{};
      for (int i = 0; i < kWidth; ++i) error += (four.values[i] - sizes[i]) * (four.values[i] - sizes[i]) * emphasis[i];
      best = error < least ? four.indices : best;
      least = error < least ? error : least;
    }
    int lane = 0;
    for (int other = 1; other < 4; ++other) lane = least[other] < least[lane] ? other : lane;
    return best[lane];
  }

 private:
  static constexpr int kCells = (kDigits - 1) * (kDigits - 1) * (kDigits - 1) * (kDigits - 1);

  void append(std::span<const int> indices, std::vector<Entries>& list) const {
    for (size_t n = 0; n < indices.size(); ++n) {
      if (n % 4 == 0) list.emplace_back();
      list.back().indices[n % 4] = indices[n];
      for (int i = 0; i < kWidth; ++i) {
        list.back().values[i][n % 4] = code_.value(code_.codebook->entries[indices[n]] >> 4 * i & 7);
      }
    }
  }

  const Field& code_;
  std::vector<Entries> all_;
  std::vector<Entries> neighbours_;  // of each cell
};

/// A group's codes q for its sizes x, with the emphasized sums that give the error at any scale.
struct Rounding {
  std::array<int, kGroup / kWidth> indices{};
  float qq = 0;
  float qx = 0;

  [[nodiscard]] float best_scale() const { return qx / qq; }
  /// How much less the error is than with a scale of zero.
  [[nodiscard]] float gain(float scale) const { return scale * (2 * qx - scale * qq); }
};

class Block {
 public:
  Block(const Codes& codes, const float* weights, const float* importance) : codes_(codes), weights_(weights) {
    // In units of the largest weight, so that no square overflows or vanishes.
    for (int i = 0; i < kGroups * kGroup; ++i) unit_ = std::max(unit_, std::abs(weights[i]));
    for (int i = 0; i < kGroups * kGroup; ++i) {
      sizes_[i] = std::abs(weights[i]) / unit_;
      emphasis_[i] = importance != nullptr ? importance[i] : 1;
    }
    for (int g = 0; g < kGroups; ++g) {
      shares_[g] = std::accumulate(&emphasis_[g * kGroup], &emphasis_[g * kGroup] + kGroup, 1e-30F);
      emphasize(&sizes_[g * kGroup], &emphasis_[g * kGroup], kGroup);
    }
  }

  /// False if the weights are too large for the format.
  bool write(const Format& format, std::byte* out) const {
    std::array<float, kGroups> wanted{};
    for (int g = 0; g < kGroups; ++g) wanted[g] = free_scale(g);
    const float step = std::max(std::ranges::max(wanted), 1e-6F) / kLargestScale;
    std::memset(out, 0, format.block_bytes[0]);
    float qq = 0, qx = 0;
    for (int g = 0; g < kGroups; ++g) {
      const int bits = scale_bits(g, wanted[g], step);
      const auto odd = static_cast<float>(2 * bits + 1);
      const Rounding rounding = round(g, step * odd, /*among_all=*/true);
      qq += shares_[g] * odd * odd * rounding.qq;
      qx += shares_[g] * odd * rounding.qx;
      format.scale.write(out, g, bits);
      for (int v = 0; v < kGroup / kWidth; ++v) format.code.write(out, g * kGroup / kWidth + v, rounding.indices[v]);
    }
    for (int i = 0; i < kGroups * kGroup; i += 8) {
      uint32_t signs = 0;
      for (int bit = 0; bit < 8; ++bit) signs |= (weights_[i + bit] < 0 ? 1U : 0U) << bit;
      format.sign.write(out, i / 8, signs);
    }
    const uint16_t outer = float_to_f16(qx / qq * unit_);
    format.outer_scale.write(out, 0, outer);
    return std::isfinite(f16_to_float(outer));
  }

 private:
  [[nodiscard]] Rounding round(int group, float scale, bool among_all = false) const {
    Rounding rounding;
    const float inverse = 1 / scale;
    for (int v = 0; v < kGroup / kWidth; ++v) {
      const float* x = &sizes_[group * kGroup + v * kWidth];
      const float* emphasis = &emphasis_[group * kGroup + v * kWidth];
      rounding.indices[v] =
          codes_.nearest({x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse}, emphasis, among_all);
      for (int i = 0; i < kWidth; ++i) {
        const float q = codes_.value(rounding.indices[v], i);
        rounding.qq += emphasis[i] * q * q;
        rounding.qx += emphasis[i] * q * x[i];
      }
    }
    return rounding;
  }

  /// The group's best scale if any could be stored. Each start takes its largest weight to some code; the lowest suits
  /// weights that are all alike, since four ones are the only such entry.
  [[nodiscard]] float free_scale(int group) const {
    const float peak = std::ranges::max(std::span(sizes_).subspan(group * kGroup, kGroup));
    if (peak < 1e-6F) return 0;
    float best = 0, most = 0;
    for (const float code : {1.0F, 11.0F, 12.0F, 13.0F, 14.0F, 15.0F, 16.0F, 17.0F}) {
      const Rounding rounding = round(group, peak / code);
      if (const float gain = rounding.gain(rounding.best_scale()); gain > most) {
        most = gain;
        best = rounding.best_scale();
      }
    }
    return best;
  }

  /// The best of the storable scales around the wanted one.
  [[nodiscard]] int scale_bits(int group, float wanted, float step) const {
    const auto below = static_cast<int>((wanted / step - 1) / 2);
    int best = 0;
    float most = -std::numeric_limits<float>::infinity();
    for (int bits = std::max(below - 1, 0); bits <= std::min(below + 2, 15); ++bits) {
      const float scale = step * static_cast<float>(2 * bits + 1);
      if (const float gain = round(group, scale).gain(scale); gain > most) {
        most = gain;
        best = bits;
      }
    }
    return best;
  }

  const Codes& codes_;
  const float* weights_;
  float unit_ = 1e-30F;
  std::array<float, kGroups * kGroup> sizes_{};
  std::array<float, kGroups * kGroup> emphasis_{};
  std::array<float, kGroups> shares_{};  // each group's importance
};

float weight_at(const BlockRun& run, int64_t index) {
  if (run.encoding == Encoding::f32) {
    float value = 0;
    std::memcpy(&value, run.weights + index * sizeof value, sizeof value);
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, run.weights + index * sizeof bits, sizeof bits);
  return run.encoding == Encoding::f16 ? f16_to_float(bits) : bf16_to_float(bits);
}

}  // namespace vector_search

bool encode_vectors(const BlockPlan& plan, const BlockRun& run) {
  using namespace vector_search;
  static const Format& format = *find_format("IQ3_S");
  static const Codes codes(format.code);
  invariant(&plan.format == &format, "IQ3_S is the one codebook format that is written");
  std::array<float, BlockPlan::kMaxBlock> weights{};
  for (int64_t block = 0; block < run.count; ++block) {
    for (int i = 0; i < format.block; ++i) weights[i] = weight_at(run, block * format.block + i);
    if (!std::ranges::all_of(weights, [](float weight) { return std::isfinite(weight); })) return false;
    const Block search(codes, weights.data(), run.importance_of(block, format));
    if (!search.write(format, run.out[0] + block * format.block_bytes[0])) return false;
  }
  return true;
}

}  // namespace bitmill
