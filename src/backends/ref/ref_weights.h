// Weights as rows of f32.
#pragma once

#include <span>
#include <vector>

#include "ops/weights.h"

namespace bitmill::ref {

class RefWeights final : public Weights {
 public:
  enum class Storage { decoded, borrowed };

  RefWeights(const Device& device, const WeightSource& source, Storage storage);

  /// Row `index` of an expert, counting through its parts. Borrowed weights are decoded into `scratch`.
  std::span<const float> row(int64_t expert, int64_t index, std::vector<float>& scratch) const;

 private:
  std::vector<float> decoded_;
  std::vector<Matrix> borrowed_;
};

}  // namespace bitmill::ref
