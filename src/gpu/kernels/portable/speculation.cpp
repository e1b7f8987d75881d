// Counting right guesses, with a thread for each sequence, and choosing words by that count, with one for each patch.
#include "ops/speculation.h"

#include "base/sizes.h"
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/lower.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 128;

Ptr<uint32_t> row_of(KernelBuilder& k, const std::string& name, U32 row) {
  return k.global<uint32_t>(name) + k.scalar<uint64_t>(name + "_stride") * convert<uint64_t>(row);
}

struct AcceptProblem {
  bool assumes = false;

  auto operator<=>(const AcceptProblem&) const = default;
};

Kernel accept(const AcceptProblem& p, const Target& target) {
  KernelBuilder k("accept", target, {.threads = kThreads});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 sequence = k.block_index() * kThreads + k.thread_index();
  k.when(sequence < k.scalar<uint32_t>("sequences"), [&] {
    const U32 guesses = k.scalar<uint32_t>("count");
    const Var<uint32_t> first_wrong = k.variable(guesses);
    k.loop(guesses, [&](U32 i) {
      const U32 guess = (row_of(k, "guesses", i) + sequence).load();
      const Var<bool> is_right = k.variable(p.assumes ? i < (k.global<uint32_t>("assumed") + sequence).load()
                                                      : guess == (row_of(k, "draws", sequence) + i).load());
      k.loop(k.scalar<uint32_t>("end_count"),
             [&](U32 end) { is_right.set(*is_right & (guess != (row_of(k, "ends", sequence) + end).load())); });
      first_wrong.set(select(*is_right, *first_wrong, min(*first_wrong, i)));
    });
    (k.global<uint32_t>("accepted") + sequence).store(*first_wrong);
  });
  return k.finish();
}

struct PatchProblem {
  auto operator<=>(const PatchProblem&) const = default;
};

Kernel patch(const PatchProblem& /*problem*/, const Target& target) {
  KernelBuilder k("patch", target, {.threads = kThreads});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 row = k.block_index() * kThreads + k.thread_index();
  k.when(row < k.scalar<uint32_t>("rows"), [&] {
    const Ptr<uint32_t> own = row_of(k, "patches", row);
    const U32 word = own.load();
    const U32 selector = (own + 1).load();
    const U32 selectors = k.scalar<uint32_t>("choice_count");
    const U32 choice = (k.global<uint32_t>("choices") + min(selector, selectors - 1)).load();
    k.when((word < k.scalar<uint32_t>("word_count")) & (selector < selectors) & (choice < k.scalar<uint32_t>("values")),
           [&] { (k.global<uint32_t>("words") + word).store((own + choice + 2).load()); }, [&] { report_fault(k); });
  });
  return k.finish();
}

}  // namespace

void lower(const Accept& op, Plan& plan) {
  Args args;
  args.tensor("draws", op.draws).tensor("guesses", op.guesses).tensor("ends", op.ends);
  args.pointer("assumed", op.assumed.data).pointer("accepted", op.accepted.data);
  args.integer("sequences", op.draws.rows).integer("count", op.draws.cols);
  args.integer("end_count", op.ends ? op.ends.cols : 0);
  plan.launch(accept, {static_cast<bool>(op.assumed)}, {ceil_div(op.draws.rows, kThreads)}, std::move(args));
}

void lower(const Patch& op, Plan& plan) {
  Args args;
  args.tensor("patches", op.patches).pointer("choices", op.choices.data).pointer("words", op.words.data);
  args.integer("rows", op.patches.rows).integer("values", op.patches.cols - 2);
  args.integer("choice_count", op.choices.cols).integer("word_count", op.words.cols);
  plan.launch(patch, {}, {ceil_div(op.patches.rows, kThreads)}, std::move(args));
}

}  // namespace bitmill::gpu
