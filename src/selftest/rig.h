// What a case builds its operands with. A case runs twice with one seed: on the device, and on the reference.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/device.h"
#include "ops/ops.h"
#include "selftest/compare.h"
#include "selftest/random.h"

namespace bitmill::selftest {

/// How tensors lie in memory. Gaps and guards hold NaN, so that using one shows in the result.
enum class Placement {
  plain,       // aligned, with no gaps between rows
  strided,     // aligned rows with gaps
  misaligned,  // aligned only to an element, with an odd stride. An input ends where its allocation does
};

enum class Residence { prepared, borrowed };

/// Thrown by a case that this machine cannot run.
struct Skip {
  std::string reason;
};

class Rig {
 public:
  enum class Role {
    tested,
    reference,  // outputs are f32, so that the tested device is held to unrounded values
    dry,        // results are neither read nor checked
  };

  Rig(Device& device, Role role, uint64_t seed) : device_(device), role_(role), random_(seed) {}

  [[nodiscard]] Device& device() { return device_; }
  [[nodiscard]] Random& random() { return random_; }
  [[nodiscard]] Arithmetic arithmetic() const { return arithmetic_of(device_); }
  [[nodiscard]] bool is_dry() const { return role_ == Role::dry; }
  /// Applies to what is made afterwards.
  void place(Placement placement) { placement_ = placement; }
  void require_memory(int64_t bytes) const;

  Tensor floats(DType type, int64_t rows, std::span<const float> values);
  Tensor normal(DType type, int64_t rows, int64_t cols, float deviation = 1, float mean = 0);
  Tensor ints(int64_t rows, std::span<const int32_t> values);
  RmsScale rms_scale(int64_t width);
  Rotation rotation(int64_t pairs, bool adjacent = false, float magnitude = 1);
  /// Filled with NaN.
  Tensor output(DType type, int64_t rows, int64_t cols);
  KvCache cache(int64_t pages, const KvLayout& layout);
  /// Allows an input to change, and returns it.
  Tensor writable(const Tensor& input);
  /// Replaces an input of one row.
  void rewrite(const Tensor& input, std::span<const int32_t> values);
  WeightView weights(const WeightSpec& spec, Residence residence = Residence::prepared);

  void run(const Op& op) { device_.run({&op, 1}, {}); }
  /// The op must fault the device, once.
  void run_faulting(const Op& op);

  std::vector<float> read(const Tensor& tensor);
  /// Records the tensor's present values for the comparison. Those of one name are judged together.
  void expect(const std::string& name, const Tensor& tensor, double tolerance);
  /// For what a case can judge without the reference.
  void require(bool holds, const std::string& failure) const;

  /// Throws if a guard, a gap or an input has changed.
  std::vector<Observation> finish();

 private:
  struct Allocation {
    Buffer buffer;
    std::vector<std::byte> initial;
    Tensor view;
    bool writable = false;
  };

  /// An output if `elements` is null.
  Tensor make(DType type, int64_t rows, int64_t cols, const void* elements);
  WeightSource copy_to_device(WeightSource source);

  Device& device_;
  Role role_;
  Random random_;
  Placement placement_ = Placement::plain;
  std::vector<Allocation> allocations_;
  std::vector<RandomWeights> host_weights_;
  std::vector<Buffer> lent_;
  std::vector<std::unique_ptr<Weights>> weights_;
  std::vector<Observation> observations_;
};

}  // namespace bitmill::selftest
