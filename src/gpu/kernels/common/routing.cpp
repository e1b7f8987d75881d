#include "gpu/kernels/common/routing.h"

#include <algorithm>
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

/// Each group has lanes of its own. A lane's experts are adjacent, so that among equals the lowest lane has the lowest
/// index.
struct LaneShare {
  int group_size;
  int group_lanes;
  int count;
  U32 first;
  U32 end;  // of the lane's group

  LaneShare(KernelBuilder& k, const Routing& routing)
      : group_size(routing.experts / routing.groups),
        group_lanes(kWarpSize / routing.groups),
        count(ceil_div(group_size, group_lanes)) {
    const U32 start = routing.groups > 1 ? k.lane() / group_lanes * group_size : 0;
    first = start + (routing.groups > 1 ? k.lane() % group_lanes : k.lane()) * count;
    end = start + group_size;
  }

  [[nodiscard]] bool is_full() const { return group_size % group_lanes == 0; }
  [[nodiscard]] Bool is_real(int i) const { return is_full() ? Bool(true) : first + i < end; }

  /// Any values for experts that are not real.
  [[nodiscard]] Vals<float> load(Ptr<float> row, bool aligned) const {
    const int run = aligned ? std::gcd(std::gcd(count, group_size), 4) : 1;
    Vals<float> values;
    for (int i = 0; i < count; i += run) {
      const Ptr<float> at = is_full() ? row + first + i : row + select(is_real(i), first + i, 0);
      for (const F32& value : at.load(run)) values.push_back(value);
    }
    return values;
  }
};

F32 sigmoid_score(F32 logit) { return activate(Activation::sigmoid, max(logit, -kInfinity)); }

std::vector<Candidate> load_candidates(const Routing& routing, const LaneShare& share, Ptr<float> logits,
                                       const Vals<float>& bias) {
  const Vals<float> own = share.load(logits, routing.aligned);
  std::vector<Candidate> list;
  for (int i = 0; i < share.count; ++i) {
    const F32 score = routing.ranks_by_score() ? sigmoid_score(own[i]) : own[i];
    list.push_back({select(share.is_real(i), order_key(routing.biased ? score + bias[i] : score), 0), share.first + i});
  }
  return list;
}

/// Whether the lane's group is among the best. `sorted` has the lane's own best two in front.
Bool is_group_chosen(KernelBuilder& k, const Routing& routing, const LaneShare& share,
                     const std::vector<Candidate>& sorted) {
  U32 best = sorted[0].key;
  U32 second = sorted.size() > 1 ? sorted[1].key : 0;
  for (int step = 1; step < share.group_lanes; step *= 2) {
    const U32 other = shuffle_xor(best, step);
    second = max(min(best, other), max(second, shuffle_xor(second, step)));
    best = max(best, other);
  }
  const U32 key = order_key(score_of_key(best) + score_of_key(second));
  U32 ahead = 0;
  for (int group = 0; group < routing.groups; ++group) {
    const U32 other = shuffle(key, group * share.group_lanes);
    const Bool wins_tie = k.lane() >= (group + 1) * share.group_lanes;
    ahead = ahead + select((other > key) | ((other == key) & wins_tie), U32(1), U32(0));
  }
  return ahead < routing.chosen_groups;
}

/// Lane j gets the j-th best expert and its score. Lanes from `routing.chosen` on get id 0.
ChosenExpert choose_routed(KernelBuilder& k, const Routing& routing, Ptr<float> logits, const Vals<float>& bias) {
  const LaneShare own(k, routing);
  const std::vector<Candidate> all = load_candidates(routing, own, logits, bias);
  std::vector<Candidate> queue = all;
  sort_front(queue, std::max(routing.chosen, routing.groups > 1 ? 2 : 1));
  if (routing.groups > 1) {
    const Bool takes_part = is_group_chosen(k, routing, own, queue);
    for (Candidate& candidate : queue) candidate.key = select(takes_part, candidate.key, 0);
  }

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

  if (routing.ranks_by_score()) {  // the key has the bias in it, and the weight has not
    const F32 score = select(k.lane() < routing.chosen, sigmoid_score((logits + mine.id).load()), F32(0.0F));
    return {mine.id, routing.renormalize ? score / (warp_sum(score) + routing.epsilon) : score};
  }
  const auto share = [&](F32 logit) {
    return routing.sigmoid ? activate(Activation::sigmoid, logit) : exp(logit - best[0]);
  };
  const F32 mix = share(score_of_key(mine.key));
  Vals<float> shares;
  if (routing.renormalize) {
    for (const F32& logit : best) shares.push_back(share(logit));
    if (routing.epsilon > 0) shares.emplace_back(routing.epsilon);
    return {mine.id, mix / sum(shares)};
  }
  if (routing.sigmoid) return {mine.id, mix};
  for (const Candidate& c : all) shares.push_back(select(c.key == 0, 0.0F, share(score_of_key(c.key))));
  return {mine.id, mix / warp_sum(sum(shares))};
}

}  // namespace

Routing::Routing(const Route& op)
    : experts(static_cast<int>(op.candidates())),
      chosen(static_cast<int>(op.chosen())),
      sigmoid(op.sigmoid),
      renormalize(op.renormalize),
      biased(op.choice_bias),
      groups(static_cast<int>(op.groups)),
      chosen_groups(static_cast<int>(op.chosen_groups)),
      epsilon(op.epsilon),
      scaled(op.scales),
      has_shared(op.has_shared()),
      shared_gated(op.has_shared_logit()),
      aligned(TensorKind(op.logits).aligned && (!biased || TensorKind(op.choice_bias).aligned)) {}

void Routing::pass(const Route& op, Args& args) {
  args.pointer("choice_bias", op.choice_bias.data).pointer("expert_scales", op.scales.data);
  args.real("route_scale", op.scale).integer("shared_id", std::max(op.shared_id, 0));
}

Vals<float> load_choice_bias(KernelBuilder& k, const Routing& routing) {
  if (!routing.biased) return {};
  return LaneShare(k, routing).load(k.constant<float>("choice_bias"), routing.aligned);
}

ChosenExpert choose_experts(KernelBuilder& k, const Routing& routing, Ptr<float> logits, const Vals<float>& bias) {
  // Loaded with the other logits, so that the token waits for memory once.
  const F32 shared_logit = routing.shared_gated ? (logits + routing.experts).load() : 0.0F;
  ChosenExpert chosen = choose_routed(k, routing, logits, bias);
  chosen.mix = chosen.mix * k.scalar<float>("route_scale");
  if (routing.scaled) chosen.mix = chosen.mix * (k.global<float>("expert_scales") + chosen.id).load();
  if (!routing.has_shared) return chosen;
  const Bool routed = k.lane() < routing.chosen;
  return {select(routed, chosen.id, k.scalar<uint32_t>("shared_id")),
          select(routed, chosen.mix, routing.shared_gated ? sigmoid_score(shared_logit) : F32(1.0F))};
}

}  // namespace bitmill::gpu
