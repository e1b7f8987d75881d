// The operands of benchmark cases, made at the speed of a copy.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ops/device.h"
#include "ops/ops.h"
#include "selftest/random.h"

namespace bitmill::bench {

/// Owns the operands. Weights outlast a case, since a sweep over rows uses the same ones again.
class Stage {
 public:
  Stage(Device& device, int64_t cold_bytes) : device_(device), cold_bytes_(cold_bytes) {}

  /// Ends the life of all that was handed out.
  void next_case();

  [[nodiscard]] const Device& device() const { return device_; }
  selftest::Random& random() { return random_; }
  /// How many operands of this size it takes to flush the caches.
  [[nodiscard]] int64_t copies_for(double bytes) const;
  Tensor normal(DType type, int64_t rows, int64_t cols);
  Tensor output(DType type, int64_t rows, int64_t cols);
  Tensor ints(int64_t rows, const std::vector<int32_t>& values);
  void run(const Op& op) { device_.run({&op, 1}, {}); }
  std::vector<WeightView> weights(const selftest::WeightSpec& spec, bool in_place, int64_t copies);

 private:
  struct Copies {
    std::vector<Buffer> borrowed;
    std::vector<std::unique_ptr<Weights>> weights;
  };

  std::unique_ptr<Weights> place_and_borrow(WeightSource source, std::vector<Buffer>& buffers);

  Device& device_;
  int64_t cold_bytes_;
  selftest::Random random_{1};
  std::map<DType, selftest::RandomMatrix> pools_;
  std::vector<Buffer> buffers_;
  std::map<std::string, Copies> weights_;
  std::map<std::string, Copies> earlier_weights_;
};

}  // namespace bitmill::bench
