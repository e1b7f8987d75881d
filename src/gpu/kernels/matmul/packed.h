// Activations in the forms that the batch and tiled matmuls read. Both have k in the order of TileReader's
// fragments, a norm's gains applied, and values scaled so that the tensor cores' type holds them.
//
// Fragments, for the batch kernel, are mma B operands as they lie in registers. Every run of eight columns has its own
// factor, so whichever warp computes a run can pack it without hearing from any other block.
//
// Blocks, for the tiled kernel, are sequences of SwizzledTiles, each 128 bytes of k for every token of the block. The
// tensor cores read them as they are, so a row has one factor, which includes that of its norm.
#pragma once

#include <optional>

#include "base/sizes.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/matmul/expert_groups.h"
#include "gpu/kernels/plan.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

constexpr int kBatchRows = 8;                  // the columns of one mma
constexpr int kFactorCols = 8;                 // of fragments: the columns that share a factor
constexpr int kSquaresCols = 16;               // and those whose squares are summed, for a norm
constexpr int kFragmentWords = 4 * kWarpSize;  // a run of each span, for every row

/// Kernels are chosen by this and not by the rows, so that they change only at the sizes that a warm-up goes through.
constexpr int64_t rounded_rows(int64_t rows) { return rows <= kBatchRows ? rows : round_up<int64_t>(rows, 8); }

/// The power of two that takes a magnitude, given as its bits, to between 2^14 and 2^15, and its inverse.
struct HalfRange {
  F32 scale;
  F32 factor;

  explicit HalfRange(U32 largest) {
    const U32 exponent = max(largest >> 23, 32);  // biased by 127
    scale = bitcast<float>((2 * 127 + 14 - exponent) << 23);
    factor = bitcast<float>((exponent - 14) << 23);
  }
};

constexpr int operand_bytes(ir::MmaKind kind) { return kind == ir::MmaKind::e4m3 ? 1 : 2; }

enum class PackedForm { none, fragments, blocks };

/// Part of a problem.
struct PackFormat {
  PackedForm form = PackedForm::none;
  int cols = 0;
  int tile_cols = 0;
  TensorKind norm;
  int block_tokens = kBatchRows;
  ir::MmaKind kind = ir::MmaKind::f16;
  bool fixed_order = false;  // the norm's squares must add up alike, whichever kernel packs

  explicit operator bool() const { return form != PackedForm::none; }
  auto operator<=>(const PackFormat&) const = default;
  [[nodiscard]] int padded_cols() const { return round_up(cols, tile_cols); }
  // For each tile, a lane of fragments has 16 bytes for each run of its span, and then 16 for their factors in bf16.
  [[nodiscard]] int runs_a_span() const { return tile_cols / 4 / kFactorCols; }
  [[nodiscard]] int words_a_tile() const { return (runs_a_span() + 1) * kFragmentWords; }
};

/// In scratch. A "place" is a row of x, or with experts a position in the sorted order.
struct Packed {
  PackFormat format;
  RmsScale norm;
  std::byte* values = nullptr;
  std::byte* by_row = nullptr;  // f32: the factors of blocks, or the sums of squares of fragments
  int64_t bytes = 0;            // of those two, which lie together
  std::optional<ExpertGroups> groups;

  Packed() = default;
  Packed(const PackFormat& its_format, const RmsScale& its_norm, int64_t places, Plan& plan);
  /// Sets the arguments that a `PackedRef` of this name reads.
  void pass(Args& args, const std::string& name) const;
};

/// The rows of the product, before any mix.
inline int64_t product_rows(const Matmul& op) {
  return op.expert_mix ? op.expert_ids.rows * op.expert_ids.cols : op.y.rows;
}

/// The form in which the next op would pack `y`. None unless it is a matmul of exactly that, with no padding.
PackFormat format_for_next_op(const Tensor& y, const Plan& plan);
/// The same if it is fragments with no norm, which `PackedRef::store_runs` makes from y alone.
PackFormat plain_fragments_for_next_op(const Tensor& y, const Plan& plan);
/// The current op undertakes to fill the result, and the next one then packs nothing. Does nothing for no form.
Packed pack_for_next_op(const PackFormat& format, Plan& plan);

/// A kernel's view of a `Packed`.
class PackedRef {
 public:
  PackedRef(KernelBuilder& k, std::string name, const PackFormat& format)
      : k_(&k), name_(std::move(name)), format_(format) {}

  /// The word that starts at `column`: two values, or four of E4M3. In blocks, the other three spans' words follow the
  /// first's. `halvings` are those of an expert's narrow block.
  [[nodiscard]] Ptr<uint32_t> pair(U32 place, U32 column, U32 halvings = 0) const;
  /// Of blocks.
  [[nodiscard]] Ptr<float> row_factor(U32 place) const;
  /// Of the run of fragments that holds `column`. It is a power of two.
  void store_factor(U32 place, U32 column, F32 factor) const;
  /// Of fragments with a norm. Those of one row are adjacent.
  [[nodiscard]] Ptr<float> squares(U32 place, U32 column = 0) const;
  /// The norm's, or ones. Zeros past the row's end.
  [[nodiscard]] Vals<float> gains(U32 column, int count) const;
  /// The norm's factor for a row with this sum of squares.
  [[nodiscard]] F32 norm_factor(F32 squares) const;

  /// For fragments. Adjacent lanes have adjacent `values` of a row, up to four each, and a whole warp takes part.
  /// `gains` are theirs. Nothing is stored unless `wanted`.
  void store_runs(U32 place, U32 column, Vals<float> values, const Vals<float>& gains, Bool wanted) const;

 private:
  KernelBuilder* k_;
  std::string name_;
  PackFormat format_;
};

}  // namespace bitmill::gpu
