// A kernel's view of a float tensor operand: f32 in registers, whatever the type in memory.
#pragma once

#include <compare>
#include <string>

#include "bitmill/tensor.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// What a kernel bakes in about an operand. Part of a problem.
struct TensorKind {
  bool present = false;
  DType dtype = DType::f32;
  bool aligned = false;  // every row starts on 16 bytes

  TensorKind() = default;
  TensorKind(const Tensor& tensor);
  /// Of scratch whose rows start on 16 bytes.
  static TensorKind aligned_f32();

  explicit operator bool() const { return present; }
  auto operator<=>(const TensorKind&) const = default;
};

/// A position in a tensor that `Args::tensor` passed.
class TensorRef {
 public:
  TensorRef(KernelBuilder& k, const std::string& name, TensorKind kind, ir::Cache cache = ir::Cache::normal);

  [[nodiscard]] TensorRef row(U32 index) const;
  /// Moves along the row.
  TensorRef operator+(U32 columns) const;

  /// `count` adjacent elements, from a column that is a multiple of the largest power of two that divides `count`.
  [[nodiscard]] Vals<float> load(int count, Where where = Where::current()) const;
  void store(const Vals<float>& values, Where where = Where::current()) const;
  [[nodiscard]] F32 load(Where where = Where::current()) const { return load(1, where)[0]; }
  void store(F32 value, Where where = Where::current()) const { store(Vals<float>{value}, where); }

  /// The same for a run that starts at `column` of this row and may cross `width`: zeros are read from there on, and
  /// nothing is written.
  [[nodiscard]] Vals<float> load_within(U32 column, int count, int64_t width, Where where = Where::current()) const;
  void store_within(U32 column, const Vals<float>& values, int64_t width, Where where = Where::current()) const;

  [[nodiscard]] Bytes bytes() const { return at_; }

 private:
  KernelBuilder* k_;
  TensorKind kind_;
  Bytes at_;
  U64 stride_;
};

}  // namespace bitmill::gpu
