// What `quantization_config` says that a layer's own arrays cannot. Bits, groups and symmetry come from those, so a
// checkpoint may mix them, whatever its rules for choosing layers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/json.h"

namespace bitmill::packed {

/// What an array named `qweight` holds.
enum class Qweight { unknown, gptq, gptq_zero_less_one, awq };

struct Scheme {
  /// Either is 0 where it is not stated.
  struct Grouping {
    int64_t bits = 0;
    int64_t size = 0;

    bool operator==(const Grouping&) const = default;
  };

  bool is_declared = false;
  Qweight qweight = Qweight::unknown;
  std::vector<Grouping> groupings;  // needed where a group does not divide a row, or a layer does not state its width
  int64_t block_rows = 128;         // that share one of FP8's scales
  int64_t block_cols = 128;
  bool e4m3_activations = false;  // for every layer whose weights are FP8
  bool reorders_columns = false;  // every layer of integers in groups then needs its g_idx
  std::string refusal;            // why no such layer can be read, as in "is quantized by ..."
};

Scheme read_scheme(const Json& config);

}  // namespace bitmill::packed
