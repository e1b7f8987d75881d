// Samples become frames as they are decoded, so a long file is never held as samples.
#include "media/audio/spectrogram.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <kissfft/kissfft.hh>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "media/audio/resampler.h"

namespace bitmill {
namespace {

constexpr int64_t kRate = 16'000;
constexpr int64_t kHop = kRate / kFramesPerSecond;
constexpr int64_t kSpan = 400;  // samples of a frame, which is centred on its time
constexpr int64_t kHalf = kSpan / 2;
constexpr float kSilence = -10;  // the floor of a logarithm
constexpr float kRange = 8;      // and all that is further below the file's highest counts as that

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and has 27 more for each factor of 6.4.
double hertz_of(double mels) { return mels < 15 ? mels * 1000 / 15 : 1000 * std::pow(6.4, (mels - 15) / 27); }

/// A triangle of unit area.
struct MelFilter {
  int64_t first_bin = 0;
  std::vector<float> weights;
};

std::vector<MelFilter> mel_filters(int64_t bands) {
  const double step = (15 + 27 * std::log(kRate / 2000.0) / std::log(6.4)) / static_cast<double>(bands + 1);
  std::vector<MelFilter> filters(bands);
  for (int64_t band = 0; band < bands; ++band) {
    const auto corner = [&](int64_t i) { return hertz_of(static_cast<double>(band + i) * step); };
    const double low = corner(0), peak = corner(1), high = corner(2);
    for (int64_t bin = 1; bin < kHalf; ++bin) {  // the first and last bins lie on the outer corners
      const double hertz = static_cast<double>(bin * kRate) / kSpan;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      if (height <= 0) continue;
      if (filters[band].weights.empty()) filters[band].first_bin = bin;
      filters[band].weights.push_back(static_cast<float>(height * 2 / (high - low)));
    }
  }
  return filters;
}

/// Appends a frame's powers for every `kHop` samples. Beyond both ends the sound is mirrored.
class Framer {
 public:
  Framer(int64_t bands, std::vector<float>& powers) : filters_(mel_filters(bands)), powers_(&powers) {
    for (int64_t i = 0; i < kSpan; ++i)
      hann_[i] = static_cast<float>(std::pow(std::sin(std::numbers::pi * static_cast<double>(i) / kSpan), 2));
  }

  [[nodiscard]] int64_t samples() const { return samples_; }

  void push(std::span<const float> more) {
    const bool had_start = samples_ > kHalf;
    samples_ += std::ssize(more);
    pending_.insert(pending_.end(), more.begin(), more.end());
    if (samples_ <= kHalf) return;
    if (!had_start) {
      const std::vector<float> start(pending_.begin() + 1, pending_.begin() + kHalf + 1);
      pending_.insert(pending_.begin(), start.rbegin(), start.rend());
    }
    drain();
  }

  /// After more than `kHalf` samples.
  void finish() {
    const std::vector<float> end(pending_.rbegin() + 1, pending_.rbegin() + kHalf + 1);
    pending_.insert(pending_.end(), end.begin(), end.end());
    drain();
  }

 private:
  void drain() {
    int64_t used = 0;
    for (; used + kSpan <= std::ssize(pending_) && frames_ < samples_ / kHop; used += kHop, ++frames_)
      add_frame(&pending_[used]);
    pending_.erase(pending_.begin(), pending_.begin() + used);
  }

  void add_frame(const float* samples) {
    if (std::all_of(samples, samples + kSpan, [](float sample) { return sample == 0; })) {
      return powers_->resize(powers_->size() + filters_.size(), kSilence);
    }
    alignas(std::complex<float>) std::array<float, kSpan> windowed{};
    std::transform(hann_.begin(), hann_.end(), samples, windowed.begin(), std::multiplies());
    std::array<std::complex<float>, kHalf> bins;
    fft_.transform_real(windowed.data(), bins.data());
    for (const MelFilter& filter : filters_) {
      float power = 0;
      const std::complex<float>* bin = &bins[filter.first_bin];
      for (const float weight : filter.weights) {
        power += weight * (bin->real() * bin->real() + bin->imag() * bin->imag());
        ++bin;
      }
      if (!std::isfinite(power))
        fail(ErrorKind::invalid_argument, "the sound has samples that are NaN, or far outside -1 to 1");
      powers_->push_back(std::max(std::log10(power), kSilence));
    }
  }

  std::vector<MelFilter> filters_;
  std::array<float, kSpan> hann_{};
  kissfft<float> fft_{kHalf, /*inverse=*/false};
  std::vector<float>* powers_;
  std::vector<float> pending_;  // from the start of the next frame
  int64_t samples_ = 0;
  int64_t frames_ = 0;
};

/// `cells` are levels above the floor. Noise that fades in or is padded with zeros swings too, but unlike speech it
/// never rises above its usual level, which takes `enough` cells with sound to know.
bool swings(std::vector<float> cells, int64_t enough) {
  constexpr float kSwing = 0.8F;  // 8 dB
  std::ranges::sort(cells);
  const std::span audible(std::ranges::upper_bound(cells, 0.0F), cells.end());
  if (std::ssize(audible) >= enough && cells.back() - audible[audible.size() / 2] < kSwing / 2) return false;
  return cells.back() - cells.front() > kSwing;
}

}  // namespace

Spectrogram::Spectrogram(int64_t bands, int64_t window, int64_t rate, double seconds,
                         const std::function<void(const SampleSink&)>& read)
    : bands_(bands) {
  powers_.reserve(std::max(window, static_cast<int64_t>(seconds * kFramesPerSecond) + 1) * bands);
  Framer framer(bands, powers_);
  Resampler resampler(rate, kRate, [&](std::span<const float> samples) { framer.push(samples); });
  read([&](std::span<const float> samples) { resampler.push(samples); });
  resampler.finish();
  frames_ = framer.samples() / kHop;
  seconds_ = static_cast<double>(framer.samples()) / kRate;
  framer.push(std::vector<float>(std::max<int64_t>(window * kHop - framer.samples(), 0)));
  framer.finish();
  highest_ = std::ranges::max(powers_);
}

void Spectrogram::fill_window(int64_t first, std::span<float> window) const {
  const auto rest = std::span(powers_).subspan(first * bands_);
  const auto in_units = [floor = highest_ - kRange](float power) { return (std::max(power, floor) + 4) / 4; };
  const auto end =
      std::ranges::transform(rest.first(std::min(rest.size(), window.size())), window.begin(), in_units).out;
  std::fill(end, window.end(), 0.0F);
}

// Over cells of either size white noise stays within 6 dB, and a syllable still fills one.
bool Spectrogram::is_steady(int64_t first, int64_t count) const {
  const bool is_short = count < kFramesPerSecond;
  const int64_t cell_frames = is_short ? 5 : 20;
  const int64_t cell_bands = is_short ? 16 : 8;
  const float floor = std::max(highest_ - kRange, kSilence + 2);
  const auto all = std::span(powers_).subspan(first * bands_, count * bands_);
  if (count < cell_frames || bands_ < cell_bands) return false;
  for (int64_t band = 0; band + cell_bands <= bands_; band += cell_bands) {
    std::vector<float> cells(count / cell_frames);
    for (int64_t frame = 0; frame < std::ssize(cells) * cell_frames; ++frame) {
      for (const float power : all.subspan(frame * bands_ + band, cell_bands))
        cells[frame / cell_frames] += std::max(power - floor, 0.0F) / static_cast<float>(cell_frames * cell_bands);
    }
    if (swings(std::move(cells), 2 * kFramesPerSecond / cell_frames)) return false;
  }
  return true;
}

}  // namespace bitmill
