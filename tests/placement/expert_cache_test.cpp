// A matmul on cached experts against the same on resident ones.
#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>

#include "backends/devices.h"
#include "ops/card.h"
#include "ops/ops.h"
#include "placement/random_qwen.h"
#include "placement/test_card.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

constexpr int64_t kExperts = 6;
constexpr int64_t kChosen = 2;

/// Two biased layers of experts, gate and up and then down.
class ExpertRig {
 public:
  struct Stacks {
    std::unique_ptr<Weights> up;
    std::unique_ptr<Weights> down;
  };

  ExpertRig(const char* format, int64_t width, float magnitude)
      : width_(width), up_{.experts = kExperts, .gated = true}, down_{.experts = kExperts} {
    for (int64_t i = 0; i < 2 * kExperts; ++i) up_.parts.push_back(matrix(format, 1));
    for (int64_t i = 0; i < kExperts; ++i) down_.parts.push_back(matrix(format, magnitude));
    for (Tensor& bias : biases_)
      bias = upload(kExperts, floats(kExperts * width, &bias == &biases_[2] ? magnitude : 1));
  }

  Card& card() { return *card_of(*device_); }
  Stacks resident() { return {device_->prepare(up_), device_->prepare(down_)}; }
  Stacks cached(int64_t slots) { return {card().prepare_cached(up_, slots), card().prepare_cached(down_, slots)}; }

  std::vector<int32_t> draw_ids(int64_t tokens) {
    std::vector<int32_t> ids(tokens * kChosen);
    for (int32_t& id : ids) id = static_cast<int32_t>(random_() % kExperts);
    return ids;
  }

  /// The inputs follow from the ids.
  std::vector<float> run(const Stacks& stacks, const std::vector<int32_t>& ids, bool invariant, bool compiled = false) {
    const int64_t tokens = std::ssize(ids) / kChosen;
    std::vector<float> values(tokens * width_);
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(7 * i + ids[0]));
    const Tensor x = upload(tokens, values);
    const Tensor y = upload(tokens, values);
    const Tensor inner = upload(tokens * kChosen, std::vector<float>(ids.size() * width_));
    Tensor chosen = upload(tokens, ids);
    chosen.dtype = DType::i32;
    Matmul up{.x = x, .w = {stacks.up.get()}, .y = inner, .activation = Activation::silu, .expert_ids = chosen};
    Matmul down{.x = inner, .w = {stacks.down.get()}, .y = y, .expert_ids = chosen};
    up.norm = {biases_[0].row_range(1, 1), 1e-5F};
    up.bias = biases_[0];
    up.up_bias = biases_[1];
    down.bias = biases_[2];
    down.expert_mix = upload(tokens, std::vector<float>(values.begin(), values.begin() + std::ssize(ids)));
    up.batch_invariant = down.batch_invariant = invariant;
    const std::vector<Op> ops{up, down};
    const std::unique_ptr<Program> program = compiled ? device_->compile(ops) : nullptr;
    compiled ? program->run() : device_->run(ops, {});
    device_->download(values.data(), y.data, 4 * std::ssize(values));
    return values;
  }

 private:
  std::vector<float> floats(int64_t count, float magnitude) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, magnitude / 8)(random_);
    return values;
  }

  Matrix matrix(const char* name, float magnitude) {
    const std::vector<float>& values = floats_.emplace_back(floats(width_ * width_, magnitude));
    const Matrix plain{find_format("F32"), width_, width_, {reinterpret_cast<const std::byte*>(values.data())}};
    const Format* format = find_format(name);
    return format == plain.format ? plain : quantized_.emplace_back(quantize(plain, *format, 1)).matrix;
  }

  template <class T>
  Tensor upload(int64_t rows, const std::vector<T>& values) {
    const Buffer& buffer = buffers_.emplace_back(device_->allocate(4 * std::ssize(values)));
    device_->upload(buffer.get(), values.data(), 4 * std::ssize(values));
    return {buffer.get(), DType::f32, rows, std::ssize(values) / rows};
  }

  std::unique_ptr<Device> device_ = open_device(test_card());
  std::mt19937 random_{3};
  int64_t width_;
  std::list<std::vector<float>> floats_;
  std::vector<OwnedMatrix> quantized_;
  std::vector<Buffer> buffers_;
  WeightSource up_;
  WeightSource down_;
  std::array<Tensor, 3> biases_;
};

// 1 and 2 tokens fit the slots, 5 take a whole stack, and 48 take one that is fetched ahead.
TEST(ExpertCache, GivesTheBitsOfResidentExperts) {
  // The second needs row scales, and the third keeps the file's layout.
  for (const auto& [format, magnitude] : {std::pair{"Q4_0", 1.0F}, {"mlx-4-g32-f32", 1e-6F}, {"F32", 1.0F}}) {
    ExpertRig rig(format, 32, magnitude);
    const auto resident = rig.resident();
    const auto cached = rig.cached(4);
    int turn = 0;
    for (const int64_t tokens : {1, 2, 5, 1, 48, 2}) {
      const std::vector<int32_t> ids = rig.draw_ids(tokens);
      EXPECT_EQ(rig.run(cached, ids, true, turn++ % 2 == 0), rig.run(resident, ids, true)) << format << " " << tokens;
    }
  }
}

TEST(ExpertCache, KeepsTheExpertsLastUsed) {
  ExpertRig rig("Q8_0", 32, 1);
  const auto resident = rig.resident();
  const auto cached = rig.cached(4);  // 0 to 3
  uint32_t misses = 0;
  uint32_t uses = 0;
  const std::vector<std::pair<std::vector<int32_t>, int>> steps{
      {{0, 1}, 0}, {{2, 4}, 1}, {{1, 2}, 0}, {{5, 0}, 1},  // 4 took the place of 3, and 5 that of 4, since 0 is wanted
      {{1, 2}, 0}, {{3, 3}, 1}, {{4, 1}, 1}, {{2, 3}, 0}};
  for (const auto& [ids, missed] : steps) {
    EXPECT_LT(relative_error(rig.run(cached, ids, false), rig.run(resident, ids, false)), 2e-3);
    misses += 2 * missed;
    uses += 2 * kChosen;
    const ExpertCounts counts = rig.card().expert_counts();
    EXPECT_EQ(std::pair(counts.hits, counts.misses), std::pair(uses - misses, misses)) << ids[0] << ids[1];
  }
}

TEST(ExpertCache, SharesMissesWithTheCpu) {
  ExpertRig rig("Q4_1", 64, 1);
  rig.card().share_misses(2, 0.5F);
  const auto resident = rig.resident();
  const auto cached = rig.cached(4);
  const std::vector<std::pair<std::vector<int32_t>, uint32_t>> steps{
      {{4, 5}, 1}, {{5, 1}, 0}, {{4, 2}, 0}, {{0, 3, 3, 0}, 2}, {{4, 3}, 0}};  // a lone miss is always pulled
  uint32_t on_cpu = 0;
  for (const auto& [ids, jobs] : steps) {
    EXPECT_LT(relative_error(rig.run(cached, ids, false, true), rig.run(resident, ids, false)), 2e-3);
    on_cpu += 2 * jobs;
    EXPECT_EQ(rig.card().expert_counts().on_cpu, on_cpu) << ids[0] << ids[1];
  }
  EXPECT_EQ(rig.run(cached, {1, 5, 2, 1}, true), rig.run(resident, {1, 5, 2, 1}, true));
  EXPECT_EQ(rig.card().expert_counts().on_cpu, on_cpu);
}

TEST(ExpertCache, FaultsOnAnIdOutOfRange) {
  ExpertRig rig("Q8_0", 32, 1);
  const auto cached = rig.cached(2);
  for (const std::vector<int32_t>& ids : {std::vector{5, 6}, {-1, 4}, {0, 1, 2, 6}}) {
    EXPECT_NE(error_of([&] { rig.run(cached, ids, false); }).find("out of range"), std::string::npos);
  }
  EXPECT_EQ(rig.run(cached, {5, 4}, true), rig.run(rig.resident(), {5, 4}, true));
}

}  // namespace
}  // namespace bitmill
