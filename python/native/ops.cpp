// The ops, with every output given. The package's Python makes the outputs, and has the defaults and the docs.
#include "bitmill/ops.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "base/error.h"
#include "python/native/bindings.h"
#include "python/native/call.h"
#include "python/native/unlocked.h"

namespace bitmill::python {
namespace {

using Array = nb::handle;

struct Cache {
  const OpenDevice* device;
  int64_t pages;
  PagedCache cache;
};

Activation activation_named(std::optional<std::string_view> name) {
  using enum Activation;
  constexpr std::array<std::pair<std::string_view, Activation>, 9> kAll{{{"silu", silu},
                                                                         {"gelu_erf", gelu_erf},
                                                                         {"gelu_tanh", gelu_tanh},
                                                                         {"sigmoid", sigmoid},
                                                                         {"tanh", tanh},
                                                                         {"gelu_sigmoid", gelu_sigmoid},
                                                                         {"relu", relu},
                                                                         {"relu_squared", relu_squared},
                                                                         {"softplus", softplus}}};
  if (!name) return none;
  for (const auto& [known, activation] : kAll) {
    if (known == *name) return activation;
  }
  fail(ErrorKind::invalid_argument,
       "unknown activation '{}'; use silu, gelu_erf, gelu_tanh, gelu_sigmoid, sigmoid, tanh, "
       "relu, relu_squared or softplus",
       *name);
}

/// The library trusts a batch's values, but from Python a wrong one in host memory must not end the process.
void check_batch(const PagedBatch& batch, int64_t pages) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) fail(ErrorKind::invalid_argument, "paged_attention: {}", rule);
  };
  const auto at = [](const Tensor& t, int64_t row, int64_t col) -> int64_t {
    return static_cast<const int32_t*>(t.data)[row * t.stride + col];
  };
  const auto& [positions, starts, table] = batch;
  for (const Tensor& t : {positions, starts, table})
    require(t && t.dtype == DType::i32, "a batch is three int32 arrays");
  require(starts.cols == table.rows + 1, "starts needs one value for each row of page_table, and one more");
  require(at(starts, 0, 0) == 0 && at(starts, 0, table.rows) == positions.cols, "starts must run from 0 to the rows");
  for (int64_t s = 0; s < table.rows; ++s) {
    const int64_t first = at(starts, 0, s);
    const int64_t end = at(starts, 0, s + 1);
    require(first < end && end <= positions.cols, "starts must rise");
    const int64_t position = at(positions, 0, first);
    require(position >= 0, "a position is negative");
    for (int64_t row = first; row < end; ++row) {
      require(at(positions, 0, row) == position + row - first, "a sequence's positions must be consecutive");
    }
    const int64_t last_page = at(positions, 0, end - 1) / PagedCache::kTokensPerPage;
    require(last_page < table.cols, "a position lies beyond page_table");
    for (int64_t page = 0; page <= last_page; ++page) {
      require(at(table, s, page) >= 0 && at(table, s, page) < pages, "page_table names a page that the cache lacks");
    }
  }
}

void run_matmul(Array x, const Prepared& w, Array out, Array bias, std::optional<std::string_view> activation,
                Array norm_weight, float norm_eps, bool accumulate, Array expert_ids, Array expert_mix) {
  Call call("matmul", w.device);
  const Tensor in = call.input("x", x);
  const Tensor y = call.output("out", out);
  const MatmulOptions options{.norm_weight = call.input("norm_weight", norm_weight),
                              .norm_eps = norm_eps,
                              .bias = call.input("bias", bias),
                              .activation = activation_named(activation),
                              .accumulate = accumulate,
                              .expert_ids = call.input("expert_ids", expert_ids),
                              .expert_mix = call.input("expert_mix", expert_mix)};
  call.run([&](const Context& context) { matmul(context, in, w.weight, y, options); });
}

void run_route(Array logits, Array ids, Array mix, bool sigmoid, bool renormalize) {
  Call call("route");
  const std::array t{call.input("logits", logits), call.output("ids", ids), call.output("mix", mix)};
  call.run([&](const Context& context) { route(context, t[0], t[1], t[2], {sigmoid, renormalize}); });
}

void run_embed(const Prepared& table, Array ids, Array out, float scale) {
  Call call("embed", table.device);
  const std::array t{call.input("ids", ids, Row::whole), call.output("out", out)};
  call.run([&](const Context& context) { embed(context, table.weight, t[0], t[1], scale); });
}

void run_dequantize(const Prepared& w, Array out) {
  Call call("dequantize", w.device);
  const Tensor y = call.output("out", out);
  call.run([&](const Context& context) {
    const int64_t rows = w.weight.rows();
    if (y.rows != w.weight.experts() * rows) {
      fail(ErrorKind::invalid_argument, "dequantize: out has {} rows, not {}", y.rows, w.weight.experts() * rows);
    }
    for (int64_t e = 0; e < w.weight.experts(); ++e)
      dequantize(context, w.weight.expert(e), y.row_range(e * rows, rows));
  });
}

void run_elementwise(Array x, Array out, std::optional<std::string_view> activation, float scale, Array times,
                     Array plus) {
  Call call("elementwise");
  const std::array t{call.input("x", x), call.output("out", out), call.input("times", times), call.input("plus", plus)};
  const ElementwiseOptions options{activation_named(activation), scale, t[2], t[3]};
  call.run([&](const Context& context) { elementwise(context, t[0], t[1], options); });
}

void run_norm(bool centered, Array x, Array out, Array weight, Array bias, float eps, Array addend, Array addend_scale,
              Array sum) {
  Call call(centered ? "layer_norm" : "rms_norm");
  const std::array t{call.input("x", x), call.output("out", out)};
  const NormOptions options{.weight = call.input("weight", weight),
                            .bias = call.input("bias", bias),
                            .eps = eps,
                            .addend = call.input("addend", addend),
                            .addend_scale = call.input("addend_scale", addend_scale),
                            .sum = call.output("sum_out", sum)};
  call.run([&](const Context& context) { (centered ? layer_norm : rms_norm)(context, t[0], t[1], options); });
}

void run_softmax(Array x, Array out) {
  Call call("softmax");
  const std::array t{call.input("x", x), call.output("out", out)};
  call.run([&](const Context& context) { softmax(context, t[0], t[1]); });
}

void run_argmax(Array x, Array out) {
  Call call("argmax");
  const std::array t{call.input("x", x), call.output("out", out, Row::whole)};
  call.run([&](const Context& context) { argmax(context, t[0], t[1]); });
}

void run_rope(Array x, Array out, Array positions, Array frequencies, int64_t head_dim, bool adjacent,
              float magnitude) {
  Call call("rope");
  const std::array t{call.input("x", x, Row::heads), call.output("out", out, Row::heads),
                     call.input("positions", positions, Row::whole), call.input("frequencies", frequencies)};
  call.run([&](const Context& context) { rope(context, t[0], t[1], t[2], t[3], head_dim, {adjacent, magnitude}); });
}

std::array<Tensor, 4> attention_operands(Call& call, Array q, Array k, Array v, Array out) {
  return {call.input("q", q, Row::heads), call.input("k", k, Row::heads), call.input("v", v, Row::heads),
          call.output("out", out, Row::heads)};
}

void run_attention(Array q, Array k, Array v, Array out, int64_t head_dim, std::optional<float> scale, bool causal,
                   int64_t window, float soft_cap) {
  Call call("attention");
  const std::array t = attention_operands(call, q, k, v, out);
  call.run([&](const Context& context) {
    attention(context, t[0], t[1], t[2], t[3], head_dim, {scale, causal, window, soft_cap});
  });
}

void run_paged_attention(Array q, Array k, Array v, Array out, const Cache& cache, Array positions, Array starts,
                         Array page_table, std::optional<float> scale, bool causal, int64_t window, float soft_cap) {
  Call call("paged_attention", cache.device);
  const std::array t = attention_operands(call, q, k, v, out);
  const PagedBatch batch{call.input("positions", positions, Row::whole), call.input("starts", starts, Row::whole),
                         call.input("page_table", page_table)};
  if (cache.device->place == kOnHost && !cache.device->staged) check_batch(batch, cache.pages);
  call.run([&](const Context& context) {
    paged_attention(context, t[0], t[1], t[2], t[3], cache.cache, batch, {scale, causal, window, soft_cap});
  });
}

void run_synchronize(Array array) {
  Call call("synchronize");
  call.input("the array", array);
  call.run([](const Context& context) { context.synchronize(); });
}

/// Lets None through for every argument that can take it.
template <class... Args>
void def(nb::module_& m, const char* name, void (*function)(Args...)) {
  m.def(name, function, (static_cast<void>(sizeof(Args)), nb::arg().none())...);
}

}  // namespace

void bind_ops(nb::module_& m) {
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, const std::string& name, int64_t pages, int64_t kv_heads, int64_t head_dim, bool int8) {
             const OpenDevice& device = device_named(name);
             const Unlocked unlocked;
             new (self) Cache{&device, pages, PagedCache(device.context, pages, kv_heads, head_dim, {int8})};
           });
  def(m, "matmul", run_matmul);
  def(m, "route", run_route);
  def(m, "embed", run_embed);
  def(m, "dequantize", run_dequantize);
  def(m, "elementwise", run_elementwise);
  def(m, "norm", run_norm);
  def(m, "softmax", run_softmax);
  def(m, "argmax", run_argmax);
  def(m, "rope", run_rope);
  def(m, "attention", run_attention);
  def(m, "paged_attention", run_paged_attention);
  def(m, "synchronize", run_synchronize);
}

}  // namespace bitmill::python
