// A pass along each axis, in fixed point and rounded to bytes in between. When shrinking, the filter is widened by the
// same factor, so that every pixel counts.
#include "media/image/resize.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace bitmill {
namespace {

constexpr int kFractionBits = 22;  // leaves room for a byte, a sign, and a filter's overshoot
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

double radius_of(Resampling filter) {
  return filter == Resampling::lanczos ? 3 : filter == Resampling::bicubic ? 2 : 1;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }

double weight_at(Resampling filter, double distance) {
  constexpr double kSlope = -0.5;  // of Keys's cubic, at a distance of 1
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == Resampling::bilinear) return 1 - x;
  if (filter == Resampling::lanczos) return sinc(x) * sinc(x / 3);
  return x < 1 ? ((kSlope + 2) * x - (kSlope + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * kSlope;
}

/// One output's weights, for the inputs from `first` on.
struct Taps {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

std::vector<Taps> taps_for(int64_t inputs, int64_t outputs, Resampling filter) {
  const double step = static_cast<double>(inputs) / static_cast<double>(outputs);
  const double widening = std::max(step, 1.0);
  const double reach = radius_of(filter) * widening;
  std::vector<Taps> all(outputs);
  std::vector<double> exact;
  for (int64_t i = 0; i < outputs; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step;
    const auto nearest = [&](double x) {
      return std::clamp(static_cast<int64_t>(std::floor(x + 0.5)), int64_t{0}, inputs);
    };
    all[i].first = nearest(centre - reach);
    exact.clear();
    for (int64_t x = all[i].first; x < nearest(centre + reach); ++x) {
      exact.push_back(weight_at(filter, (static_cast<double>(x) - centre + 0.5) * (1 / widening)));
    }
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) {
      all[i].weights.push_back(static_cast<int32_t>(std::lround(weight / total * (1 << kFractionBits))));
    }
  }
  return all;
}

uint8_t to_byte(int32_t sum) { return static_cast<uint8_t>(std::clamp(sum >> kFractionBits, 0, 255)); }

Pixels with_width(Pixels image, int64_t width, Resampling filter) {
  if (width == image.size.width) return image;
  const std::vector<Taps> columns = taps_for(image.size.width, width, filter);
  Pixels result{{width, image.size.height}};
  uint8_t* to = result.bytes.data();
  for (int64_t y = 0; y < image.size.height; ++y) {
    for (const Taps& taps : columns) {
      const uint8_t* from = image.at(taps.first, y);
      int32_t red = kHalf, green = kHalf, blue = kHalf;
      for (const int32_t weight : taps.weights) {
        red += weight * *from++;
        green += weight * *from++;
        blue += weight * *from++;
      }
      *to++ = to_byte(red);
      *to++ = to_byte(green);
      *to++ = to_byte(blue);
    }
  }
  return result;
}

Pixels with_height(Pixels image, int64_t height, Resampling filter) {
  if (height == image.size.height) return image;
  Pixels result{{image.size.width, height}};
  std::vector<int32_t> sums(image.size.width * Pixels::kChannels);
  uint8_t* to = result.bytes.data();
  for (const Taps& taps : taps_for(image.size.height, height, filter)) {
    std::ranges::fill(sums, kHalf);
    const uint8_t* from = image.at(0, taps.first);
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += weight * *from++;
    }
    to = std::transform(sums.begin(), sums.end(), to, to_byte);
  }
  return result;
}

}  // namespace

Pixels resized(Pixels image, Extent size, Resampling filter) {
  // The order shows in the rounding. Like Pillow 13, start with the height where that saves much work.
  if (image.size.height - size.height > std::max<int64_t>(2 * (image.size.width - size.width), 0)) {
    image = with_height(std::move(image), size.height, filter);
  }
  return with_height(with_width(std::move(image), size.width, filter), size.height, filter);
}

Pixels cropped(const Pixels& image, const Region& region) {
  Pixels part{region.size};
  for (int64_t y = 0; y < region.size.height; ++y) {
    std::copy_n(image.at(region.left, region.top + y), region.size.width * Pixels::kChannels, part.at(0, y));
  }
  return part;
}

}  // namespace bitmill
