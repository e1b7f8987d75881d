#include "bench/ops/workloads.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/sizes.h"

namespace bitmill::bench {
namespace {

using enum DType;
using selftest::format_named;
using selftest::WeightSpec;

double bytes_of(const Tensor& t) { return t ? static_cast<double>(t.rows * t.cols * size_of(t.dtype)) : 0; }

struct MatmulOptions {
  explicit MatmulOptions(Words& words)
      : x(words.type("x")),
        y(words.type("y")),
        in_place(words.flag("in_place")),
        norm(words.flag("norm")),
        gated(words.flag("gated")),
        bias(words.flag("bias")),
        accumulate(words.flag("accumulate")) {}

  DType x, y;
  bool in_place, norm, gated, bias, accumulate;
};

int64_t outputs_of(const WeightSpec& spec) {
  int64_t rows = 0;
  for (const auto& part : spec.parts) rows += part.rows;
  return rows;
}

double expert_bytes(const WeightSpec& spec) {
  int64_t bytes = 0;
  for (const auto& part : spec.parts) bytes += Matrix{&format_named(part.format), part.rows, spec.cols}.bytes();
  return static_cast<double>(spec.gated ? 2 * bytes : bytes);
}

double flops_per_row(const WeightSpec& spec) {
  return (spec.gated ? 4.0 : 2.0) * static_cast<double>(outputs_of(spec) * spec.cols);
}

Matmul make_matmul(Stage& stage, const WeightSpec& spec, const MatmulOptions& o, int64_t x_rows, int64_t y_rows) {
  Matmul op{.x = stage.normal(o.x, x_rows, spec.cols), .accumulate = o.accumulate};
  op.y = o.accumulate ? stage.normal(f32, y_rows, outputs_of(spec)) : stage.output(o.y, y_rows, outputs_of(spec));
  if (o.norm) op.norm = {stage.normal(f32, 1, spec.cols), 1e-5F};
  if (o.bias) op.bias = stage.normal(f32, 1, op.y.cols);
  if (spec.gated) op.activation = Activation::silu;
  return op;
}

/// Adds one matmul to each launch.
void append_matmul(Stage& stage, Workload& work, const WeightSpec& spec, const MatmulOptions& options, int64_t rows) {
  Matmul op = make_matmul(stage, spec, options, rows, rows);
  const std::vector<WeightView> copies = stage.weights(spec, options.in_place, std::ssize(work.launches));
  for (size_t i = 0; i < copies.size(); ++i) {
    op.w = copies[i];
    work.launches[i].emplace_back(op);
  }
  work.bytes += expert_bytes(spec) + bytes_of(op.x) + bytes_of(op.y);
  work.flops += static_cast<double>(rows) * flops_per_row(spec);
}

Workload matmul(Stage& stage, Words& words) {
  const std::string format = words.next("FORMAT");
  const int64_t rows = words.next_number("M");
  WeightSpec spec{{{format, words.next_number("N")}}, words.next_number("K")};
  for (std::string text = words.text("part", ""); !text.empty(); text = words.text("part", "")) {
    const size_t colon = text.find(':');
    spec.parts.push_back({text.substr(0, colon), parse_number(text.substr(colon + 1), "the N of a part")});
  }
  const MatmulOptions options(words);
  spec.gated = options.gated;
  Workload work;
  work.launches.resize(stage.copies_for(expert_bytes(spec)));
  append_matmul(stage, work, spec, options, rows);
  return work;
}

/// The four matmuls of a layer of an 8B Llama.
Workload layer(Stage& stage, Words& words) {
  const std::string format = words.next("FORMAT");
  const int64_t rows = words.next_number("M");
  const bool fused = words.flag("fused");
  MatmulOptions options(words);
  const std::array<WeightSpec, 4> specs{{{{{format, 6144}}, 4096},
                                         {{{format, 4096}}, 4096},
                                         {{{format, fused ? 14336 : 28672}}, 4096, 1, fused},
                                         {{{format, 4096}}, 14336}}};
  double bytes = 0;
  for (const WeightSpec& spec : specs) bytes += expert_bytes(spec);
  Workload work;
  work.launches.resize(stage.copies_for(bytes));
  for (size_t i = 0; i < specs.size(); ++i) {
    options.norm = fused && i % 2 == 0;
    options.accumulate = fused && i % 2 == 1;
    append_matmul(stage, work, specs[i], options, rows);
  }
  return work;
}

Workload experts(Stage& stage, Words& words) {
  const std::string format = words.next("FORMAT");
  const int64_t tokens = words.next_number("TOKENS");
  WeightSpec spec{{{format, words.next_number("N")}}, words.next_number("K"), words.next_number("EXPERTS")};
  const int64_t slots = std::min(words.next_number("SLOTS"), spec.experts);
  const bool down = words.flag("down");
  const MatmulOptions options(words);
  spec.gated = options.gated;
  const int64_t pairs = tokens * slots;
  Matmul op = make_matmul(stage, spec, options, down ? pairs : tokens, down ? tokens : pairs);
  if (down) op.expert_mix = stage.normal(f32, tokens, slots);

  // Each stack is walked in steps that share no expert while there are enough of them.
  const std::vector<WeightView> stacks =
      stage.weights(spec, options.in_place, stage.copies_for(expert_bytes(spec) * static_cast<double>(spec.experts)));
  Workload work{.flops = static_cast<double>(pairs) * flops_per_row(spec)};
  double touched = 0;
  for (const WeightView& stack : stacks) {
    std::vector<int32_t> order;
    for (int64_t step = 0; step < std::max<int64_t>(1, spec.experts / pairs); ++step) {
      std::vector<int32_t> ids;
      for (int64_t token = 0; token < tokens; ++token) {
        if (tokens > 1 || std::ssize(order) < slots) order = stage.random().permutation(spec.experts);
        ids.insert(ids.end(), order.end() - slots, order.end());
        order.resize(order.size() - slots);
      }
      touched += static_cast<double>(std::set(ids.begin(), ids.end()).size());
      op.w = stack;
      op.expert_ids = stage.ints(tokens, ids);
      work.launches.push_back({op});
    }
  }
  work.bytes =
      touched / static_cast<double>(work.launches.size()) * expert_bytes(spec) + bytes_of(op.x) + bytes_of(op.y);
  return work;
}

Batch even_batch(Stage& stage, int64_t sequences, int64_t rows, int64_t depth) {
  std::vector<int32_t> positions(sequences * rows);
  for (size_t i = 0; i < positions.size(); ++i) positions[i] = static_cast<int32_t>(depth + i % rows);
  std::vector<int32_t> starts;
  for (int64_t s = 0; s <= sequences; ++s) starts.push_back(static_cast<int32_t>(s * rows));
  return {
      .positions = stage.ints(1, positions), .starts = stage.ints(1, starts), .single_rows = rows == 1 ? sequences : 0};
}

Workload attention(Stage& stage, Words& words, int64_t sequences, int64_t rows) {
  const int64_t depth = words.next_number("DEPTH", 0);
  const int64_t heads = words.number("heads", 32);
  const KvLayout layout{words.number("kv", 8), words.number("dim", 128),
                        words.flag("int8") ? KvType::int8 : KvType::f16};
  const DType type = words.type("x");
  const int64_t pages = sequences * ceil_div(depth + rows, kPageTokens);
  const int64_t cache_bytes = pages * stage.device().kv_page_bytes(layout);

  Attention op{.q = stage.normal(type, sequences * rows, heads * layout.head_dim),
               .k = stage.normal(type, sequences * rows, layout.heads * layout.head_dim),
               .v = stage.normal(type, sequences * rows, layout.heads * layout.head_dim),
               .y = stage.output(words.type("y"), sequences * rows, heads * layout.head_dim),
               .batch = even_batch(stage, sequences, rows, depth),
               .scale = 1 / std::sqrt(static_cast<float>(layout.head_dim)),
               .rotation = {stage.normal(f32, 1, layout.head_dim / 2)}};
  op.batch.page_table = stage.ints(sequences, stage.random().permutation(pages));
  if (words.flag("norm")) op.q_norm = op.k_norm = {stage.normal(f32, 1, layout.head_dim), 1e-5F};

  const int64_t scores = sequences * heads * (rows * depth + rows * (rows + 1) / 2);
  Workload work{.bytes = static_cast<double>(cache_bytes) + bytes_of(op.q) + 2 * bytes_of(op.k) + bytes_of(op.y),
                .flops = 4 * static_cast<double>(scores * layout.head_dim)};
  const Tensor history = stage.normal(f16, depth + rows, op.k.cols);
  Attention fill{.k = history, .v = history, .batch = even_batch(stage, 1, history.rows, 0)};
  for (int64_t i = 0; i < stage.copies_for(work.bytes); ++i) {
    op.cache = fill.cache = {stage.output(f16, 1, cache_bytes / 2).data, pages, layout};
    for (int64_t s = 0; s < sequences; ++s) {
      fill.batch.page_table = op.batch.page_table.row_range(s, 1);
      stage.run(fill);
    }
    work.launches.push_back({op});
  }
  return work;
}

Workload decode(Stage& stage, Words& words) { return attention(stage, words, words.next_number("BATCH"), 1); }
Workload prefill(Stage& stage, Words& words) { return attention(stage, words, 1, words.next_number("ROWS")); }

Workload delta(Stage& stage, Words& words) {
  constexpr DeltaShape kShape{16, 32, 128, 128, 4};
  const int64_t sequences = words.next_number("BATCH");
  const int64_t rows = sequences * words.next_number("ROWS");
  DeltaNet op{.qkv = stage.normal(f32, rows, kShape.channels()),
              .gate = stage.normal(f32, rows, kShape.heads * kShape.value_dim),
              .strength = stage.normal(f32, rows, kShape.heads),
              .decay = stage.normal(f32, rows, kShape.heads),
              .y = stage.output(f32, rows, kShape.heads * kShape.value_dim),
              .shape = kShape,
              .filter = stage.normal(f32, kShape.channels(), kShape.taps),
              .decay_rate = stage.ints(1, std::vector(kShape.heads, std::bit_cast<int32_t>(-0.1F))),
              .decay_bias = stage.normal(f32, 1, kShape.heads),
              .norm = {stage.normal(f32, 1, kShape.value_dim), 1e-6F},
              .batch = even_batch(stage, sequences, rows / sequences, 1),
              .batch_invariant = words.flag("invariant")};
  op.decay_rate.dtype = f32;
  std::vector<int32_t> slots(2 * sequences);
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = static_cast<int32_t>(i / 2);
  op.batch.state_slots = stage.ints(sequences, slots);

  Workload work{.bytes =
                    static_cast<double>(8 * sequences * kShape.state_floats()) + bytes_of(op.qkv) + 2 * bytes_of(op.y)};
  for (int64_t i = 0; i < stage.copies_for(work.bytes); ++i) {
    op.states = stage.normal(f32, sequences, kShape.state_floats());
    work.launches.push_back({op});
  }
  return work;
}

/// For ops on whole rows: `make` asks for its large operands, which are counted.
class Rows {
 public:
  Rows(Stage& stage, Words& words)
      : rows(words.next_number("M")),
        cols(words.next_number("D")),
        stage_(stage),
        x_(words.type("x")),
        y_(words.type("y")) {}

  Tensor input() { return counted(stage_.normal(x_, rows, cols)); }
  Tensor output() { return counted(stage_.output(y_, rows, cols)); }

  Workload repeat(const std::function<Op()>& make) {
    Workload work{.launches = {{make()}}, .bytes = bytes_};
    while (std::ssize(work.launches) < stage_.copies_for(work.bytes)) work.launches.push_back({make()});
    return work;
  }

  const int64_t rows;
  const int64_t cols;

 private:
  Tensor counted(const Tensor& tensor) {
    bytes_ += bytes_of(tensor);
    return tensor;
  }

  Stage& stage_;
  DType x_, y_;
  double bytes_ = 0;
};

Workload norm(Stage& stage, Words& words) {
  Rows r(stage, words);
  const bool add = words.flag("add");
  const bool centered = words.flag("centered");
  const Tensor weight = stage.normal(f32, 1, r.cols);
  return r.repeat([&] {
    Norm op{r.input(), r.output(), weight, centered ? weight : Tensor{}, 1e-5F, centered};
    if (add) op.addend = r.input();
    if (add) op.sum = r.output();
    return op;
  });
}

Workload elementwise(Stage& stage, Words& words) {
  Rows r(stage, words);
  const bool add = words.flag("add");
  const bool glu = words.flag("glu");
  const Activation activation = words.flag("gelu") ? Activation::gelu_erf : glu ? Activation::silu : Activation::none;
  return r.repeat([&] {
    return Elementwise{r.input(), glu ? r.input() : Tensor{}, add ? r.input() : Tensor{}, r.output(), activation};
  });
}

Workload softmax(Stage& stage, Words& words) {
  Rows r(stage, words);
  return r.repeat([&] { return Softmax{r.input(), r.output()}; });
}

Workload rope(Stage& stage, Words& words) {
  Rows r(stage, words);
  const int64_t dim = words.number("dim", 128);
  const Tensor positions = stage.ints(1, stage.random().permutation(r.rows));
  const Rotation rotation{stage.normal(f32, 1, dim / 2)};
  return r.repeat([&] { return Rope{r.input(), r.output(), positions, dim, rotation}; });
}

Workload route(Stage& stage, Words& words) {
  Rows r(stage, words);
  const int64_t slots = words.next_number("SLOTS");
  return r.repeat([&] { return Route{r.input(), stage.output(i32, r.rows, slots), stage.output(f32, r.rows, slots)}; });
}

Workload sample(Stage& stage, Words& words) {
  Rows r(stage, words);
  const SampleSettings settings{0.8F, words.flag("top_k") ? 40 : 0, words.flag("top_p") ? 0.95F : 1,
                                words.flag("min_p") ? 0.05F : 0};
  const auto row = std::bit_cast<std::array<int32_t, kSampleSettingsWords>>(settings);
  std::vector<int32_t> all;
  for (int64_t i = 0; i < r.rows; ++i) all.insert(all.end(), row.begin(), row.end());
  const Tensor table = words.flag("argmax") ? Tensor{} : stage.ints(r.rows, all);
  return r.repeat([&] { return Sample{r.input(), stage.output(i32, 1, r.rows), table}; });
}

}  // namespace

Workload build_workload(Stage& stage, Words words) {
  static const std::map<std::string, Workload (*)(Stage&, Words&)> kinds{
      {"matmul", matmul},   {"layer", layer}, {"experts", experts}, {"decode", decode},
      {"prefill", prefill}, {"delta", delta}, {"norm", norm},       {"elementwise", elementwise},
      {"softmax", softmax}, {"rope", rope},   {"route", route},     {"sample", sample}};
  const std::string kind = words.next("the op");
  if (!kinds.contains(kind)) fail(ErrorKind::invalid_argument, "'{}' is neither an op nor a preset; see --help", kind);
  stage.next_case();
  Workload work = kinds.at(kind)(stage, words);
  words.finish();
  return work;
}

}  // namespace bitmill::bench
