// Models split over several devices, against the same on one.
#include <gtest/gtest.h>

#include "placement/random_qwen.h"

namespace bitmill {
namespace {

using enum RandomQwen::Kind;

struct Split {
  std::vector<float> logits;
  std::string note;
};

Split run_split(const RandomQwen& files, ModelOptions options, int tokens, int chunk) {
  Split split;
  options.threads = 1;
  options.context = 64;
  options.on_note = [&](std::string_view text) { split.note = text; };
  split.logits = logits_of(files, options, tokens, chunk);
  return split;
}

// The reference's arithmetic leaves only the order of the sums to differ.
TEST(Shards, TwoAndFourAgreeWithOneForEveryKindAndFormat) {
  for (const auto kind : {dense, experts, recurrent}) {
    const RandomQwen files({.kind = kind, .experts = 4});
    for (const char* format : {"Q4_1", "mlx-4-g32-f16", "mlx-3-g64-f16"}) {  // the last leaves some ranks with nothing
      const std::vector<float> one = run_split(files, {.device = "ref", .quantize = format}, 4, 3).logits;
      for (const char* devices : {"ref,ref", "ref, ref, ref, ref"}) {
        const Split split = run_split(files, {.device = devices, .quantize = format}, 4, 3);
        EXPECT_LT(relative_error(split.logits, one), 1e-3) << format << " on " << devices;
        EXPECT_TRUE(split.note.ends_with("within each layer")) << split.note;
      }
    }
  }
}

TEST(Shards, TheGpuKernelsRunTheSameSharding) {
  for (const auto& [kind, format] : {std::pair{dense, "Q4_0"}, {experts, "mlx-4-g32-f16"}, {recurrent, "Q8_0"}}) {
    const RandomQwen files({.kind = kind, .experts = 2});
    const std::vector<float> one = run_split(files, {.device = "ref", .quantize = format}, 3, 3).logits;
    EXPECT_LT(relative_error(run_split(files, {.device = "sim,sim", .quantize = format}, 3, 2).logits, one), 5e-3)
        << format;
  }
}

TEST(Shards, GoByLayersWhereHeadsDoNotDivideOrCardsDiffer) {
  for (const auto kind : {dense, experts, recurrent}) {
    const RandomQwen files({.kind = kind, .layers = 4, .kv_heads = 2, .experts = 4});
    const Split split = run_split(files, {.device = "ref,ref,ref"}, 4, 3);
    EXPECT_EQ(split.logits, run_split(files, {.device = "ref"}, 4, 3).logits);
    EXPECT_TRUE(split.note.ends_with("by layers")) << split.note;
  }
  const RandomQwen files({});
  const Split unlike = run_split(files, {.device = "sim:rtx,sim:hopper"}, 2, 1);
  EXPECT_LT(relative_error(unlike.logits, run_split(files, {.device = "ref"}, 2, 1).logits), 5e-3);
  EXPECT_TRUE(unlike.note.ends_with("by layers")) << unlike.note;
}

/// Three requests at once, the last two from copies of a cached page.
std::vector<int32_t> generate(const RandomQwen& files, const ModelOptions& options) {
  LoadedModel model(files.path(), options);
  model.load(options);
  const auto engine = model.make_engine(64, 2);
  std::vector<int32_t> tokens;
  for (const int32_t last : {1, 2, 3}) {
    engine->submit({.prompt = {9, 8, 7, 6, 5, 4, last}, .max_tokens = 4});
    while (last != 2 && engine->busy()) {
      for (const Drawn& drawn : engine->step()) tokens.push_back(drawn.token);
    }
  }
  return tokens;
}

TEST(Shards, GenerateTheSameTokens) {
  for (const auto kind : {dense, recurrent}) {
    const RandomQwen files({.kind = kind});
    const std::vector<int32_t> one = generate(files, {.device = "ref"});
    EXPECT_EQ(one.size(), 12U);
    EXPECT_EQ(generate(files, {.device = "ref,ref"}), one);
    EXPECT_EQ(generate(files, {.device = "ref,ref,ref"}), one);
  }
}

TEST(Shards, EachHoldsItsPartAlone) {
  const RandomQwen files({.layers = 8});
  const int64_t whole = LoadedModel(files.path(), {.device = "ref"}).network().weights.bytes();
  const ModelOptions options{.device = "sim,sim", .gpu_memory = whole * 6 / 10};
  LoadedModel model(files.path(), options);
  model.load(options);
  EXPECT_GT(model.device().memory().free, whole / 20);
  EXPECT_NE(error_of([&] {
              run_split(files, {.device = "sim,sim", .gpu_memory = whole / 3}, 1, 1);
            }).find("the 2 devices have"),
            std::string::npos);
}

TEST(Shards, RefuseWhatCannotBeAGroup) {
  const RandomQwen files({.layers = 1});
  const auto refusal = [&](const ModelOptions& options) {
    return error_of([&] { LoadedModel(files.path(), options); });
  };
  EXPECT_NE(refusal({.device = "sim,cpu"}).find("not over cpu"), std::string::npos);
  EXPECT_NE(refusal({.device = "sim,"}).find("unknown device ''"), std::string::npos);
  EXPECT_NE(refusal({.device = "sim", .nodes = {2, 2, "127.0.0.1:1"}}).find("node 2 of 2"), std::string::npos);
  EXPECT_NE(refusal({.device = "sim", .nodes = {2, 0, "127.0.0.1"}}).find("HOST:PORT"), std::string::npos);
  EXPECT_NE(refusal({.device = "sim", .nodes = {2, 0, "127.0.0.1:1"}}).find("BITMILL_SECRET"), std::string::npos);
}

}  // namespace
}  // namespace bitmill
