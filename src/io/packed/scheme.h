// What `quantization_config` says that a layer's own arrays cannot. Bits, groups and symmetry come from those, so a
// checkpoint may mix them, whatever its rules for choosing layers.
#pragma once

#include <cstdint>
#include <string>

#include "io/json.h"

namespace bitmill::packed {

/// What an array named `qweight` holds.
enum class Qweight { unknown, gptq, gptq_zero_less_one, awq };

struct Scheme {
  Qweight qweight = Qweight::unknown;
  int64_t group = 0;         // the usual one, needed where it does not divide a row
  int64_t block_rows = 128;  // that share one of FP8's scales
  int64_t block_cols = 128;
  bool e4m3_activations = false;  // for every layer whose weights are FP8
  std::string refusal;            // why no such layer can be read, as in "is quantized by ..."
};

Scheme read_scheme(const Json& config);

}  // namespace bitmill::packed
