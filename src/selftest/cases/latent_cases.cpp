// Attention over a latent cache, and the products with a matrix for each head that stand before and after it.
#include "selftest/cases/attention_case.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using Sequences = std::vector<SequenceSpec>;

Case latent_case(AttentionSpec spec) {
  spec.kv_heads = 1;
  spec.head_dim = spec.latent + 2 * spec.pairs;
  return attention_case(spec);
}

Case head_matmul_case(const char* format, int64_t tokens, int64_t heads, int64_t outputs, int64_t cols,
                      Placement placement = Placement::strided) {
  const auto run = [=](Rig& rig) {
    const WeightView w = rig.weights({{{format, outputs}}, cols, heads});
    rig.place(placement);
    const HeadMatmul op{rig.normal(f32, tokens * heads, cols), w, rig.output(f32, tokens * heads, outputs)};
    rig.run(op);
    rig.expect("y", op.y, matmul_tolerance(rig.arithmetic(), format_named(format), f32, false));
  };
  return {fmt::format("head_matmul/{}/m{}/h{}/n{}/k{}/", format, tokens, heads, outputs, cols) + tag(placement),
          cost_of((tokens + kWorkPerValue) * heads * outputs * cols), run};
}

}  // namespace

void add_latent_cases(std::vector<Case>& cases) {
  // On Hopper, latents of 128 take wgmma and the others mma.
  const Sequences mixed{{40, 1}, {0, 1}, {0, 35}, {200, 7}};
  for (const AttentionSpec& spec : std::vector<AttentionSpec>{
           {.sequences = mixed, .group = 5, .norms = true, .pairs = 16, .adjacent = true, .latent = 128},
           {.sequences = mixed, .group = 5, .pairs = 32, .placement = Placement::misaligned, .latent = 32},
           {.sequences = {{300, 1}}, .group = 20, .sinks = true, .pairs = 32, .latent = 128},
           {.sequences = {{60, 9}},
            .type = bf16,
            .window = 50,
            .soft_cap = true,
            .pairs = 16,
            .rotary_apart = true,
            .latent = 96},
           {.sequences = {{60, 9}}, .pairs = 32, .separate = true, .magnitudes = Magnitudes::uneven, .latent = 128},
           {.sequences = {{70, 1}}, .pairs = 32, .magnitudes = Magnitudes::huge_keys, .latent = 64},
           {.sequences = {{70, 2}}, .group = 3, .norms = true, .pairs = 32, .adjacent = true, .latent = 512},
       }) {
    cases.push_back(latent_case(spec));
  }

  // GLM-4.7-Flash, Kimi K2 and DeepSeek V3
  for (const int64_t heads : {20, 64, 128}) {
    Sequences batch(140, {3, 1});
    batch[5].history = 4200;
    for (const Sequences& sequences : {Sequences{{9000, 1}}, Sequences{{500, 1}, {1000, 70}}, batch}) {
      cases.push_back(latent_case(
          {.sequences = sequences, .group = heads, .norms = true, .pairs = 32, .adjacent = true, .latent = 512}));
    }
  }

  for (const int64_t tokens : {1, 3, 9}) cases.push_back(head_matmul_case("Q8_0", tokens, 5, 40, 96));
  cases.push_back(head_matmul_case("F32", 2, 3, 32, 48, Placement::misaligned));
  for (const int64_t tokens : {1, 8, 300}) {
    cases.push_back(head_matmul_case("Q5_0", tokens, 20, 512, 192));
    cases.push_back(head_matmul_case("Q4_K", tokens, 20, 256, 512));
    cases.push_back(head_matmul_case("BF16", tokens, 128, 512, 128));
  }
}

}  // namespace bitmill::selftest
