// Argmax and sampling. A draw is a function of its seed, so it must equal the reference's.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Placement;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// Rows take the settings in turn, each with a seed of its own.
Tensor make_settings(Rig& rig, int64_t rows, std::span<const SampleSettings> choices) {
  std::vector<int32_t> words;
  for (int64_t row = 0; row < rows; ++row) {
    SampleSettings settings = choices[row % choices.size()];
    settings.seed_low = static_cast<uint32_t>(rig.random().bits());
    settings.seed_high = static_cast<uint32_t>(rig.random().bits());
    for (const int32_t word : std::bit_cast<std::array<int32_t, kSampleSettingsWords>>(settings)) words.push_back(word);
  }
  return rig.ints(rows, words);
}

Tensor draw(Rig& rig, const Tensor& logits, std::span<const SampleSettings> choices) {
  Sample op{logits, rig.output(i32, 1, logits.rows)};
  if (!choices.empty()) op.settings = make_settings(rig, logits.rows, choices);
  rig.run(op);
  rig.expect("tokens", op.tokens, kExact);
  return op.tokens;
}

enum class Logits { normal, ties, masked, whole };

std::vector<float> make_logits(Logits kind, int64_t count, Random& random) {
  std::vector<float> logits = random.normals(count, 2, -3);
  for (float& logit : logits) {
    if (kind == Logits::ties) logit = std::min(std::round(logit), -1.0F);
    if (kind == Logits::whole) logit = std::round(logit);
    if (kind == Logits::masked && random.below(4) != 0) logit = random.below(2) == 0 ? kNan : -kInfinity;
  }
  return logits;
}

Case sample_case(const char* variant, const std::vector<SampleSettings>& choices, int64_t rows, int64_t vocab,
                 DType type = f32, Logits kind = Logits::normal, Placement placement = plain) {
  const int64_t passes = choices.empty() ? 2 : 12;
  return {fmt::format("sample/{}/m{}/v{}/{}/", variant, rows, vocab, name_of(type)) +
              tag(kind == Logits::ties, "ties") + tag(kind == Logits::masked, "masked") + tag(placement),
          cost_of(passes * kWorkPerValue * rows * std::max<int64_t>(vocab, 256)), [=](Rig& rig) {
            rig.place(placement);
            draw(rig, rig.floats(type, rows, make_logits(kind, rows * vocab, rig.random())), choices);
          }};
}

void argmax_edges(Rig& rig) {
  constexpr int64_t kVocab = 2049;
  std::vector<float> logits = rig.random().normals(6 * kVocab, 1, -20);
  const auto row = [&](int64_t i) { return std::span(logits).subspan(i * kVocab, kVocab); };
  std::ranges::fill(row(0), kNan);
  std::ranges::fill(row(1), -kInfinity);
  row(1)[0] = kNan;
  row(2)[kVocab - 1] = -1;
  row(3)[1500] = row(3)[700] = kInfinity;
  row(4)[3] = -0.0F;
  row(4)[900] = 0;
  row(5)[0] = 1e5F;
  const std::vector<float> tokens = rig.read(draw(rig, rig.floats(f32, 6, logits), {}));
  rig.require(tokens == std::vector<float>{0, 0, kVocab - 1, 700, 3, 0}, "a token is not the first of the largest");
}

/// The rows' masks allow about half of the tokens, one in 64, or just one. Every third row has one logit that is not
/// finite, and the others have one that nearly is.
Case mask_case(const std::vector<SampleSettings>& choices, int64_t rows, int64_t vocab, bool masked,
               Placement placement = plain) {
  const auto body = [=](Rig& rig) {
    Random& random = rig.random();
    std::vector<float> logits = random.normals(rows * vocab, 2, -3);
    std::vector<int32_t> mask;
    std::vector<float> spoiled(rows);
    for (int64_t row = 0; row < rows; ++row) {
      spoiled[row] = row % 3 == 0 ? 1 : 0;
      const int64_t odd = row == 0 ? vocab - 1 : random.below(vocab);
      logits[row * vocab + odd] = row % 3 == 0 ? std::array{kNan, -kInfinity, kInfinity, -kNan}[row / 3 % 4] : -3e38F;
      const int64_t sure = (odd + 1 + random.below(vocab - 1)) % vocab;
      for (int64_t word = 0; word < mask_words(vocab); ++word) {
        auto bits = static_cast<uint32_t>(row % 5 == 4 ? 0 : random.bits());
        for (int i = 0; row % 2 == 1 && i < 5; ++i) bits &= static_cast<uint32_t>(random.bits());
        mask.push_back(static_cast<int32_t>(bits | (word == sure / 32 ? 1U << sure % 32 : 0)));
      }
    }
    rig.place(placement);
    const Sample op{.logits = rig.floats(f32, rows, logits),
                    .tokens = rig.output(i32, 1, rows),
                    .settings = choices.empty() ? Tensor{} : make_settings(rig, rows, choices),
                    .mask = masked ? rig.ints(rows, mask) : Tensor{},
                    .not_finite = rig.output(i32, 1, rows)};
    rig.run(op);
    rig.expect("tokens", op.tokens, kExact);
    rig.require(rig.read(op.not_finite) == spoiled, "the wrong rows are flagged as not finite");
  };
  return {fmt::format("sample/checked/m{}/v{}/", rows, vocab) + tag(choices.empty(), "argmax") + tag(masked, "mask") +
              tag(placement),
          cost_of((choices.empty() ? 2 : 12) * kWorkPerValue * rows * std::max<int64_t>(vocab, 256)), body};
}

/// Pearson's test of many draws from one row, whose first `kept` tokens pass the filters.
Case distribution_case(const char* variant, SampleSettings settings, size_t kept) {
  constexpr int64_t kDraws = 8000;
  constexpr double kLimit = 45;  // A fair sampler exceeds it less than once in a million, at 7 degrees of freedom.
  const auto body = [=](Rig& rig) {
    std::vector<double> shares{0.3, 0.25, 0.15, 0.1, 0.08, 0.06, 0.04, 0.02};
    std::vector<float> logits;
    for (int64_t i = 0; i < kDraws; ++i) {
      for (const double share : shares) logits.push_back(static_cast<float>(std::log(share)) * settings.temperature);
    }
    const std::vector<float> tokens = rig.read(draw(rig, rig.floats(f32, kDraws, logits), {&settings, 1}));
    shares.resize(kept);
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    double statistic = 0;
    for (size_t token = 0; token < kept; ++token) {
      const double expected = kDraws * shares[token] / total;
      const auto count = static_cast<double>(std::ranges::count(tokens, static_cast<float>(token)));
      statistic += (count - expected) * (count - expected) / expected;
    }
    rig.require(std::ranges::max(tokens) < static_cast<float>(kept), "a token that was filtered out was drawn");
    rig.require(statistic < kLimit, fmt::format("the draws do not follow the softmax: chi-square {:.1f}", statistic));
  };
  return {fmt::format("sample/distribution/{}/", variant), Cost::ordinary, body};
}

}  // namespace

void add_sample_cases(std::vector<Case>& cases) {
  for (const int64_t vocab : {1, 33, 1025, 151936}) cases.push_back(sample_case("argmax", {}, 1, vocab));
  cases.push_back(sample_case("argmax", {}, 9, 5001, f16, Logits::ties, misaligned));
  cases.push_back(sample_case("argmax", {}, 9, 5000, bf16, Logits::masked, strided));
  cases.push_back(sample_case("argmax", {}, 65600, 5));
  cases.push_back({"sample/argmax/edges/", Cost::tiny, argmax_edges});

  // Filters that keep few tokens, at a temperature that makes those about equally likely, show an error of one token.
  const std::vector<SampleSettings> all{{0.8F, 40, 0.95F, 0.05F},
                                        {0},
                                        {1},
                                        {5, 3},
                                        {1, 0, 0.3F},
                                        {2, 0, 1, 0.5F},
                                        {5, 6, 0.6F},
                                        {1, 1},
                                        {1, 1 << 20},
                                        {1, 0, 1e-6F},
                                        {1, 0, 1, 1},
                                        {0.01F}};
  cases.push_back(sample_case("temperature", {{0.7F}, {1.5F}}, 16, 1000));
  cases.push_back(sample_case("top_k", {{5, 2}, {5, 3}, {2, 50}}, 36, 1000));
  cases.push_back(sample_case("top_p", {{1, 0, 0.2F}, {0.7F, 0, 0.9F}, {5, 6, 0.6F}}, 36, 1000));
  cases.push_back(sample_case("min_p", {{1, 0, 1, 0.3F}, {3, 0, 1, 0.7F}}, 36, 1000));
  cases.push_back(sample_case("all", all, 1, 32000));
  cases.push_back(sample_case("top_k", {{5, 3}, {2, 10, 0.7F}}, 2, 17000, f32, Logits::ties));
  cases.push_back(sample_case("min_p", {{1, 0, 1, 0.1F}, {1, 0, 0.4F}}, 48, 20000));
  // A filter that rejects a logit of zero must raise its floor above it, even on a GPU without subnormals.
  cases.push_back(sample_case("top_p_above_zero", {{1, 0, 0.4F}}, 24, 500, f32, Logits::whole));
  cases.push_back(sample_case("all", all, 12, 7));
  cases.push_back(sample_case("all", all, 24, 1001, f16, Logits::ties, misaligned));
  cases.push_back(sample_case("all", all, 24, 1000, bf16, Logits::masked, strided));
  cases.push_back(sample_case("all", all, 12, 151936));

  for (const bool masked : {false, true}) {
    cases.push_back(mask_case({}, 12, 1001, masked, misaligned));
    cases.push_back(mask_case(all, 25, 200, masked, strided));
    cases.push_back(mask_case({}, 4, 151936, masked));
    cases.push_back(mask_case(all, 12, 151936, masked));
    cases.push_back(mask_case(all, 3, 151665, masked));  // a tokenizer's size may be odd
  }

  cases.push_back(distribution_case("temperature", {0.6F}, 8));
  cases.push_back(distribution_case("top_k", {1.5F, 3}, 3));
  cases.push_back(distribution_case("top_p", {1, 0, 0.75F}, 4));
  cases.push_back(distribution_case("min_p", {1, 0, 1, 0.22F}, 5));
}

}  // namespace bitmill::selftest
