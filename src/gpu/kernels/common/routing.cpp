#include "gpu/kernels/common/routing.h"

#include <numeric>

#include "base/sizes.h"
#include "gpu/kernels/common/order_key.h"
#include "gpu/kernels/common/tensor_ref.h"

namespace bitmill::gpu {
namespace {

struct Candidate {
  U32 key;
  U32 id;
};

Candidate either(Bool first, const Candidate& a, const Candidate& b) {
  return {select(first, a.key, b.key), select(first, a.id, b.id)};
}

/// Brings the best `count` to the front, in order. Only neighbours swap, so equal ones keep their order.
void sort_front(std::vector<Candidate>& list, int count) {
  for (int front = 0; front < count; ++front) {
    for (int i = static_cast<int>(list.size()) - 1; i > front; --i) {
      const Candidate a = list[i - 1];
      const Candidate b = list[i];
      list[i - 1] = {max(a.key, b.key), select(a.key < b.key, b.id, a.id)};
      list[i] = {min(a.key, b.key), select(a.key < b.key, a.id, b.id)};
    }
  }
}

/// A lane's experts are adjacent, so that among equals the lowest lane has the lowest index.
std::vector<Candidate> load_candidates(KernelBuilder& k, const Routing& routing, Ptr<float> logits) {
  const int per_lane = ceil_div(routing.experts, kWarpSize);
  const int run = routing.aligned ? std::gcd(std::gcd(per_lane, routing.experts), 4) : 1;
  const bool full = routing.experts % kWarpSize == 0;
  std::vector<Candidate> list;
  for (int i = 0; i < per_lane; i += run) {
    U32 id = k.lane() * per_lane + i;
    const Bool real = full ? Bool(true) : id < routing.experts;
    const Ptr<float> at = full ? logits + k.lane() * per_lane + i : logits + select(real, id, 0);
    for (const F32& logit : at.load(run)) {
      list.push_back({select(real, order_key(logit), 0), id});
      id = id + 1;
    }
  }
  return list;
}

}  // namespace

Routing::Routing(const Route& op)
    : experts(static_cast<int>(op.candidates())),
      chosen(static_cast<int>(op.chosen())),
      sigmoid(op.sigmoid),
      renormalize(op.renormalize),
      aligned(TensorKind(op.logits).aligned) {}

ChosenExpert choose_experts(KernelBuilder& k, const Routing& routing, Ptr<float> logits) {
  const std::vector<Candidate> all = load_candidates(k, routing, logits);
  std::vector<Candidate> queue = all;
  sort_front(queue, routing.chosen);

  // Each round waits for the last through one reduction and one vote. The winner's id travels beside that chain.
  const U32 lower_lanes = (U32(1) << k.lane()) - 1;
  Candidate mine{kKeyOfZero, 0};
  Vals<float> best;
  for (int round = 0; round < routing.chosen; ++round) {
    const U32 key = warp_max(queue[0].key);
    const Bool won = (queue[0].key == key) & ((ballot(queue[0].key == key) & lower_lanes) == 0);
    mine = either(k.lane() == round, {key, warp_max(select(won, queue[0].id, 0))}, mine);
    best.push_back(score_of_key(key));
    for (size_t i = 0; i < queue.size(); ++i) {
      queue[i] = either(won, i + 1 < queue.size() ? queue[i + 1] : Candidate{0, queue[i].id}, queue[i]);
    }
  }

  const auto share = [&](F32 logit) {
    return routing.sigmoid ? activate(Activation::sigmoid, logit) : exp(logit - best[0]);
  };
  const F32 mix = share(score_of_key(mine.key));
  Vals<float> shares;
  if (routing.renormalize) {
    for (const F32& logit : best) shares.push_back(share(logit));
    return {mine.id, mix / sum(shares)};
  }
  if (routing.sigmoid) return {mine.id, mix};
  for (const Candidate& c : all) shares.push_back(select(c.key == 0, 0.0F, share(score_of_key(c.key))));
  return {mine.id, mix / warp_sum(sum(shares))};
}

}  // namespace bitmill::gpu
