#include "gpu/kernels/matmul/packed.h"

#include "gpu/kernels/common/math.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {

Packed::Packed(const PackFormat& its_format, const RmsScale& its_norm, int64_t places, Plan& plan)
    : format(its_format), norm(its_norm) {
  const int64_t rows = round_up<int64_t>(places, format.block_tokens);
  const int64_t cols = format.padded_cols();
  const bool fragments = format.form == PackedForm::fragments;
  const int64_t value_bytes =
      fragments ? 4 * cols / format.tile_cols * format.words_a_tile() : operand_bytes(format.kind) * rows * cols;
  bytes = value_bytes + 4 * rows * (fragments ? cols / kSquaresCols : 1);
  values = plan.scratch(bytes);
  by_row = values + value_bytes;
}

void Packed::pass(Args& args, const std::string& name) const {
  args.pointer(name, values).pointer(name + "_by_row", by_row);
  args.tensor(name + "_gains", norm.weight).real(name + "_eps", norm.eps);
}

PackFormat plain_fragments_for_next_op(const Tensor& y, const Plan& plan) {
  const PackFormat wanted = format_for_next_op(y, plan);
  return wanted.form == PackedForm::fragments && !wanted.norm ? wanted : PackFormat();
}

Packed pack_for_next_op(const PackFormat& format, Plan& plan) {
  if (!format) return {};
  const Matmul& next = *plan.next_matmul();
  const Packed packed(format, next.norm, next.x.rows, plan);
  plan.hand_over(packed, packed.values, packed.bytes);
  return packed;
}

Ptr<uint32_t> PackedRef::pair(U32 place, U32 column, U32 halvings) const {
  const int span_cols = format_.tile_cols / 4;
  const U32 span = column / span_cols % 4;
  const Ptr<uint32_t> words = k_->global<uint32_t>(name_);
  if (format_.form == PackedForm::fragments) {
    const U32 run = column % span_cols / kFactorCols;
    return words + (column / format_.tile_cols * format_.words_a_tile() + run * kFragmentWords +
                    FragmentLane::at(place, span) * 4 + column % kFactorCols / 2);
  }
  const U32 along = column / format_.tile_cols * span_cols + column % span_cols;  // counted within the spans
  const U32 tokens = U32(format_.block_tokens) >> halvings;
  const U32 token = place % tokens;
  const int word_cols = 4 / operand_bytes(format_.kind);
  const int line_cols = 8 * word_cols;  // of each span
  const U32 line = (place - token) * (format_.padded_cols() / (4 * line_cols)) + along / line_cols * tokens + token;
  return words + mul_wide(line, SwizzledTile::kRowBytes / 4) + ((along % line_cols / word_cols ^ token % 8) * 4 + span);
}

Ptr<float> PackedRef::row_factor(U32 place) const { return k_->global<float>(name_ + "_by_row") + place; }

void PackedRef::store_factor(U32 place, U32 column, F32 factor) const {
  const U32 within = column % (format_.tile_cols / 4);
  const Ptr<uint32_t> factors = pair(place, column - within) + format_.runs_a_span() * kFragmentWords;
  (factors.as<uint16_t>() + within / kFactorCols).store(bitcast<uint32_t>(factor) >> 16);
}

Ptr<float> PackedRef::squares(U32 place, U32 column) const {
  return k_->global<float>(name_ + "_by_row") +
         (place * (format_.padded_cols() / kSquaresCols) + column / kSquaresCols);
}

Vals<float> PackedRef::gains(U32 column, int count) const {
  if (!format_.norm) return Vals<float>(count, 1.0F);
  return TensorRef(*k_, name_ + "_gains", format_.norm, ir::Cache::constant).load_within(column, count, format_.cols);
}

F32 PackedRef::norm_factor(F32 squares) const {
  return rsqrt(fma(squares, 1 / static_cast<float>(format_.cols), k_->scalar<float>(name_ + "_eps")));
}

void PackedRef::store_runs(U32 place, U32 column, Vals<float> values, const Vals<float>& gains, Bool wanted) const {
  const int count = static_cast<int>(values.size());
  const F32 total = warp_sum(sum_of_squares(values), {kSquaresCols / count});
  for (int i = 0; i < count; ++i) values[i] = values[i] * gains[i];
  const HalfRange range(warp_max(bitcast<uint32_t>(max_magnitude(values)), {kFactorCols / count}));
  Vals<uint32_t> pairs;
  for (int i = 0; i < count; i += 2) {
    pairs.push_back(bitcast<uint32_t>(pack_f16(values[i] * range.scale, values[(i + 1) % count] * range.scale)));
  }
  k_->when(wanted, [&] {
    count > 1 ? pair(place, column).store(pairs) : (pair(place, column).as<uint16_t>() + column % 2).store(pairs);
    store_factor(place, column, range.factor);
    if (format_.norm) squares(place, column).store(total);
  });
}

}  // namespace bitmill::gpu
