// Norm, rotation and packing for a latent cache. A warp takes one query head or the key of one row: runs of the latent
// in each lane, and one pair of the rotary part. Pairs are stored as neighbours, in queries and keys alike.
#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kRun = 4;

class LatentHead {
 public:
  /// Reads constant memory alone.
  LatentHead(KernelBuilder& k, const AttentionInputs& in, U32 row)
      : k_(k), in_(in), latent_(in.page.latent), pair_(min(k.lane(), U32(in.rotated_pairs - 1))) {
    const F32 position = convert<float>((k.constant<int32_t>("rotary_positions") + row).load());
    const SinCos turn = sin_cos(position * (k.constant<float>("frequencies") + pair_).load());
    turn_ = {turn.sin * k.scalar<float>("magnitude"), turn.cos * k.scalar<float>("magnitude")};
  }

  [[nodiscard]] Vals<float> load_latent(const TensorRef& from) const {
    Vals<float> values;
    for (int first = 0; first < latent_; first += kRun * kWarpSize) {
      const auto load = [&] { return (from + (k_.lane() * kRun + first)).load(kRun); };
      for (const F32& v : k_.values_if<float>(has_run(first), kRun, load)) values.push_back(v);
    }
    return values;
  }

  /// Appends the lane's pair, turned.
  void add_pair(const TensorRef& from, Vals<float>& values) const {
    const TensorRef first = from + (in_.adjacent_pairs ? pair_ * 2 : pair_);
    const F32 a = first.load();
    const F32 b = (first + (in_.adjacent_pairs ? 1 : in_.rotated_pairs)).load();
    values.insert(values.end(), {fma(a, turn_.cos, -b * turn_.sin), fma(a, turn_.sin, b * turn_.cos)});
  }

  void store(const Vals<float>& values, F32 scale, const RowTile& to, U32 row) const {
    const auto word = [&](size_t i) { return bitcast<uint32_t>(pack_f16(values[i] * scale, values[i + 1] * scale)); };
    for (int first = 0; first < latent_; first += kRun * kWarpSize) {
      const size_t i = first / kWarpSize;
      k_.when(has_run(first),
              [&] { to.at(row, (k_.lane() * kRun + first) * 2).as<uint32_t>().store({word(i), word(i + 2)}); });
    }
    k_.when(k_.lane() < in_.rotated_pairs,
            [&] { to.at(row, pair_ * 4 + 2 * latent_).as<uint32_t>().store(word(values.size() - 2)); });
  }

 private:
  [[nodiscard]] Bool has_run(int first) const {
    return first + kRun * kWarpSize <= latent_ ? Bool(true) : k_.lane() * kRun < latent_ - first;
  }

  KernelBuilder& k_;
  const AttentionInputs& in_;
  int latent_;
  U32 pair_;
  SinCos turn_;
};

void store_latent_key(KernelBuilder& k, const AttentionInputs& in, const PagedCache& cache, U32 row) {
  const LatentHead head(k, in, row);
  const U32 position = cache.position_of(row);
  const U32 sequence = find_sequence(k, 0, [&](U32, U32 start) { return start <= row; });
  const U32 page = cache.page_of(sequence, cache.checked(position));
  const Vals<float> gains = in.k_norm ? head.load_latent({k, "k_norm", in.k_norm, ir::Cache::constant}) : Vals<float>();
  k.await_previous_kernel();

  const TensorRef from = TensorRef(k, "k", in.k).row(row);
  Vals<float> values = head.load_latent(from);
  head.add_pair(from + in.page.latent, values);
  if (in.k_norm) {
    const F32 squares = warp_sum(sum_of_squares(slice(values, 0, static_cast<int>(gains.size()))));
    const F32 norm = rsqrt(fma(squares, 1.0F / static_cast<float>(in.page.latent), k.scalar<float>("k_norm_eps")));
    for (size_t i = 0; i < gains.size(); ++i) values[i] = values[i] * norm * gains[i];
  }
  const Excess excess(largest_bits(values), KvPage::kLowestBinade, KvPage::kHighestBinade);
  const Bytes start = cache.head(page, 0);
  const U32 slot = position % KvPage::kTokens;
  k.when(cache.holds(page, position), [&] {
    head.store(values, excess.inverse(), in.page.rows(start, KvPage::keys), slot);
    const U32 both = bitcast<uint32_t>(pack_f16(excess.exponent(), excess.exponent()));
    k.when(k.lane() == 0, [&] { in.page.exponents(start, slot).store(both); });
  });
}

void store_latent_query(KernelBuilder& k, const AttentionInputs& in, U32 row, U32 index) {
  const LatentHead head(k, in, row);
  k.await_previous_kernel();

  const int dim = in.page.head_dim;
  const U32 query = row * in.group + index;
  Vals<float> values = head.load_latent(TensorRef(k, "q", in.q).row(row) + index * in.page.latent);
  head.add_pair(TensorRef(k, "q_rotary", in.q_rotary).row(query), values);
  for (F32& v : values) v = v * k.scalar<float>("scale");
  const Excess excess(largest_bits(values), KvPage::kHighestBinade, KvPage::kHighestBinade);
  const RowTile to = PackedQuery::rows(k.global<uint8_t>("queries") + mul_wide(query, PackedQuery::pitch(dim)), dim);
  head.store(values, excess.inverse(), to, 0);
  k.when(k.lane() == 0, [&] { PackedQuery::store_unit(to, dim, 0, excess.factor()); });
}

int tasks_a_row(const AttentionInputs& in) { return in.group + (in.k ? 1 : 0); }

Kernel latent_inputs(const AttentionInputs& in, const Target& target) {
  KernelBuilder k("latent_inputs", target, {.threads = kWarps * kWarpSize});
  k.release_next_kernel();
  const PagedCache cache(k, in.page);
  const U32 task = k.block_index() * kWarps + k.warp();
  const U32 row = task / tasks_a_row(in);
  const U32 index = task % tasks_a_row(in);
  k.when(row < k.scalar<uint32_t>("rows"), [&] {
    if (in.k) k.when(index == in.group, [&] { store_latent_key(k, in, cache, row); });
    if (in.q) k.when(index < in.group, [&] { store_latent_query(k, in, row, index); });
  });
  k.await_previous_kernel();
  cache.report_faults();
  return k.finish();
}

}  // namespace

void launch_latent_inputs(const AttentionInputs& problem, int64_t rows, const Args& args, Plan& plan) {
  plan.launch(latent_inputs, problem, {ceil_div(rows * tasks_a_row(problem), kWarps)}, args);
}

}  // namespace bitmill::gpu
