// Weight matrices: in a file, in memory, and ready for a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/context.h"

namespace bitmill {

/// `[experts, rows, cols]` weights as a file lays them out. Owns nothing. Each array must have exactly the size that
/// the format and the shape give it.
struct WeightData {
  std::string format;  // "F16", "Q4_K", "mlx-4-g64-bf16", ...
  int64_t experts = 1;
  int64_t rows = 0;                   // N
  int64_t cols = 0;                   // K
  std::span<const std::byte> codes;   // everything, for dense and GGUF formats
  std::span<const std::byte> scales;  // MLX formats
  std::span<const std::byte> biases;  // MLX affine formats
  float tensor_scale = 1;             // multiplies every weight
  /// If not empty, stored column i is the matrix's column `column_order[i]`, as in GPTQ with `desc_act`. Always in host
  /// memory. Parts that are joined have the same.
  std::span<const int32_t> column_order;
};

/// A mapped GGUF file, safetensors file, or folder of MLX or Hugging Face safetensors. Copies share the mapping.
class BITMILL_API WeightFile {
 public:
  explicit WeightFile(std::string_view path);

  [[nodiscard]] std::vector<std::string> names() const;
  /// A view that lasts as long as the mapping. An MLX layer's scales and biases come with its `weight`.
  [[nodiscard]] WeightData operator[](std::string_view name) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// How several matrices with the same K become one weight.
enum class Join {
  concatenate,  // their outputs lie side by side, as Q, K and V; formats may differ
  gate_up,      // two of one shape and format; a matmul gives activation(gate) * up
};

/// Immutable weights on a device. Copies share them.
class BITMILL_API Weight {
 public:
  /// Copies host memory into the device's fastest layout.
  static Weight prepare(const Context& context, const WeightData& data);
  static Weight prepare(const Context& context, std::span<const WeightData> parts, Join join);
  /// Uses the arrays where they lie, in the device's memory. They must outlive the result.
  static Weight in_place(const Context& context, const WeightData& data);

  [[nodiscard]] int64_t experts() const;
  /// The columns of a matmul's y, and of its x.
  [[nodiscard]] int64_t rows() const;
  [[nodiscard]] int64_t cols() const;
  /// One matrix of a stack, with no copy.
  [[nodiscard]] Weight expert(int64_t index) const;

 private:
  friend struct detail::Access;
  struct State;
  explicit Weight(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
  std::optional<int64_t> expert_;
};

}  // namespace bitmill
