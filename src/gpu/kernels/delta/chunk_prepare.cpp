// A block makes the record of one chunk of one head.
#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/delta/chunk.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpTokens = kChunkTokens / kWarps;
constexpr int kRun = 4;
constexpr int kSystemPitch = kChunkTokens + 8;

class Preparation {
 public:
  Preparation(KernelBuilder& k, const DeltaProblem& p)
      : k_(k),
        p_(p),
        layout_(p),
        record_(k.shared<uint8_t>(layout_.bytes)),
        system_(k.shared<float>(kChunkTokens * kSystemPitch)) {}

  /// `offset` is that of the chunk's first token in its sequence.
  void run(const DeltaHead& head, U32 offset, Bytes to) {
    // Lane i has token i. One beyond the sequence's end neither decays the state nor writes to it.
    const U32 row = head.first_row() + offset + k_.lane();
    const auto [raw_strength, raw_decay] = head.load_gates(min(row, head.end_row() - 1));
    mix(head, offset, layout_.q, 0, p_.key_dim, true);
    mix(head, offset, layout_.k, p_.key_dim, p_.key_dim, true);
    mix(head, offset, layout_.v, 2 * p_.key_dim, p_.value_dim, false);
    const F32 strength = select(row < head.end_row(), activate(Activation::sigmoid, raw_strength), F32(0.0F));
    F32 decay = select(row < head.end_row(), head.log_decay(raw_decay), F32(0.0F));
    for (int step = 1; step < kWarpSize; step *= 2) {
      decay = decay + select(k_.lane() >= step, shuffle(decay, (k_.lane() - step) % kWarpSize), F32(0.0F));
    }
    k_.sync_block();
    relate_tokens(strength, decay);
    k_.sync_block();
    k_.when(k_.warp() == 0, [&] { invert(strength); });
    k_.when(k_.warp() == 1, [&] {
      ((record_ + layout_.from_start).as<float>() + k_.lane()).store(exp2(decay));
      ((record_ + layout_.to_end).as<float>() + k_.lane()).store(exp2(shuffle(decay, kChunkTokens - 1) - decay));
    });
    for (const RecordRows& rows : {layout_.q, layout_.k, layout_.v, layout_.attend}) copy_out(rows, to);
    k_.sync_block();
    copy_out(layout_.solve, to);
    k_.when(k_.thread_index() < 3 * kChunkTokens, [&] {
      const auto word = [&](Bytes at) { return (at + layout_.from_start).as<float>() + k_.thread_index(); };
      word(to).store(word(record_).load());
    });
  }

 private:
  /// Convolves `width` channels, and scales each token to unit length or else into range. A warp takes a few tokens,
  /// and a lane a run of channels.
  void mix(const DeltaHead& head, U32 offset, const RecordRows& to, int first_channel, int width, bool unit_length) {
    const U32 column = min(k_.lane() * kRun, width - kRun);
    const Bool real = width == kRun * kWarpSize ? Bool(true) : k_.lane() * kRun < width;
    const U32 channel = column + first_channel;
    const U32 first_token = k_.warp() * kWarpTokens;
    const int window = kWarpTokens + p_.taps - 1;
    const Vars<float> inputs = k_.variables<float>(kRun * window);  // [channel][row]
    const auto load = [&](int from_state) {
      for (int i = 0; i < window; ++i) {
        const U32 index = offset + first_token + i;
        const Vals<float> run =
            i < from_state
                ? head.input_or_history(index, channel, kRun)
                : head.input(min(head.first_row() + index - (p_.taps - 1), head.end_row() - 1), channel, kRun);
        for (int c = 0; c < kRun; ++c) inputs[c * window + i].set(run[c]);
      }
    };
    // With no branch between them, the loads are in flight together.
    k_.when(offset + first_token > 0, [&] { load(0); }, [&] { load(p_.taps - 1); });
    std::vector<Vals<float>> filters(kRun);
    for (int c = 0; c < kRun; ++c) filters[c] = head.filter(channel + c);
    for (int token = 0; token < kWarpTokens; ++token) {
      Vals<float> x(kRun);
      for (int c = 0; c < kRun; ++c) x[c] = convolve(filters[c], read(slice(inputs, c * window + token, p_.taps)));
      F32 factor;
      if (unit_length) {
        factor = rsqrt(warp_sum(select(real, sum_of_squares(x), F32(0.0F))) + kDeltaNormEps);
      } else {
        const Excess excess(largest_bits(x), kDeltaBinade, kDeltaBinade);
        factor = excess.inverse();
        k_.when(k_.lane() == 0,
                [&] { ((record_ + layout_.v_factors).as<float>() + first_token + token).store(excess.factor()); });
      }
      const auto pack = [&](int c) { return bitcast<uint32_t>(pack_f16(x[c] * factor, x[c + 1] * factor)); };
      const Bytes at = to.in(record_).at(first_token, column * 2) + token * RowTile::padded_pitch(2 * width);
      k_.when(real, [&] { at.as<uint32_t>().store({pack(0), pack(2)}); });
    }
  }

  /// Two warps make the triangular system, 16 rows each, and two make P.
  void relate_tokens(F32 strength, F32 decay) {
    const Bool makes_system = k_.warp() < 2;
    const U32 first_row = k_.warp() % 2 * kFragmentRows;
    const RowTile left = layout_.q.in(record_ + select(makes_system, U32(layout_.k.offset), U32(0))).from(first_row);
    FragmentC products = FragmentC<>::zeros(kChunkTokens);
    for (int d = 0; d < p_.key_dim; d += kFragmentDepth) {
      const FragmentA a = load_a(k_.lane(), Major::k, left.tile(d));
      for (int n = 0; n < kChunkTokens; n += 16) {
        const FragmentB b = load_b(k_.lane(), Major::k, layout_.k.in(record_).from(n).tile(d));
        products.place(n, mma(a, b, products.column_range(n, 16)));
      }
    }
    const FragmentLane lane(k_.lane());
    for (const int row : kCellRows) {
      const U32 i = first_row + lane.row() + row;
      const F32 decay_i = shuffle(decay, i);
      const F32 factor = select(makes_system, shuffle(strength, i), F32(1.0F));
      for (int column = 0; column < kChunkTokens; column += 8) {
        const U32 j = lane.column() + column;
        Vals<float> pair(2);
        for (int e = 0; e < 2; ++e) {
          const F32 value = products[{row, column + e}] * factor * exp2(decay_i - shuffle(decay, j + e));
          pair[e] = select(j + e <= i, value, F32(0.0F));
        }
        const Ptr<uint32_t> attend = layout_.attend.in(record_).at(i, j * 2).as<uint32_t>();
        k_.when(
            makes_system, [&] { (system_ + (i * kSystemPitch + j)).store(pair); },
            [&] { attend.store(bitcast<uint32_t>(pack_f16(pair[0], pair[1]))); });
      }
    }
  }

  /// Forward substitution. Lane j works out column j of T.
  void invert(F32 strength) {
    Vals<float> column;
    for (int i = 0; i < kChunkTokens; ++i) {
      Vals<float> sums{select(k_.lane() == i, strength, F32(0.0F)), 0.0F};
      for (int first = 0; first < i; first += kRun) {
        const Vals<float> row = (system_ + (i * kSystemPitch + first)).load(kRun);
        for (int m = first; m < std::min(i, first + kRun); ++m)
          sums[m % 2] = fma(-row[m - first], column[m], sums[m % 2]);
      }
      column.push_back(sum(sums));
      layout_.solve.in(record_).at(i, k_.lane() * 2).as<uint16_t>().store(bitcast<uint32_t>(pack_f16(column[i], 0.0F)));
    }
  }

  /// All but the padding.
  void copy_out(const RecordRows& rows, Bytes to) {
    const int pieces = 2 * rows.columns / RowTile::kUnitBytes;
    k_.loop(k_.thread_index(), kChunkTokens * pieces, k_.threads(), [&](U32 i) {
      const auto piece = [&](Bytes record) {
        return rows.in(record).at(i / pieces, i % pieces * RowTile::kUnitBytes).as<uint32_t>();
      };
      piece(to).store(piece(record_).load(4));
    });
  }

  KernelBuilder& k_;
  const DeltaProblem& p_;
  ChunkRecord layout_;
  Bytes record_;
  Ptr<float> system_;  // what u_i takes from each u_j
};

}  // namespace

Kernel prepare_chunks(const DeltaProblem& problem, const Target& target) {
  KernelBuilder k("prepare_chunks", target, {kWarps * kWarpSize, 4});
  k.release_next_kernel();
  Preparation preparation(k, problem);
  const U32 chunk = k.block_index() / problem.heads;
  const U32 head_index = k.block_index() % problem.heads;
  const U32 sequence = find_sequence(k, k.scalar<uint32_t>("single_rows"),
                                     [&](U32 s, U32 start) { return first_chunk(k, s, start) <= chunk; });
  const DeltaHead head(k, problem, sequence, head_index);
  const U32 offset = (chunk - first_chunk(k, sequence, head.first_row())) * kChunkTokens;
  k.await_previous_kernel();
  head.if_valid([&] {
    k.when(offset < head.end_row() - head.first_row(),
           [&] { preparation.run(head, offset, ChunkRecord(problem).in_scratch(k, chunk, head_index)); });
  });
  return k.finish();
}

}  // namespace bitmill::gpu
