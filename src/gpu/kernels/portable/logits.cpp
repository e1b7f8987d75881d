// What a request may ask for around its draw: changes to the logits, and logprobs. A block takes a row, so a row's
// result does not depend on the others.
#include "gpu/kernels/common/choice.h"
#include "gpu/kernels/lower.h"
#include "ops/sampling.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 8;  // that a thread has in flight
constexpr float kLn2 = std::numbers::ln2_v<float>;

struct NoProblem {
  auto operator<=>(const NoProblem&) const = default;
};

template <class T>
Ptr<T> row_of(KernelBuilder& k, const std::string& name, U32 row) {
  return k.global<T>(name) + k.scalar<uint64_t>(name + "_stride") * convert<uint64_t>(row);
}

Kernel change_logits(const NoProblem& /*problem*/, const Target& target) {
  KernelBuilder k("change_logits", target, {.threads = kThreads, .blocks_per_sm = 2});
  k.release_next_kernel();
  k.await_previous_kernel();
  const Ptr<float> logits = row_of<float>(k, "logits", k.block_index());
  const Ptr<uint32_t> starts = k.global<uint32_t>("starts") + k.block_index();
  const U32 count = k.scalar<uint32_t>("count");
  const U32 first = min(starts.load(), count);
  k.loop(first + k.thread_index(), min((starts + 1).load(), count), kThreads, [&](U32 index) {
    const Ptr<uint32_t> change = row_of<uint32_t>(k, "changes", index);
    const U32 token = change.load();
    const auto apply = [&] {
      const F32 logit = (logits + token).load() + bitcast<float>((change + 3).load());
      const F32 penalty = bitcast<float>((change + 1).load());
      const F32 addend = bitcast<float>((change + 2).load());
      (logits + token).store(select(logit > 0.0F, logit / penalty, logit * penalty) + addend);
    };
    k.when(token < k.scalar<uint32_t>("vocabulary"), apply, [&] { report_fault(k); });
  });
  return k.finish();
}

// Thread t has the tokens t, t + kThreads, ... and knows the best of them that is not yet listed. When that one is
// listed, the whole block finds its successor, with about a load each.
Kernel logprobs(const NoProblem& /*problem*/, const Target& target) {
  KernelBuilder k("logprobs", target, {.threads = kThreads, .blocks_per_sm = 2});
  k.release_next_kernel();
  k.await_previous_kernel();
  const U32 row = k.block_index();
  const U32 thread = k.thread_index();
  const U32 vocabulary = k.scalar<uint32_t>("vocabulary");
  const Ptr<float> logits = row_of<float>(k, "logits", row);
  const Ptr<float> out = row_of<float>(k, "logprobs", row);
  const auto logit_of = [&](U32 token) { return max((logits + min(token, vocabulary - 1)).load(), -kInfinity); };
  const auto for_each_own = [&](const std::function<void(F32 logit, U32 token)>& body) {
    k.loop(thread, vocabulary, kLoads * kThreads, [&](U32 first) {
      Vals<float> loaded;
      for (int i = 0; i < kLoads; ++i) loaded.push_back(logit_of(first + i * kThreads));
      for (int i = 0; i < kLoads; ++i) body(loaded[i], first + i * kThreads);
    });
  };
  const auto offer = [&](const Vars<uint32_t>& best, const Choice& next, Bool eligible) {
    const Bool better = eligible & (next.key > *best[0]);
    best[0].set(select(better, next.key, *best[0]));
    best[1].set(select(better, next.token, *best[1]));
  };

  const Vars<uint32_t> mine = k.variables<uint32_t>(2);
  for_each_own([&](F32 logit, U32 token) { offer(mine, {order_key(logit), token}, token < vocabulary); });
  const F32 top = score_of_key(best_in_block(k, {*mine[0], *mine[1]}).key);
  const Var<float> mass = k.variable<float>();
  for_each_own([&](F32 logit, U32 token) { mass.add(select(token < vocabulary, exp(logit - top), 0.0F)); });
  const F32 log_mass = log2(block_sum(k, *mass)) * kLn2;

  k.when(thread == 0, [&] {
    const U32 token = (k.global<uint32_t>("tokens") + row).load();
    k.when(token >= vocabulary, [&] { report_fault(k); });
    out.store(logit_of(token) - top - log_mass);
  });
  k.loop(k.scalar<uint32_t>("count"), [&](U32 rank) {
    const Choice best = best_in_block(k, {*mine[0], *mine[1]});
    k.when(thread == 0, [&] {
      (out + rank + 1).store(score_of_key(best.key) - top - log_mass);
      (row_of<uint32_t>(k, "top", row) + rank).store(best.token);
    });
    const U32 owner = best.token % kThreads;
    const Vars<uint32_t> found = k.variables<uint32_t>(2);
    k.loop(owner + thread * kThreads, vocabulary, kThreads * kThreads, [&](U32 token) {
      const U32 key = order_key(logit_of(token));
      offer(found, {key, token}, (key < best.key) | ((key == best.key) & (token > best.token)));
    });
    const Choice successor = best_in_block(k, {*found[0], *found[1]});
    mine[0].set(select(thread == owner, successor.key, *mine[0]));
    mine[1].set(select(thread == owner, successor.token, *mine[1]));
  });
  return k.finish();
}

}  // namespace

void lower(const ChangeLogits& op, Plan& plan) {
  Args args;
  args.tensor("logits", op.logits).pointer("starts", op.starts.data).tensor("changes", op.changes);
  args.integer("count", op.changes.rows).integer("vocabulary", op.logits.cols);
  plan.launch(change_logits, {}, {op.logits.rows}, std::move(args));
}

void lower(const Logprobs& op, Plan& plan) {
  Args args;
  args.tensor("logits", op.logits).pointer("tokens", op.tokens.data).tensor("logprobs", op.logprobs);
  args.tensor("top", op.top).integer("count", op.logprobs.cols - 1).integer("vocabulary", op.logits.cols);
  plan.launch(logprobs, {}, {op.logits.rows}, std::move(args));
}

}  // namespace bitmill::gpu
