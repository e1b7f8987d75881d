// Elementwise ops, norms, softmax, RoPE and routing.
#include <algorithm>
#include <cmath>
#include <limits>

#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Placement;
using enum Activation;

struct Shape {
  int64_t rows = 0;
  int64_t cols = 0;
  DType in = f32;
  DType out = f32;
  Placement placement = plain;

  Tensor input(Rig& rig, float deviation = 1, float mean = 0) const {
    return rig.normal(in, rows, cols, deviation, mean);
  }
  Tensor vector(Rig& rig, float mean = 0) const { return rig.normal(in, 1, cols, 0.5F, mean); }
  Tensor output(Rig& rig) const { return rig.output(out, rows, cols); }
};

Case row_case(std::string_view op, const Shape& s, const std::string& variant,
              const std::function<void(Rig&, const Shape&)>& body) {
  constexpr int64_t kShortestRow = 32;  // A GPU spends at least a warp on a row.
  return {fmt::format("{}/m{}/d{}/", op, s.rows, s.cols) + tag(s.in, s.out) + variant + tag(s.placement),
          cost_of(4 * kWorkPerValue * s.rows * std::max(s.cols, kShortestRow)), [s, body](Rig& rig) {
            rig.place(s.placement);
            body(rig, s);
          }};
}

template <class T>
void run_and_expect(Rig& rig, const T& op) {
  rig.run(op);
  rig.expect("y", op.y, kF32Tolerance);
}

void add_elementwise(std::vector<Case>& cases) {
  using Make = std::function<Elementwise(Rig&, const Shape&)>;
  const auto add = [&](const Shape& shape, const std::string& variant, const Make& make) {
    cases.push_back(row_case("elementwise", shape, variant,
                             [make](Rig& rig, const Shape& s) { run_and_expect(rig, make(rig, s)); }));
  };
  const Make sum = [](Rig& rig, const Shape& s) {
    return Elementwise{.a = s.input(rig), .c = s.input(rig), .y = s.output(rig)};
  };
  for (const Shape& shape : {Shape{1, 1},
                             {1, 4096},
                             {7, 1025},
                             {5, 301, f16, f16, misaligned},
                             {9, 520, bf16, bf16, strided},
                             {3, 256, f16, f32},
                             {65600, 8},
                             {300, 4096, bf16, bf16}}) {
    add(shape, "add/", sum);
  }
  add({5, 260}, "add_scaled/in_place/", [](Rig& rig, const Shape& s) {
    const Tensor y = rig.writable(s.input(rig));
    return Elementwise{.a = s.input(rig), .c = y, .y = y, .scale = -0.3F};
  });
  add({5, 264, f16, f16}, "multiply_by_vector/in_place/", [](Rig& rig, const Shape& s) {
    const Tensor y = rig.writable(s.input(rig));
    return Elementwise{.a = y, .b = s.vector(rig), .y = y};
  });
  add({5, 77, f32, bf16, misaligned}, "add_product/", [](Rig& rig, const Shape& s) {
    return Elementwise{.a = s.input(rig), .b = s.vector(rig), .c = s.input(rig), .y = s.output(rig)};
  });
  add({6, 128}, "bias/mixed_types/", [](Rig& rig, const Shape& s) {
    return Elementwise{.a = rig.normal(bf16, s.rows, s.cols), .c = rig.normal(f16, 1, s.cols), .y = s.output(rig)};
  });
  add({6, 128, f32, f16}, "broadcast/",
      [](Rig& rig, const Shape& s) { return Elementwise{.a = s.vector(rig), .y = s.output(rig)}; });
  add({6, 100, bf16, bf16}, "silu/gate_and_up/", [](Rig& rig, const Shape& s) {
    const Tensor both = rig.normal(s.in, s.rows, 2 * s.cols, 2);
    return Elementwise{both.col_range(0, s.cols), both.col_range(s.cols, s.cols), {}, s.output(rig), silu};
  });
  add({6, 40, f16, f16}, "split/", [](Rig& rig, const Shape& s) {
    return Elementwise{.a = rig.normal(s.in, s.rows, 200).col_range(120, s.cols), .y = s.output(rig)};
  });
  add({3, 240}, "gate_by_head/", [](Rig& rig, const Shape& s) {
    const Tensor gates = rig.normal(s.in, s.rows, s.cols / 48, 2);
    return Elementwise{.a = gates, .b = s.input(rig), .y = s.output(rig), .activation = softplus, .a_repeat = 48};
  });
  add({5, 72}, "clamped/", [](Rig& rig, const Shape& s) {
    return Elementwise{.a = s.input(rig), .y = s.output(rig), .lowest = -0.5F, .highest = 1};
  });
  add({2, 1000}, "soft_cap/", [](Rig& rig, const Shape& s) {
    return Elementwise{s.input(rig, 10), {}, {}, s.output(rig), tanh, 30, 1.0F / 30};
  });
  for (const Activation activation :
       {silu, gelu_erf, gelu_tanh, sigmoid, tanh, gelu_sigmoid, relu, relu_squared, softplus}) {
    for (const float deviation : {2.0F, 1e5F}) {
      add({3, 512}, tag(activation) + tag(deviation > 2, "large"), [=](Rig& rig, const Shape& s) {
        return Elementwise{s.input(rig, deviation), s.input(rig), {}, s.output(rig), activation};
      });
    }
  }
}

struct NormSpec {
  bool centered = false;
  bool bare = false;  // no weight
  bool addend = false;
  bool addend_scale = false;
  bool in_place = false;
  float deviation = 0.3F;
  float mean = 0.1F;
};

Case norm_case(const Shape& shape, const NormSpec& n) {
  const std::string variant = tag(n.centered, "layer") + tag(!n.centered, "rms") + tag(n.bare, "bare") +
                              tag(n.addend, "add") + tag(n.addend_scale, "scaled") + tag(n.in_place, "in_place") +
                              tag(n.deviation > 1, "large") + tag(n.mean > 1, "offset");
  return row_case("norm", shape, variant, [n](Rig& rig, const Shape& s) {
    Norm op{.x = s.input(rig, n.deviation, n.mean), .eps = 1e-3F, .centered = n.centered};
    if (!n.bare) op.weight = s.vector(rig, 1);
    if (!n.bare && n.centered) op.bias = s.vector(rig);
    if (n.addend) op.addend = s.input(rig);
    if (n.addend_scale) op.addend_scale = s.vector(rig, 1);
    if (n.addend) op.sum = n.in_place ? rig.writable(op.x) : rig.output(s.in, s.rows, s.cols);
    op.y = n.in_place ? rig.writable(n.addend ? op.addend : op.x) : s.output(rig);
    run_and_expect(rig, op);
    if (op.sum) rig.expect("sum", op.sum, kF32Tolerance);
  });
}

void add_norms(std::vector<Case>& cases) {
  for (const Shape& shape : {Shape{1, 4096},
                             {9, 64},
                             {3, 577, f16, f16, misaligned},
                             {5, 1032, bf16, bf16, strided},
                             {2, 20001},
                             {65600, 16},
                             {300, 4096, bf16, bf16}}) {
    cases.push_back(norm_case(shape, {}));
    cases.push_back(norm_case(shape, {.centered = true, .addend = true}));
  }
  cases.push_back(norm_case({40, 3}, {.bare = true}));
  cases.push_back(norm_case({4, 384, f32, f16}, {.centered = true, .bare = true}));
  cases.push_back(norm_case({4, 768, f32, bf16}, {.addend = true, .addend_scale = true}));
  cases.push_back(norm_case({4, 768}, {.addend = true, .addend_scale = true, .in_place = true}));
  cases.push_back(norm_case({2, 20001}, {.centered = true, .addend = true, .in_place = true}));
  cases.push_back(norm_case({4, 768, f16, f16}, {.in_place = true}));
  cases.push_back(norm_case({1, 4096}, {.deviation = 1e5F}));
  // The mean of the squares less the square of the mean would lose this variance.
  cases.push_back(norm_case({4, 768}, {.centered = true, .deviation = 1, .mean = 20}));
}

Case softmax_case(const Shape& shape) {
  return row_case("softmax", shape, "",
                  [](Rig& rig, const Shape& s) { run_and_expect(rig, Softmax{s.input(rig, 3), s.output(rig)}); });
}

void add_softmax(std::vector<Case>& cases) {
  for (const Shape& shape : {Shape{5, 1},
                             {9, 33},
                             {3, 1025},
                             {4, 301, f16, f16, misaligned},
                             {4, 520, bf16, bf16, strided},
                             {1, 50257},
                             {65600, 8}}) {
    cases.push_back(softmax_case(shape));
  }
  cases.push_back(row_case("softmax", {3, 1025}, "large/masked/in_place/", [](Rig& rig, const Shape& s) {
    std::vector<float> x = rig.random().normals(s.rows * s.cols, 3, 1e5F);
    std::fill_n(x.begin(), s.cols - 9, -std::numeric_limits<float>::infinity());
    const Tensor y = rig.writable(rig.floats(s.in, s.rows, x));
    run_and_expect(rig, Softmax{y, y});
  }));
}

Case rope_case(const Shape& shape, int64_t head_dim, int64_t pairs, bool adjacent, bool in_place) {
  const std::string variant =
      tag("head", head_dim) + tag("pairs", pairs) + tag(adjacent, "adjacent") + tag(in_place, "in_place");
  return row_case("rope", shape, variant, [=](Rig& rig, const Shape& s) {
    std::vector<int32_t> positions(s.rows);
    for (int64_t i = 0; i < s.rows; ++i) positions[i] = rig.random().below(i % 2 == 0 ? 131072 : 50);
    const Tensor x = s.input(rig);
    const Rotation rotation = rig.rotation(pairs, adjacent, 2 * pairs < head_dim ? 1.2F : 1);
    run_and_expect(rig,
                   Rope{x, in_place ? rig.writable(x) : s.output(rig), rig.ints(1, positions), head_dim, rotation});
  });
}

struct RouteTraits {
  bool sigmoid = false;
  bool renormalize = true;
  bool ties = false;
  bool scaled = false;
  bool shared = false;
  bool biased = false;  // with a factor, an epsilon and no gate on a shared expert, as such routers have
  int64_t groups = 1;
  int64_t chosen_groups = 1;
};

Case route_case(const Shape& shape, int64_t k, RouteTraits t = {}) {
  const std::string variant = tag("top", k) + tag(t.sigmoid, "sigmoid") + tag(t.renormalize, "renormalize") +
                              tag(t.ties, "ties") + tag(t.scaled, "scaled") + tag(t.shared, "shared") +
                              tag(t.biased, "biased") +
                              tag(t.groups > 1, fmt::format("groups{}of{}", t.chosen_groups, t.groups));
  return row_case("route", shape, variant, [=](Rig& rig, const Shape& s) {
    std::vector<float> logits = rig.random().normals(s.rows * s.cols, 2, t.sigmoid || t.shared ? 0 : 100);
    for (float& logit : logits) logit = t.ties ? std::round(logit) : logit;
    Route op{rig.floats(f32, s.rows, logits), rig.output(i32, s.rows, k), rig.output(f32, s.rows, k), t.sigmoid,
             t.renormalize};
    if (t.shared) op.shared_id = rig.random().below(s.cols);
    op.groups = t.groups;
    op.chosen_groups = t.chosen_groups;
    if (t.biased) {
      op.shared_gated = false;
      op.choice_bias = rig.normal(f32, 1, op.candidates(), 0.3F);
      op.scale = 2.5F;
      op.epsilon = 0.01F;
    }
    if (t.scaled) op.scales = rig.normal(f32, 1, op.candidates());
    rig.run(op);
    rig.expect("ids", op.ids, kExact);
    rig.expect("mix", op.mix, kF32Tolerance);
  });
}

Case draw_elementwise(Chooser& choose, const Shape& shape) {
  // Of b and of c: none, one to broadcast, or all.
  const std::array rows{choose.among<int64_t>({0, 1, shape.rows}), choose.among<int64_t>({0, 1, shape.rows})};
  const DType others = draw_type(choose);
  const Activation activation = draw_activation(choose);
  const std::string variant =
      tag(activation) + tag("times", rows[0]) + tag("plus", rows[1]) + tag(true, name_of(others));
  return row_case("elementwise", shape, variant, [=](Rig& rig, const Shape& s) {
    const auto other = [&](int64_t count) { return count == 0 ? Tensor{} : rig.normal(others, count, s.cols); };
    run_and_expect(rig, Elementwise{s.input(rig), other(rows[0]), other(rows[1]), s.output(rig), activation, 0.7F});
  });
}

Case draw_norm(Chooser& choose, const Shape& shape) {
  NormSpec spec{.centered = choose.one_in(2), .bare = choose.one_in(4), .addend = choose.one_in(2)};
  spec.addend_scale = spec.addend && choose.one_in(2);
  spec.in_place = choose.one_in(3);
  return norm_case(shape, spec);
}

Case draw_rope(Chooser& choose, Shape shape) {
  const int64_t head_dim = 1 + choose.size(255);
  shape.cols = head_dim * choose.size(9);
  const int64_t pairs = choose.one_in(2) ? choose.size(head_dim / 2) : head_dim / 2;
  const bool adjacent = choose.one_in(2);
  return rope_case(shape, head_dim, pairs, adjacent, choose.one_in(2));
}

Case draw_route(Chooser& choose, const Shape& shape) {
  const int64_t experts = choose.size(1024);
  const int64_t k = choose.size(std::min<int64_t>(experts, 32));
  const RouteTraits traits{choose.one_in(2), choose.one_in(2), choose.one_in(3), choose.one_in(3),
                           choose.one_in(3) && k > 1};
  return route_case({shape.rows, experts, f32, f32, shape.placement}, k, traits);
}

}  // namespace

Case draw_row_case(Chooser& choose) {
  const int64_t rows = choose.size(40);
  const Shape shape{rows, 3 + choose.size(80'000 / rows), draw_type(choose), draw_type(choose), draw_placement(choose)};
  switch (choose.between(0, 4)) {
    case 0: return draw_elementwise(choose, shape);
    case 1: return draw_norm(choose, shape);
    case 2: return softmax_case(shape);
    case 3: return draw_rope(choose, shape);
    default: return draw_route(choose, shape);
  }
}

void add_row_cases(std::vector<Case>& cases) {
  add_elementwise(cases);
  add_norms(cases);
  add_softmax(cases);

  cases.push_back(rope_case({1, 4096}, 128, 64, false, false));
  cases.push_back(rope_case({9, 192}, 64, 32, true, true));
  cases.push_back(rope_case({9, 240, f16, f16, misaligned}, 80, 10, false, false));
  cases.push_back(rope_case({5, 512, bf16, bf16, strided}, 256, 64, false, true));
  cases.push_back(rope_case({5, 21, f32, f16}, 7, 3, true, false));
  cases.push_back(rope_case({65600, 16}, 16, 8, false, false));

  cases.push_back(route_case({1, 128}, 8));
  cases.push_back(route_case({37, 8}, 2));
  cases.push_back(route_case({5, 60, f32, f32, misaligned}, 4, {.renormalize = false}));
  cases.push_back(route_case({5, 33, f32, f32, strided}, 1, {.sigmoid = true, .renormalize = false}));
  cases.push_back(route_case({3, 1024}, 32, {.sigmoid = true}));
  cases.push_back(route_case({3, 4}, 4, {.renormalize = false}));
  cases.push_back(route_case({9, 128}, 8, {.ties = true}));
  cases.push_back(route_case({3, 128}, 8, {.scaled = true}));
  cases.push_back(route_case({9, 257}, 9, {.shared = true}));
  cases.push_back(route_case({9, 32, f32, f32, strided}, 32, {.renormalize = false, .scaled = true, .shared = true}));
  cases.push_back(route_case({9, 64}, 5, {.sigmoid = true, .shared = true, .biased = true}));
  cases.push_back(
      route_case({9, 256}, 9, {.sigmoid = true, .shared = true, .biased = true, .groups = 8, .chosen_groups = 4}));
  cases.push_back(route_case({9, 44, f32, f32, misaligned}, 3,
                             {.sigmoid = true, .renormalize = false, .biased = true, .groups = 4, .chosen_groups = 2}));
  cases.push_back(route_case({9, 8}, 1, {.sigmoid = true, .groups = 4}));
  cases.push_back(route_case({65600, 8}, 2));
}

}  // namespace bitmill::selftest
