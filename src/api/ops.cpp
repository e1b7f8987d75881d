// Each public op is one of ops/ops.h.
#include "bitmill/ops.h"

#include "api/access.h"
#include "base/error.h"
#include "ops/ops.h"

namespace bitmill {
namespace {

using detail::Access;

bool has_no_rows(const Tensor& tensor) { return tensor.rows == 0 && tensor.cols > 0; }

void launch(const Context& context, const Op& op) { Access::device(context).run({&op, 1}, Access::stream(context)); }

/// An op on no rows has nothing to do, and its tensors may well be null.
void launch_rows(const Context& context, const Tensor& x, const Tensor& y, const Op& op) {
  if (!has_no_rows(x) || !has_no_rows(y)) launch(context, op);
}

template <class WeightOp>
void launch(const Context& context, const Weight& w, const WeightOp& op) {
  const auto& sorted = Access::sorted(w);
  sorted ? sorted->run(Access::device(context), op, Access::stream(context)) : launch(context, op);
}

WeightView one_matrix(const char* op, const Weight& w) {
  if (w.experts() > 1) {
    fail(ErrorKind::invalid_argument, "{}: the weight is a stack of {} experts; choose among them", op, w.experts());
  }
  return Access::view(w);
}

void norm(const Context& context, const Tensor& x, const Tensor& y, const NormOptions& o, bool centered) {
  launch_rows(context, x, y, Norm{x, y, o.weight, o.bias, o.eps, centered, o.addend, o.addend_scale, o.sum});
}

}  // namespace

void matmul(const Context& context, const Tensor& x, const Weight& w, const Tensor& y, const MatmulOptions& options) {
  if (options.expert_ids && Access::is_one_expert(w)) {
    fail(ErrorKind::invalid_argument, "matmul: expert_ids needs the whole stack, not one expert of it");
  }
  if (has_no_rows(x) && has_no_rows(y)) return;
  launch(context, w,
         Matmul{.x = x,
                .w = options.expert_ids ? Access::view(w) : one_matrix("matmul", w),
                .y = y,
                .norm = {options.norm_weight, options.norm_eps},
                .bias = options.bias,
                .activation = options.activation,
                .accumulate = options.accumulate,
                .expert_ids = options.expert_ids,
                .expert_mix = options.expert_mix});
}

void route(const Context& context, const Tensor& logits, const Tensor& ids, const Tensor& mix,
           const RouteOptions& options) {
  launch_rows(context, logits, ids, Route{logits, ids, mix, options.sigmoid, options.renormalize});
}

void embed(const Context& context, const Weight& table, const Tensor& ids, const Tensor& y, float scale) {
  if (ids.cols == 0 && has_no_rows(y)) return;
  if (!ids) fail(ErrorKind::invalid_argument, "embed: ids is missing");
  launch(context, table, Embed{one_matrix("embed", table), ids, y, scale});
}

void dequantize(const Context& context, const Weight& w, const Tensor& y) {
  launch(context, w, Embed{.table = one_matrix("dequantize", w), .y = y});
}

void elementwise(const Context& context, const Tensor& x, const Tensor& y, const ElementwiseOptions& options) {
  launch_rows(context, x, y, Elementwise{x, options.times, options.plus, y, options.activation, options.scale});
}

void rms_norm(const Context& context, const Tensor& x, const Tensor& y, const NormOptions& options) {
  norm(context, x, y, options, false);
}

void layer_norm(const Context& context, const Tensor& x, const Tensor& y, const NormOptions& options) {
  norm(context, x, y, options, true);
}

void softmax(const Context& context, const Tensor& x, const Tensor& y) { launch_rows(context, x, y, Softmax{x, y}); }

void argmax(const Context& context, const Tensor& x, const Tensor& indices) {
  if (!has_no_rows(x) || indices.cols != 0) launch(context, Sample{x, indices});
}

void rope(const Context& context, const Tensor& x, const Tensor& y, const Tensor& positions, const Tensor& frequencies,
          int64_t head_dim, const RopeOptions& options) {
  launch_rows(context, x, y, Rope{x, y, positions, head_dim, {frequencies, options.adjacent, options.magnitude}});
}

}  // namespace bitmill
