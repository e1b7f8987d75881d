// Counting right guesses, and choosing words by that count.
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

std::vector<int32_t> ids_below(Rig& rig, int64_t count, int64_t limit) {
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(rig.random().below(limit));
  return ids;
}

/// One guess in five is wrong, and about one in eight is an end token.
Case accept_case(int64_t sequences, int64_t count, bool has_ends, bool assumes, Placement placement) {
  const auto body = [=](Rig& rig) {
    constexpr int64_t kTokens = 24;
    const std::vector<int32_t> draws = ids_below(rig, sequences * count, kTokens);
    std::vector<int32_t> guesses(draws.size());
    for (int64_t i = 0; i < std::ssize(draws); ++i) {
      guesses[i % count * sequences + i / count] = draws[i] + (rig.random().below(5) == 0 ? 1 : 0);
    }
    rig.place(placement);
    Accept op{.draws = rig.ints(sequences, draws),
              .guesses = rig.ints(count, guesses),
              .accepted = rig.output(DType::i32, 1, sequences)};
    if (has_ends) op.ends = rig.ints(sequences, ids_below(rig, 3 * sequences, kTokens));
    if (assumes) op.assumed = rig.ints(1, ids_below(rig, sequences, count + 1));
    rig.run(op);
    rig.expect("accepted", op.accepted, kExact);
  };
  return {fmt::format("accept/s{}/g{}/", sequences, count) + tag(has_ends, "ends") + tag(assumes, "assumed") +
              tag(placement),
          Cost::tiny, body};
}

Case patch_case(int64_t rows, int64_t values, Placement placement) {
  const auto body = [=](Rig& rig) {
    constexpr int64_t kSelectors = 9;
    const std::vector<int32_t> targets = rig.random().permutation(2 * rows);
    std::vector<int32_t> patches = ids_below(rig, rows * (2 + values), 1000);
    for (int64_t row = 0; row < rows; ++row) {
      patches[row * (2 + values)] = targets[row];
      patches[row * (2 + values) + 1] %= kSelectors;
    }
    rig.place(placement);
    const Patch op{rig.ints(rows, patches), rig.ints(1, ids_below(rig, kSelectors, values)),
                   rig.writable(rig.ints(1, targets))};
    rig.run(op);
    rig.expect("words", op.words, kExact);
  };
  return {fmt::format("patch/m{}/n{}/", rows, values) + tag(placement), Cost::tiny, body};
}

/// The target, the selector and the choice are out of range in turn. The last patch is sound.
void patch_fault(Rig& rig) {
  const Patch op{rig.ints(4, std::array{4, 0, 7, 8, 0, 2, 7, 8, 1, 1, 7, 8, 2, 0, 7, 8}), rig.ints(1, std::array{1, 2}),
                 rig.writable(rig.ints(1, std::array{0, 0, 0, 0}))};
  rig.run_faulting(op);
  rig.expect("words", op.words, kExact);
}

}  // namespace

void add_speculation_cases(std::vector<Case>& cases) {
  cases.push_back(accept_case(1, 1, false, false, Placement::plain));
  cases.push_back(accept_case(130, 7, true, false, Placement::misaligned));
  cases.push_back(accept_case(40, 15, true, true, Placement::strided));
  cases.push_back(patch_case(1, 1, Placement::plain));
  cases.push_back(patch_case(300, 8, Placement::misaligned));
  cases.push_back({"patch/fault/", Cost::tiny, patch_fault, true});
}

}  // namespace bitmill::selftest
