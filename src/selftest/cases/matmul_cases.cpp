// Matmuls: every format, both sides of each tile size and dispatch threshold, and each prologue and epilogue.
#include <algorithm>

#include "base/sizes.h"
#include "selftest/cases/matmul_case.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Activation;
using enum Placement;
using enum Residence;
using Specs = std::vector<MatmulSpec>;

constexpr const char* kMlx4 = "mlx-4-g64-bf16";

/// MLX's affine formats are a cross product. These take in each width, group and type of scale.
bool stands_for_others(const Format& format) {
  constexpr std::array kAffine{"mlx-2-g32-f16",  "mlx-3-g64-bf16", "mlx-4-g32-f32", kMlx4,
                               "mlx-4-g128-f16", "mlx-5-g128-f32", "mlx-6-g64-f16", "mlx-8-g128-bf16"};
  return format.min.stream != 2 || format.has_zero_points || std::ranges::find(kAffine, format.name) != kAffine.end();
}

void add_formats(Specs& specs) {
  size_t turn = 0;
  for (const Format& format : typical_formats()) {
    const std::string& name = format.name;
    const std::vector<int64_t> widths = tile_widths(format);
    ++turn;
    if (!stands_for_others(format)) {
      specs.push_back({{name, std::array{1, 11, 70, 2}[turn % 4], 40, widths[turn % widths.size()]}});
      continue;
    }
    if (format.read_only ||
        format.code.codebook !=
            nullptr) {  // these differ from the others in their decoder alone: once through each kernel
      specs.push_back({{name, 1, 40, widths.front()}});
      specs.push_back({{name, turn % 2 == 0 ? 5 : 11, 40, widths.back()}});
      specs.push_back({{name, 2, 21, widths.back()}, {.residence = borrowed, .placement = misaligned}});
      continue;
    }
    for (const int64_t k : widths) {
      for (const int64_t m : {1, 11}) specs.push_back({{name, m, 40, k}});
    }
    specs.push_back({{name, 70, 80, widths.front()}});
    specs.push_back({{name, 1, 77, widths.front()}, {.residence = borrowed}});
    specs.push_back(
        {{name, turn % 2 == 0 ? 1 : 3, 77, widths.back()}, {.residence = borrowed, .placement = misaligned}});
    specs.push_back({{name, 20, 45, widths.back()}, {.residence = borrowed}});
  }
}

void add_shapes(Specs& specs) {
  for (const int64_t m : {1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 256, 257}) {
    specs.push_back({{"Q4_K", m, 129, 256}});
    specs.push_back({{kMlx4, m, 48, 576}});
  }
  for (const int64_t m : {2, 8, 9, 32, 33, 129}) {
    specs.push_back({{"F32", m, 65, 96}});
    specs.push_back({{"F16", m, 65, 96, f16, f16}});
    specs.push_back({{"Q8_0", m, 65, 96}, {.residence = borrowed}});
  }
  for (const int64_t n : {1, 15, 16, 17, 63, 64, 65, 127, 128, 255, 256, 257}) {
    specs.push_back({{"Q4_0", n == 1 ? 8 : 1, n, 288}});
    specs.push_back({{"Q4_0", 40, n, 288}});
  }
  for (const int64_t k : {32, 64, 96, 576, 896, 2016, 2880, 4096, 14336}) {
    const char* format = k % 256 == 0 ? "Q4_K" : k == 2880 ? "MXFP4" : "Q5_0";
    for (const int64_t m : {1, 12, 48}) specs.push_back({{format, m, k > 4096 ? 16 : 48, k}});
  }
  for (const int64_t m : {1, 5, 70}) {
    specs.push_back({{"mlx-nvfp4", m, 40, 48}});
    specs.push_back({{"F32", m, 33, 7}});
    specs.push_back({{"F16", m, 33, 301}});
    specs.push_back({{"BF16", m, 33, 301}, {.residence = borrowed}});
    specs.push_back({{"Q8_0", m, 2100, 64}});  // more tiles than a small chip has blocks
  }
  // K is split, so that the kernel which adds the sums applies the rest.
  specs.push_back({{"F32", 40, 69, 4096}, {.norm = true, .bias = true, .activation = tanh, .accumulate = true}});
  specs.push_back({{"Q4_K", 12, 21, 4096, f32, f16}, {.gated = true, .activation = silu, .placement = misaligned}});
  specs.push_back({{"Q4_K", 1, 9, 65536}, {.norm = true}});  // a row of x that no shared memory holds
}

void add_variants(Specs& specs, int64_t m) {
  const Specs variants{
      {{"Q4_K", m, 72, 512, f16, f16}, {.placement = strided}},
      {{"Q6_K", m, 71, 512, bf16, bf16}, {.placement = misaligned}},
      {{"Q8_0", m, 71, 160, f32, f16}, {.bias = true, .activation = gelu_erf, .placement = misaligned}},
      {{"BF16", m, 72, 320, bf16, f32}},
      {{"BF16", m, 71, 320, f16, bf16}, {.bias = true, .activation = tanh, .placement = misaligned}},
      {{"F32", m, 71, 200}, {.norm = true, .bias = true, .activation = sigmoid, .accumulate = true}},
      {{"F32", m, 24, 200, bf16}, {.gated = true, .bias = true, .activation = silu, .placement = misaligned}},
      {{"Q8_0", m, 24, 1024}, {.gated = true, .bias = true, .activation = gelu_sigmoid, .clamp = true}},
      {{"Q4_K", m, 64, 512}, {.more_parts = {{"Q4_K", 32}, {"Q6_K", 32}}, .norm = true}},
      {{"Q5_0", m, 21, 96}, {.more_parts = {{"Q8_0", 7}, {"F16", 38}}, .norm = true, .bias = true}},
      {{"mlx-nvfp4", m, 24, 64}, {.more_parts = {{kMlx4, 40}}}},
      {{"Q4_K", m, 96, 512}, {.norm = true, .gated = true, .activation = silu}},
      {{kMlx4, m, 43, 320, bf16, bf16}, {.gated = true, .activation = gelu_tanh, .placement = strided}},
      {{"Q6_K", m, 72, 768}, {.accumulate = true}},
      {{"Q4_1", m, 71, 96, f16}, {.bias = true, .accumulate = true, .placement = misaligned}},
      {{"Q5_K", m, 40, 256, f16},
       {.norm = true,
        .bias = true,
        .activation = silu,
        .accumulate = true,
        .residence = borrowed,
        .placement = strided}},
      {{"Q4_K", m, 64, 512}, {.inputs = Inputs::large}},
      {{"F16", m, 64, 512}, {.inputs = Inputs::large}},
      {{"Q4_K", m, 64, 512}, {.norm = true, .inputs = Inputs::large}},
      {{"Q4_K", m, 64, 512}, {.inputs = Inputs::large_sum}},
      {{kMlx4, m, 64, 512, bf16}, {.inputs = Inputs::large_sum, .residence = borrowed}},
      {{"Q4_K", m, 64, 512}, {.inputs = Inputs::uneven}},
  };
  specs.insert(specs.end(), variants.begin(), variants.end());
}

/// The kernel for up to eight rows treats formats with an outer scale apart, and its warps share out tiles by shape.
void add_few_rows(Specs& specs) {
  for (const Format& format : typical_formats()) {
    if (format.outer_scale) specs.push_back({{format.name, 3, 24, 512}});
  }
  for (const Inputs inputs : {Inputs::large, Inputs::large_sum, Inputs::uneven}) {
    for (const char* format : {"Q2_K", "Q4_K", "Q6_K"}) specs.push_back({{format, 4, 24, 512}, {.inputs = inputs}});
  }
  for (const int64_t tiles : {3, 9, 12, 15}) {
    for (const int64_t n : {20, 500}) specs.push_back({{"Q8_0", 6, n, 128 * tiles}});
  }
  specs.push_back({{"Q4_K", 4, 17408, 5120}, {.norm = true, .gated = true, .activation = silu}});
  specs.push_back({{"Q8_0", 6, 70001, 384}});
}

/// Weights beyond f16's range, with each type of scale and through each kernel.
void add_weight_ranges(Specs& specs) {
  using enum Sizes;
  const Specs ranges{
      {{"Q4_K", 1, 130, 256}, {.sizes = by_row}},
      {{"Q4_K", 5, 130, 256}, {.sizes = by_row}},
      {{"Q4_K", 40, 130, 256}, {.sizes = by_row}},
      {{"BF16", 7, 40, 320}, {.gated = true, .sizes = by_row}},
      {{"BF16", 70, 40, 320}, {.gated = true, .sizes = by_row}},
      {{"BF16", 20, 40, 320, bf16}, {.sizes = by_row}},
      {{"BF16", 20, 40, 512}, {.sizes = by_column}},
      {{"F32", 40, 40, 96}, {.sizes = by_row}},
      {{"MXFP4", 20, 40, 512}, {.sizes = by_column}},
      {{"mlx-mxfp8", 20, 40, 256}, {.sizes = by_row}},
      {{"Q8_0", 20, 45, 256}, {.sizes = by_row, .residence = borrowed}},
      {{kMlx4, 8, 40, 256}, {.experts = {Routing::view, 3}, .sizes = by_row}},
      {{kMlx4, 12, 40, 256}, {.experts = {Routing::scattered, 4, 2}, .sizes = by_row}},
  };
  specs.insert(specs.end(), ranges.begin(), ranges.end());
}

void add_codebooks(Specs& specs) {
  using enum Routing;
  for (const int64_t m : {1, 6}) {
    specs.push_back({{"IQ3_S", m, 32, 512}, {.more_parts = {{"IQ2_XS", 16}, {"Q4_K", 16}}, .norm = true}});
  }
  specs.push_back({{"IQ3_S", 1, 16, 20480}});  // x leaves no room for copies of the codebook
  specs.push_back({{"IQ3_S", 130, 80, 512}, {.norm = true, .gated = true, .activation = silu}});
  specs.push_back({{"IQ2_XXS", 20, 45, 512}, {.residence = borrowed}});
  specs.push_back({{"IQ2_XXS", 1, 32, 256}, {.experts = {scattered, 8, 2, true, true}}});
  specs.push_back({{"IQ1_M", 40, 32, 256}, {.gated = true, .activation = silu, .experts = {scattered, 4, 2}}});
}

/// Weights that Hopper multiplies in FP8.
void add_e4m3(Specs& specs) {
  using enum Routing;
  constexpr const char* kFp8 = "FP8-A8";
  constexpr Inputs kExact = Inputs::e4m3;
  const Specs cases{
      {{kFp8, 32, 40, 256}},
      {{kFp8, 33, 40, 256}, {.inputs = kExact}},
      {{kFp8, 40, 24, 4096}, {.bias = true, .accumulate = true, .inputs = kExact}},
      {{kFp8, 70, 32, 384}, {.more_parts = {{kFp8, 7}, {"Q8_0", 16}}, .inputs = kExact, .sizes = Sizes::by_matrix}},
      {{kFp8, 50, 24, 128}, {.inputs = kExact, .sizes = Sizes::by_row}},
      {{kFp8, 50, 45, 256}, {.inputs = kExact, .residence = borrowed}},
      {{kFp8, 300, 16, 128}, {.experts = {Routing::skewed, 6, 2}, .inputs = kExact}},
      {{kFp8, 70, 24, 128}, {.gated = true, .experts = {scattered, 3, 2}, .inputs = kExact}},
      {{kFp8, 67, 43, 256, bf16}, {.norm = true, .gated = true, .activation = silu, .inputs = Inputs::uneven}},
      {{kFp8, 67, 40, 512}, {.inputs = Inputs::large}},
      {{kFp8, 2100, 4096, 2048}, {.inputs = kExact}},
  };
  specs.insert(specs.end(), cases.begin(), cases.end());
}

void add_model_sizes(Specs& specs) {
  for (const int64_t m : {1, 8, 512}) {
    specs.push_back({{"Q4_K", m, 4096, 4096}, {.more_parts = {{"Q4_K", 1024}, {"Q6_K", 1024}}, .norm = true}});
    specs.push_back({{"Q6_K", m, 4096, 14336}, {.accumulate = true}});
  }
  specs.push_back({{"Q4_K", 1, 14336, 4096}, {.norm = true, .gated = true, .activation = silu}});
  specs.push_back({{kMlx4, 300, 3584, 1024}, {.norm = true, .gated = true, .activation = silu}});
  specs.push_back({{"Q8_0", 1, 70001, 64}});
  specs.push_back({{"Q8_0", 9, 70001, 32}});
  specs.push_back({{"Q8_0", 2, 70001, 32}, {.residence = borrowed}});
  specs.push_back({{"Q8_0", 9, 33000, 4096}, {.bias = true, .residence = borrowed}});  // repacked in two slabs
  specs.push_back({{"Q8_0", 65600, 17, 32}});
  specs.push_back({{"F32", 65600, 17, 32}, {.residence = borrowed}});
  specs.push_back({{"BF16", 1030, 1100, 1024, bf16, bf16}});
  specs.push_back({{"F32", 1030, 1100, 1024}});
}

/// A gate and up projection, and the down projection that combines the experts. With biases, the pair is gpt-oss's.
void add_expert_pair(Specs& specs, MatmulSpec spec) {
  MatmulSpec up = spec;
  up.norm = up.gated = true;
  up.activation = spec.bias ? gelu_sigmoid : silu;
  up.clamp = spec.bias;
  specs.push_back(up);
  spec.experts.row_per_pair = spec.experts.mix = spec.accumulate = true;
  specs.push_back(spec);
}

void add_experts(Specs& specs) {
  using enum Routing;
  for (const int64_t m : {1, 5, 70}) {
    for (const Routing routing : {scattered, crowded, sparse, out_of_range}) {
      add_expert_pair(specs, {{"Q4_K", m, m == 1 ? 256 : 32, 256}, {.experts = {routing, 8, 2}}});
    }
    specs.push_back({{kMlx4, m, 37, 192, bf16, bf16}, {.experts = {scattered, 5, 3}, .placement = misaligned}});
    specs.push_back(
        {{"MXFP4", m, 37, 96, f16, f16}, {.experts = {scattered, 5, 3, false, true}, .placement = strided}});
    specs.push_back({{"F32", m, 24, 72}, {.experts = {scattered, 4, 2, true}}});
    specs.push_back({{"Q6_K", m, 21, 256}, {.experts = {scattered, 6, 2}, .residence = borrowed}});
    specs.push_back({{kMlx4, m, 21, 64}, {.experts = {out_of_range, 6, 2, true, true}, .residence = borrowed}});
    specs.push_back({{"Q8_0", m, 37, 96}, {.experts = {view, 3}}});
    specs.push_back({{kMlx4, m, 37, 64}, {.experts = {view, 3}, .residence = borrowed}});
  }
  add_expert_pair(specs, {{"MXFP4", 2, 40, 64}, {.bias = true, .experts = {out_of_range, 32, 4}}});
  for (const int64_t m : {1, 40}) {
    add_expert_pair(specs, {{"MXFP4", m, 40, 192}, {.bias = true, .experts = {scattered, 6, 4}}});
    add_expert_pair(specs, {{"F32", m, 24, 72}, {.bias = true, .experts = {scattered, 4, 2}}});
    add_expert_pair(specs, {{"NVFP4", m, 32, 128}, {.experts = {scattered, 4, 2}, .sizes = Sizes::by_matrix}});
  }
  specs.push_back({{"mlx-nvfp4", 5, 24, 64}, {.gated = true, .experts = {view, 3}, .sizes = Sizes::by_matrix}});
  // A few tokens stream their experts, until they begin to share them.
  for (const int64_t m : {2, 4, 5, 9}) add_expert_pair(specs, {{"Q4_0", m, 16, 64}, {.experts = {scattered, 32, 2}}});
  specs.push_back({{"Q8_0", 300, 16, 64}, {.experts = {crowded, 4, 1}}});
  specs.push_back({{"Q8_0", 730, 16, 32}, {.experts = {out_of_range, 4, 2, true, true}}});  // sorted by its own launch
  // Blocks of every width, placed by the kernel that packs and by the sort.
  for (const int64_t m : {37, 150}) add_expert_pair(specs, {{"Q4_0", m, 16, 256}, {.experts = {skewed, 12, 2}}});
  specs.push_back({{"Q4_0", 1070, 16, 64}, {.experts = {skewed, 8, 2}}});
  for (const int64_t m : {100, 400, 1000, 3000})
    add_expert_pair(specs, {{"Q4_K", m, 768, 1024}, {.experts = {skewed, 64, 4}}});
  specs.push_back({{"Q4_0", 9, 16, 32}, {.experts = {scattered, 128, 8, true, true}}});
  specs.push_back({{"Q4_0", 40, 16, 32}, {.experts = {scattered, 1024, 32}}});
  specs.push_back({{"Q8_0", 33000, 16, 32}, {.experts = {scattered, 4, 2}}});
  for (const int64_t m : {1, 8, 256}) add_expert_pair(specs, {{"Q4_K", m, 768, 2048}, {.experts = {scattered, 32, 8}}});
  // Stacks over 4 GiB.
  for (const int64_t m : {1, 48}) specs.push_back({{"Q8_0", m, 2048, 4096}, {.experts = {sparse, 512, 3}}});
  specs.push_back({{"Q8_0", 2, 2048, 4096}, {.experts = {sparse, 512, 3}, .residence = borrowed}});
}

// Where the pairs fit the slots, the CPU takes some of the misses unless y has 16 bits or the weights are floats. More
// pairs go through a whole stack. Most shapes are those above, so that only the cache's own kernels are new.
void add_cached_experts(Specs& specs) {
  using enum Routing;
  const auto cached = [](int64_t slots, ExpertSpec experts) {
    experts.cached = slots;
    return experts;
  };
  for (const Routing routing : {scattered, crowded, out_of_range}) {
    add_expert_pair(specs, {{"Q4_K", 1, 256, 256}, {.experts = cached(2, {routing, 8, 2})}});
    add_expert_pair(specs, {{"Q4_K", 5, 32, 256}, {.experts = cached(3, {routing, 8, 2})}});
  }
  for (const int64_t m : {1, 40})
    add_expert_pair(specs,
                    {{"MXFP4", m, 40, 192}, {.bias = true, .experts = cached(4, {scattered, m == 1 ? 32 : 6, 4})}});
  add_expert_pair(specs,
                  {{"NVFP4", 1, 32, 128}, {.experts = cached(2, {scattered, 16, 2}), .sizes = Sizes::by_matrix}});
  add_expert_pair(specs, {{"Q4_0", 4, 16, 64}, {.experts = cached(40, {scattered, 200, 2})}});
  specs.push_back(
      {{kMlx4, 1, 37, 192, bf16, bf16}, {.experts = cached(3, {scattered, 5, 3}), .placement = misaligned}});
  specs.push_back({{"mlx-4-g32-f32", 1, 40, 64}, {.experts = cached(4, {scattered, 16, 4}), .sizes = Sizes::by_row}});
  specs.push_back({{"F32", 1, 21, 70}, {.experts = cached(2, {scattered, 4, 2, true})}});  // no multiple of 16 bytes
  for (const int64_t m : {1, 8})
    add_expert_pair(specs, {{"Q4_K", m, 768, 2048}, {.experts = cached(12, {scattered, 32, 8})}});
}

}  // namespace

void add_matmul_cases(std::vector<Case>& cases) {
  Specs specs;
  add_formats(specs);
  add_shapes(specs);
  for (const int64_t m : {1, 13, 67}) add_variants(specs, m);
  add_few_rows(specs);
  add_weight_ranges(specs);
  add_codebooks(specs);
  add_e4m3(specs);
  add_model_sizes(specs);
  add_experts(specs);
  add_cached_experts(specs);
  for (const MatmulSpec& spec : specs) cases.push_back(matmul_case(spec));
}

}  // namespace bitmill::selftest
