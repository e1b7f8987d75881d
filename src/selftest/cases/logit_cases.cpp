// Changes to logits, and logprobs.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

using enum DType;
using enum Placement;

/// Row i has `most * i / (rows - 1)` changes, and the last entry of the list belongs to none.
Case change_case(int64_t rows, int64_t vocab, int64_t most, Placement placement) {
  const auto body = [=](Rig& rig) {
    std::vector<int32_t> starts{0};
    std::vector<int32_t> words;
    const auto add = [&](int64_t token) {
      const std::vector<float> numbers = rig.random().normals(3, 1, 0);
      words.insert(words.end(), {static_cast<int32_t>(token), std::bit_cast<int32_t>(std::exp(numbers[0])),
                                 std::bit_cast<int32_t>(numbers[1]), std::bit_cast<int32_t>(numbers[2])});
    };
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t count = most * row / (rows - 1);
      for (int64_t i = 0; i < count; ++i) add(vocab - 1 - i * (vocab / count));
      starts.push_back(static_cast<int32_t>(starts.back() + count));
    }
    add(0);
    rig.place(placement);
    const ChangeLogits op{rig.writable(rig.normal(f32, rows, vocab)), rig.ints(1, starts),
                          rig.ints(starts.back() + 1, words)};
    rig.run(op);
    rig.expect("logits", op.logits, kF32Tolerance);
  };
  return {fmt::format("change_logits/m{}/v{}/n{}/", rows, vocab, most) + tag(placement), Cost::tiny, body};
}

void change_fault(Rig& rig) {
  const int32_t two = std::bit_cast<int32_t>(2.0F);
  const ChangeLogits op{rig.writable(rig.normal(f32, 1, 9)), rig.ints(1, std::array{0, 3}),
                        rig.ints(3, std::array{9, two, two, 0, 4, two, two, 0, -1, two, two, 0})};
  rig.run_faulting(op);
  rig.expect("logits", op.logits, kF32Tolerance);
}

/// With `hard`, logits tie, the best lie 512 apart, where one thread of a GPU has them all, and some are NaN.
Case logprobs_case(int64_t rows, int64_t vocab, int64_t top, bool hard = false, Placement placement = plain) {
  const auto body = [=](Rig& rig) {
    std::vector<float> logits = rig.random().normals(rows * vocab, 3, 40);
    std::vector<int32_t> tokens(rows);
    for (int32_t& token : tokens) token = static_cast<int32_t>(rig.random().below(vocab));
    for (int64_t i = 0; hard && i < rows * vocab; ++i) {
      logits[i] = std::round(logits[i]) + (i % vocab % 512 == 7 ? 20.0F : 0.0F);
      if (i % 5 == 0 && i % vocab != tokens[i / vocab]) logits[i] = std::numeric_limits<float>::quiet_NaN();
    }
    rig.place(placement);
    const Logprobs op{rig.floats(f32, rows, logits), rig.ints(1, tokens), rig.output(f32, rows, 1 + top),
                      top > 0 ? rig.output(i32, rows, top) : Tensor{}};
    rig.run(op);
    rig.expect("logprobs", op.logprobs, kF32Tolerance);
    if (op.top) rig.expect("top", op.top, kExact);
  };
  return {fmt::format("logprobs/m{}/v{}/top{}/", rows, vocab, top) + tag(hard, "ties") + tag(placement),
          cost_of(4 * kWorkPerValue * rows * vocab), body};
}

}  // namespace

void add_logit_cases(std::vector<Case>& cases) {
  cases.push_back(change_case(4, 3000, 1500, plain));
  cases.push_back(change_case(3, 33, 33, misaligned));
  cases.push_back({"change_logits/fault/", Cost::tiny, change_fault, true});
  cases.push_back(logprobs_case(5, 1000, 0));
  cases.push_back(logprobs_case(2, 7, 7, false, strided));
  cases.push_back(logprobs_case(2, 4200, 20, true, misaligned));
  cases.push_back(logprobs_case(2, 262400, 20));
}

}  // namespace bitmill::selftest
