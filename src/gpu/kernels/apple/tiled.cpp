// Weights times many rows of x, on simdgroup matrices. For each step of K, the block's threads together decode 64
// weight rows and fetch a tile of x into shared memory, and then each of its four simdgroups multiplies a quarter.
#include "gpu/kernels/apple/matmul.h"
#include "gpu/lang/simd_matrix.h"

namespace bitmill::gpu::apple {
namespace {

constexpr int kThreads = 128;
constexpr int kWeightRows = 64;  // if gated, the gate rows and then the up rows
constexpr int kDepth = 32;
constexpr int kRun = 4;  // floats in one access. Pitches have one more, which spreads a matrix's rows over the banks
constexpr int kPitch = kDepth + kRun;
constexpr int kSumsPitch = kWeightRows + kRun;

struct TiledProblem {
  Product product;
  int tokens = 0;

  auto operator<=>(const TiledProblem&) const = default;

  [[nodiscard]] int outputs() const { return kWeightRows / product.matrices(); }
};

class Tiled {
 public:
  Tiled(KernelBuilder& k, const TiledProblem& p)
      : k_(k),
        p_(p),
        layout_(p.product.layout),
        routed_(p.product.slots > 0),
        memory_(k.shared<float>(std::max((kWeightRows + p.tokens) * kPitch, p.tokens * kSumsPitch))),
        context_(DecodeContext::with_pair_table(k, *layout_.format)),
        outputs_(k.scalar<uint32_t>("outputs")),
        group_(k.block_index() % k.scalar<uint32_t>("groups")),
        first_output_(k.block_index() / k.scalar<uint32_t>("groups") * p.outputs()) {}

  void run() {
    if (!routed_) {
      first_place_ = group_ * p_.tokens;
      count_ = min(k_.scalar<uint32_t>("rows") - group_ * p_.tokens, U32(p_.tokens));
      return compute(0);
    }
    if (!p_.product.epilogue.accumulate) clear_unknown_pairs();
    const Vals<uint32_t> entry = (k_.global<uint32_t>("blocks") + group_ * kBlockWords).load(kBlockWords);
    count_ = entry[1];
    first_place_ = entry[2];
    k_.when(count_ > 0, [&] { compute(entry[0]); });
  }

 private:
  /// The row of y for one of the tile's tokens. Those past the last repeat it.
  [[nodiscard]] U32 y_row(U32 token) const {
    const U32 place = first_place_ + min(token, count_ - 1);
    return routed_ ? (k_.global<uint32_t>("pairs") + place).load() : place;
  }

  /// A pair whose id is out of range is in no tile. The tiles together have room for all pairs.
  void clear_unknown_pairs() const {
    const U32 pair = group_ * p_.tokens + k_.thread_index();
    k_.when((k_.thread_index() < p_.tokens) & (pair < k_.scalar<uint32_t>("rows")), [&] {
      k_.when((k_.global<uint32_t>("places") + pair).load() == ~0U, [&] {
        const TensorRef y = TensorRef(k_, "y", p_.product.epilogue.y).row(pair);
        k_.loop(first_output_, min(first_output_ + p_.outputs(), outputs_), 1,
                [&](U32 output) { (y + output).store(0.0F); });
      });
    });
  }

  /// Two threads share each weight row, so a warp has gate rows or up rows alone.
  [[nodiscard]] RowStreams own_weight_row(U32 expert) const {
    const U32 row = k_.thread_index() / 2;
    const U64 index = convert<uint64_t>(min(first_output_ + row % p_.outputs(), outputs_ - 1)) +
                      (routed_ ? mul_wide(expert, outputs_) : U64(0));
    RowStreams streams = row_streams(k_, "w", layout_, index, ir::Cache::constant);
    if (!p_.product.epilogue.gated) return streams;
    const RowStreams up = row_streams(k_, "up", layout_, index, ir::Cache::constant);
    const auto address = [&](Bytes at) { return U64(&k_.recorder(), at.address().value()); };
    for (int s = 0; s < kMaxStreams; ++s) {
      streams[s] = Bytes({&k_.recorder(), select(row < p_.outputs(), address(streams[s]), address(up[s])).raw(), 0,
                          ir::Cache::constant});
    }
    return streams;
  }

  /// This thread's half of a step of its row, with zeros past the end of K.
  [[nodiscard]] Vals<float> decode(const RowStreams& row, U32 start) const {
    const int count = layout_.unit_weights();
    Vals<float> weights;
    for (int i = 0; i < kDepth / 2; i += count) {
      const U32 column = start + k_.thread_index() % 2 * (kDepth / 2) + i;
      const auto decode_unit = [&] {
        Decoder unit = load_unit(layout_, row, column / layout_.block, column % layout_.block / count, context_);
        Vals<float> values;
        for (int c = 0; c < count; ++c) values.push_back(unit.weight(c));
        return values;
      };
      const Bool inside = layout_.cols % kDepth == 0 ? Bool(true) : column < layout_.cols;
      for (const F32& v : k_.values_if<float>(inside, count, decode_unit)) weights.push_back(v);
    }
    return weights;
  }

  void compute(U32 expert) const {
    const Ptr<float> x_tile = memory_ + kWeightRows * kPitch;
    const RowStreams weight_row = own_weight_row(expert);
    const int x_run = p_.tokens * kDepth / kThreads;
    const U32 token = k_.thread_index() / (kDepth / x_run);
    const U32 x_column = k_.thread_index() % (kDepth / x_run) * x_run;
    const TensorRef x = TensorRef(k_, "x", p_.product.x).row(p_.product.x_row(y_row(token)));

    const U32 first_token = k_.warp() / 2 * (p_.tokens / 2);
    const U32 first_row = k_.warp() % 2 * (kWeightRows / 2);
    constexpr int kAcross = kWeightRows / 2 / kMatrixSide;
    const int down = p_.tokens / 2 / kMatrixSide;
    const Vars<SimdElements> sums = k_.variables<SimdElements>(down * kAcross);
    k_.loop(0, layout_.cols, kDepth, [&](U32 start) {
      // Into registers first, so that the loads do not wait for the slowest simdgroup of the last step.
      const Vals<float> weights = decode(weight_row, start);
      const Vals<float> values = layout_.cols % kDepth == 0 ? (x + (start + x_column)).load(x_run)
                                                            : x.load_within(start + x_column, x_run, layout_.cols);
      k_.sync_block();
      (memory_ + (k_.thread_index() / 2 * kPitch + k_.thread_index() % 2 * (kDepth / 2))).store(weights);
      (x_tile + (token * kPitch + x_column)).store(values);
      k_.sync_block();

      Vals<SimdElements> totals = read(sums);
      for (int depth = 0; depth < kDepth; depth += kMatrixSide) {
        Vals<SimdElements> b;
        for (int j = 0; j < kAcross; ++j)
          b.push_back(simd_load(memory_ + first_row * kPitch + (j * kMatrixSide * kPitch + depth), kPitch, true));
        for (int i = 0; i < down; ++i) {
          const SimdMatrix a = simd_load(x_tile + first_token * kPitch + (i * kMatrixSide * kPitch + depth), kPitch);
          for (int j = 0; j < kAcross; ++j) totals[i * kAcross + j] = simd_multiply(a, b[j], totals[i * kAcross + j]);
        }
        assign(sums, totals);  // an effect, which keeps each depth's operands from outliving it
      }
    });

    k_.sync_block();
    const Ptr<float> corner = memory_ + (first_token * kSumsPitch + first_row);
    for (int i = 0; i < down * kAcross; ++i)
      simd_store(corner + (i / kAcross * kSumsPitch + i % kAcross) * kMatrixSide, kSumsPitch, *sums[i]);
    k_.sync_block();
    write_tile(expert);
  }

  void write_tile(U32 expert) const {
    const U32 column = k_.thread_index() % p_.outputs();
    k_.when(first_output_ + column < outputs_, [&] {
      k_.loop(k_.thread_index() / p_.outputs(), count_, kThreads / p_.outputs(), [&](U32 token) {
        const Ptr<float> at = memory_ + (token * kSumsPitch + column);
        const F32 up = p_.product.epilogue.gated ? (at + p_.outputs()).load() : 0.0F;
        const F32 sum = at.load();
        p_.product.finish(k_, y_row(token), first_output_ + column, sum, up, expert);
      });
    });
  }

  KernelBuilder& k_;
  const TiledProblem& p_;
  const FileLayout& layout_;
  bool routed_;
  Ptr<float> memory_;  // the weights' tile and then x's; in the end, the sums
  DecodeContext context_;
  U32 outputs_;
  U32 group_;  // of tokens
  U32 first_output_;
  U32 first_place_;
  U32 count_;  // of the tile's tokens that are real
};

Kernel tiled(const TiledProblem& p, const Target& target) {
  KernelBuilder k("apple_tiled", target, {kThreads});
  k.await_previous_kernel();
  Tiled(k, p).run();
  return k.finish();
}

}  // namespace

void launch_tiled(const Product& product, int tokens, const ExpertGroups* groups, int64_t rows, int64_t outputs,
                  Args args, Plan& plan) {
  const TiledProblem p{product, tokens};
  const int64_t count = groups != nullptr ? groups->most_blocks : ceil_div(rows, tokens);
  if (groups != nullptr) groups->pass(args);
  plan.launch(tiled, p, {count * ceil_div(outputs, p.outputs())}, args.integer("groups", count));
}

}  // namespace bitmill::gpu::apple
