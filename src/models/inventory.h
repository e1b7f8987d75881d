// What a family found in a checkpoint, so that a converter needs no second copy of its names and defaults.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/settings.h"

namespace bitmill {

struct Inventory {
  struct Tensor {
    Name name;           // as `Builder` takes it
    int64_t layer = -1;  // -1: in none
    std::vector<int64_t> shape;
    std::vector<Matrix> parts;         // one, or one for each expert
    std::optional<float> norm_offset;  // what the model adds to this weight of an RMSNorm
  };
  struct Attention {
    int64_t queries = 0;
    int64_t kv = 0;
    int64_t dim = 0;
    int64_t window = 0;
    std::optional<float> scale;
  };
  struct Rotary {
    bool sliding = false;
    std::string kind;     // of scaling; may be empty
    std::string section;  // what config.json puts before the settings of that scaling
    double base = 0;
    std::vector<double> frequencies;
    double magnitude = 1;
  };

  // In the order of reading.
  std::vector<Tensor> tensors;
  std::vector<Attention> attentions;
  std::vector<Rotary> rotaries;

  int64_t layers = 0;
  std::string layers_name;  // in safetensors
};

}  // namespace bitmill
