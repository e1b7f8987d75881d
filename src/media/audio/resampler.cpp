#include "media/audio/resampler.h"

#include <soxr.h>

#include <utility>

#include "base/error.h"
#include "media/shared_library.h"

namespace bitmill {
namespace {

struct Soxr {
  SharedLibrary library{{"libsoxr.so.0", "libsoxr.0.dylib"}, "changing the sample rate", "libsoxr0"};
  BITMILL_LIBRARY_FUNCTION(soxr_create);
  BITMILL_LIBRARY_FUNCTION(soxr_process);
  BITMILL_LIBRARY_FUNCTION(soxr_delete);
};

const Soxr& soxr_functions() {
  static const Soxr functions;
  return functions;
}

void check(soxr_error_t error) {
  if (error != nullptr) fail(ErrorKind::invalid_argument, "the sample rate cannot be changed: {}", error);
}

}  // namespace

Resampler::Resampler(int64_t from, int64_t to, SampleSink sink) : sink_(std::move(sink)) {
  if (from == to) return;
  soxr_error_t error = nullptr;
  // The defaults are floats, high quality and one thread.
  soxr_t state = soxr_functions().soxr_create(static_cast<double>(from), static_cast<double>(to), 1, &error, nullptr,
                                              nullptr, nullptr);
  check(error);
  state_ = std::shared_ptr<soxr>(state, soxr_functions().soxr_delete);
  output_.resize(1 << 16);
}

void Resampler::push(std::span<const float> samples) {
  if (!samples.empty()) state_ ? process(samples.data(), samples.size()) : sink_(samples);
}

void Resampler::finish() {
  if (state_) process(nullptr, 0);
}

void Resampler::process(const float* samples, size_t count) {
  for (size_t made = 1; samples != nullptr ? count > 0 : made > 0;) {
    size_t taken = 0;
    check(soxr_functions().soxr_process(static_cast<soxr_t>(state_.get()), samples, count, &taken, output_.data(),
                                        output_.size(), &made));
    sink_(std::span(output_).first(made));
    if (samples != nullptr) samples += taken;
    count -= taken;
  }
}

}  // namespace bitmill
