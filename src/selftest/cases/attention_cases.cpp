// Attention: each option in decode and in prefill, and lengths on both sides of a page and of a tile.
#include "selftest/cases/attention_case.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Placement;
using Sequences = std::vector<SequenceSpec>;
using Specs = std::vector<AttentionSpec>;

constexpr KvType kInt8 = KvType::int8;

void add_options(Specs& specs, const Sequences& sequences) {
  Specs options{
      {.pairs = 32},
      {.head_dim = 128, .norms = true, .pairs = 64},
      {.type = f16, .pairs = 32, .adjacent = true, .placement = strided},
      {.type = bf16, .norms = true, .pairs = 8, .placement = misaligned},
      {.kv = kInt8},
      {.group = 4, .head_dim = 128, .kv = kInt8, .window = 40, .norms = true, .pairs = 64},
      {.causal = false},
      {.causal = false, .window = 20},
      {.window = 1},
      {.window = 33, .soft_cap = true},
      {.group = 7, .head_dim = 128, .window = 70},
      {.kv_heads = 1, .group = 6, .head_dim = 128, .window = 70, .soft_cap = true, .sinks = true},
      {.norms = true, .pairs = 32, .separate = true},
      {.hint = false},
      {.pairs = 32, .rotary_apart = true},
      {.head_dim = 80, .norms = true, .pairs = 36, .rotary_apart = true, .rotary_axes = true},
      {.group = 8, .window = 50, .sinks = true},
      {.group = 9, .head_dim = 32, .kv = kInt8, .soft_cap = true, .sinks = true},
  };
  for (const int64_t group : {1, 3, 7, 8, 16}) options.push_back({.kv_heads = group == 1 ? 3 : 1, .group = group});
  for (const int64_t head_dim : {16, 80, 96, 256, 512}) {
    options.push_back({.kv_heads = 1, .head_dim = head_dim, .pairs = head_dim / 2});
  }
  for (AttentionSpec& option : options) option.sequences = sequences;
  specs.insert(specs.end(), options.begin(), options.end());
}

void add_magnitudes(Specs& specs) {
  using enum Magnitudes;
  const Sequences mixed{{40, 1}, {450, 1}, {130, 17}};  // enough rows for flash attention
  for (const KvType kv : {KvType::f16, kInt8}) {
    for (const Magnitudes magnitudes : {huge_values, tiny_values, huge_keys, huge_queries, uneven}) {
      specs.push_back({.sequences = mixed, .kv_heads = 1, .group = 8, .kv = kv, .pairs = 32, .magnitudes = magnitudes});
    }
    specs.push_back({.sequences = {{30, 1}, {3, 1}}, .kv = kv, .window = 2, .magnitudes = uneven});
    specs.push_back({.sequences = {{20, 40}}, .kv = kv, .window = 2, .magnitudes = uneven});
  }
  for (const Magnitudes magnitudes : {tiny_values, huge_keys, uneven}) {
    specs.push_back({.sequences = mixed, .kv_heads = 1, .soft_cap = true, .sinks = true, .magnitudes = magnitudes});
  }
}

/// One token for each sequence, with histories of up to `longest`.
Sequences decode_batch(int64_t count, int64_t longest) {
  Sequences batch;
  for (int64_t i = 0; i < count; ++i) batch.push_back({i * 37 % (longest + 1), 1});
  return batch;
}

void add_lengths(Specs& specs) {
  for (const int64_t history : {0, 1, 30, 31, 32, 63, 64, 255, 600}) specs.push_back({{{history, 1}}});
  for (const int64_t rows : {2, 16, 17, 32, 33, 64, 65, 128, 129}) specs.push_back({{{0, rows}}});
  specs.push_back({{{257, 3}}});
  // Steps that check guesses.
  specs.push_back({.sequences = {{30, 1}, {94, 4}, {600, 6}}, .kv_heads = 1, .norms = true, .pairs = 16});
  specs.push_back({.sequences = {{60, 8}, {5, 8}}, .kv = kInt8, .window = 20, .sinks = true});
  specs.push_back({.sequences = {{0, 257}}, .kv_heads = 1, .group = 1});
  specs.push_back({.sequences = {{600, 1}}, .window = 100});
  specs.push_back({.sequences = {{300, 70}}, .window = 64});

  // With one KV head, even three SMs share out these contexts.
  specs.push_back({.sequences = {{620, 1}}, .kv_heads = 1, .pairs = 32});
  specs.push_back({.sequences = {{640, 1}}, .kv_heads = 1, .sinks = true});
  specs.push_back({.sequences = {{700, 1}}, .kv_heads = 1, .kv = kInt8, .window = 500});
  specs.push_back({.sequences = {{450, 1}, {20, 1}, {700, 1}}, .kv_heads = 1, .group = 3});

  const Sequences mixed{{40, 1}, {0, 1}, {95, 1}, {0, 35}, {7, 1}, {33, 18}};
  specs.push_back({.sequences = mixed, .norms = true, .pairs = 32});
  specs.push_back({.sequences = mixed, .kv = kInt8, .window = 24});
  specs.push_back({.sequences = mixed, .causal = false, .hint = false});
  specs.push_back({.sequences = mixed, .causal = false, .window = 9, .two_sided = true});
  specs.push_back(
      {.sequences = {{0, 300}}, .kv_heads = 1, .group = 1, .causal = false, .window = 70, .two_sided = true});
  specs.push_back({.sequences = mixed, .causal = false, .bias_reach = 20});
  specs.push_back({.sequences = {{0, 140}}, .group = 1, .causal = false, .bias_reach = 128});
  specs.push_back({.sequences = decode_batch(40, 44), .kv_heads = 1});

  // With as many sequences as SMs, a block takes several KV heads.
  specs.push_back({.sequences = {{300, 1}, {20, 1}, {130, 1}}, .group = 3, .head_dim = 32, .sinks = true, .pairs = 16});
  specs.push_back({.sequences = decode_batch(5, 160), .kv_heads = 4, .head_dim = 32, .kv = kInt8, .window = 120});
}

void add_model_sizes(Specs& specs) {
  const auto add = [&](const Sequences& sequences, int64_t kv_heads, KvType kv = KvType::f16, int64_t window = 0) {
    specs.push_back({.sequences = sequences,
                     .kv_heads = kv_heads,
                     .group = 4,
                     .head_dim = 128,
                     .kv = kv,
                     .window = window,
                     .pairs = 64});
  };
  add({{4095, 1}}, 8);
  add({{100, 1}, {3000, 1}, {0, 1}, {1023, 1}}, 2, kInt8);
  add(decode_batch(33, 400), 8);
  add(decode_batch(70, 200), 8);
  add({{0, 520}}, 2);
  add({{3000, 100}}, 1, KvType::f16, 1024);
  add({{0, 2100}}, 8);
  add({{32767, 1}}, 8);
  add({{131000, 1}}, 1, kInt8);
  add({{70000, 130}}, 1);
  specs.push_back({.sequences = {{0, 65600}}, .kv_heads = 1, .group = 1, .head_dim = 16, .window = 8});
}

/// A decode kernel is made for its heads, and for one sequence, a few or many. These are the forms that published
/// models get, so that the check for spills meets each of them.
void add_published_heads(Specs& specs) {
  const Specs models{
      {.kv_heads = 8, .group = 4, .head_dim = 128, .pairs = 64},                                 // Llama 3 8B
      {.kv_heads = 8, .group = 4, .head_dim = 128, .kv = kInt8, .window = 4096, .pairs = 64},    // Mistral 7B
      {.kv_heads = 2, .group = 6, .head_dim = 128, .pairs = 64},                                 // Qwen2 1.5B
      {.kv_heads = 4, .group = 8, .head_dim = 128, .norms = true, .pairs = 64},                  // Qwen3 30B
      {.kv_heads = 2, .group = 8, .head_dim = 256, .norms = true, .pairs = 32},                  // Qwen3.5 35B
      {.kv_heads = 1, .group = 4, .head_dim = 256, .window = 512, .norms = true, .pairs = 128},  // Gemma 3 1B
      {.kv_heads = 4, .group = 6, .head_dim = 256, .kv = kInt8, .norms = true, .pairs = 32},     // Qwen3.8 27B
      {.kv_heads = 2, .group = 8, .head_dim = 512, .norms = true, .pairs = 256},                 // Gemma 4 26B
      {.kv_heads = 32, .group = 1, .head_dim = 96, .window = 2047, .pairs = 48},                 // Phi-3 mini
      {.kv_heads = 8, .group = 8, .window = 128, .sinks = true, .pairs = 32},                    // gpt-oss
      {.kv_heads = 1, .group = 4, .norms = true, .pairs = 32},  // the most pieces for the fewest registers
  };
  for (AttentionSpec spec : models) {
    for (const int64_t count : {1, 2, 32, 128}) {
      spec.sequences = decode_batch(count, 1);
      specs.push_back(spec);
    }
  }
}

}  // namespace

Case draw_attention_case(Chooser& choose) {
  AttentionSpec spec{.kv_heads = choose.size(3),
                     .group = choose.size(17),
                     .head_dim = 16 * choose.size(16),
                     .kv = choose.one_in(3) ? kInt8 : KvType::f16,
                     .type = draw_type(choose),
                     .causal = !choose.one_in(4),
                     .window = choose.one_in(3) ? choose.size(100) : 0,
                     .soft_cap = choose.one_in(4),
                     .sinks = choose.one_in(4),
                     .norms = choose.one_in(3),
                     .adjacent = choose.one_in(2),
                     .rotary_apart = choose.one_in(4),
                     .separate = choose.one_in(4),
                     .hint = !choose.one_in(4),
                     .placement = draw_placement(choose)};
  // A norm would undo the scaling of keys against queries, and f16 cannot hold the inputs.
  if (!spec.norms && spec.type != f16 && choose.one_in(3))
    spec.magnitudes = static_cast<Magnitudes>(choose.between(1, 4));
  spec.pairs = choose.among<int64_t>({0, spec.head_dim / 2, choose.size(spec.head_dim / 2)});
  if (choose.one_in(6)) {
    spec.kv_heads = 1;
    spec.kv = KvType::f16;
    spec.latent = 32 * choose.size(8);
    spec.pairs = 16 * choose.size(2);
    spec.head_dim = spec.latent + 2 * spec.pairs;
    spec.magnitudes = Magnitudes::ordinary;
  } else if (spec.causal && spec.window == 0 && choose.one_in(4)) {
    spec.block_size = int64_t{1} << choose.between(0, 5);
    spec.budget = choose.size(20);
  }
  for (int64_t count = choose.size(4); count > 0; --count) {
    spec.sequences.push_back({choose.size(300) - 1, choose.one_in(2) ? choose.size(70) : 1});
  }
  return attention_case(spec);
}

void add_attention_cases(std::vector<Case>& cases) {
  Specs specs;
  add_options(specs, {{5, 1}, {140, 1}});
  add_options(specs, {{0, 19}, {75, 38}});
  add_magnitudes(specs);
  add_lengths(specs);
  add_model_sizes(specs);
  add_published_heads(specs);
  for (const AttentionSpec& spec : specs) cases.push_back(attention_case(spec));
}

}  // namespace bitmill::selftest
