// Argmax and sampling, in one launch and without a sort.
//
// A row is cut into at most one piece for each thread of a block. Warps all over the chip summarise the pieces: the
// largest logit, the probability mass, and the winner of a draw with no filter. The row's last block joins the
// summaries. Each filter is a floor on the logit, so if that winner passes them it is also the filtered draw's winner;
// if not, the block draws again among the logits above it. Those later scans skip every piece that the summaries rule
// out, which leaves few. Sums have a fixed order, and only counts are atomic.
#include "base/sizes.h"
#include "gpu/kernels/common/choice.h"
#include "gpu/kernels/common/radix_select.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/portable/row_sweep.h"
#include "ops/sampling.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSummaryWords = 8;
constexpr uint32_t kBitsOfInfinity = 0x7F800000;
constexpr float kLn2 = std::numbers::ln2_v<float>;

/// Blocks of an Apple GPU cannot hand results to one another, so there the two halves are two launches.
enum class Stage { whole, summarize, decide };

struct SampleProblem {
  int vocabulary = 0;
  int run = 1;
  TensorKind logits;
  bool has_settings = false;
  bool has_mask = false;
  bool checks_finite = false;
  Stage stage = Stage::whole;

  auto operator<=>(const SampleProblem&) const = default;

  /// The logits that a lane loads at once.
  [[nodiscard]] int batch() const { return std::min(round_up(ceil_div(vocabulary, kThreads * kWarpSize), run), 16); }
  [[nodiscard]] int piece() const { return round_up(ceil_div(vocabulary, kThreads), batch() * kWarpSize); }
  /// Of a batch at a time: fewer, where a draw needs registers for a mask's words too. A lane sees its logits in the
  /// same order either way.
  [[nodiscard]] int loads() const {
    int loads = batch();
    while (has_settings && has_mask && (loads > 8 || batch() % loads != 0)) loads -= run;
    return loads;
  }
  [[nodiscard]] int pieces() const { return ceil_div(vocabulary, piece()); }
};

using Visitor = std::function<void(F32 logit, U32 token)>;

/// A thread's best so far. Tokens are offered in rising order, and NaN never wins.
class Leader {
 public:
  Leader(KernelBuilder& k, U32 fallback) : score_(k.variable<float>(-kInfinity)), token_(k.variable(fallback)) {}

  void offer(F32 score, U32 token) const {
    token_.set(select(score > *score_, token, *token_));
    score_.set(max(score, *score_));
  }
  [[nodiscard]] Choice choice() const { return {order_key(*score_), *token_}; }

 private:
  Var<float> score_;
  Var<uint32_t> token_;
};

/// A row's `SampleSettings`. Scores are powers of two here, relative to a logit `top`.
struct Settings {
  F32 temperature;
  U32 top_k;
  F32 top_p, min_p;
  U32 seed_low, seed_high;

  explicit Settings(const Vals<uint32_t>& words)
      : temperature(bitcast<float>(words[0])),
        top_k(words[1]),
        top_p(bitcast<float>(words[2])),
        min_p(bitcast<float>(words[3])),
        seed_low(words[4]),
        seed_high(words[5]) {}

  [[nodiscard]] F32 score(F32 logit, F32 top) const {
    return max((logit - top) * (reciprocal(max(temperature, 1e-30F)) * kLog2E), -kInfinity);
  }

  [[nodiscard]] F32 noise(U32 token) const {
    const F32 u = bitcast<float>(sample_hash(seed_low, seed_high, token) >> 9 | 0x3F800000) - (1 - 0x1p-24F);
    // Winners have u near 1, where the hardware's logarithm has few good digits, so a series takes over.
    const F32 v = 1.0F - u;
    const F32 series = v * fma(fma(fma(v, 0.25F, 1.0F / 3), v, 0.5F), v, 1.0F);
    return -log2(select(v < 1.0F / 32, series, log2(u) * -kLn2));
  }
};

/// The few logits of each thread that reach some floor, in shared memory.
class Shortlist {
 public:
  explicit Shortlist(KernelBuilder& k)
      : k_(k),
        slots_(k.shared<uint32_t>(2 * kSlots * kThreads) + k.thread_index() * 2),
        count_(k.variable<uint32_t>()),
        complete_(k.variable<bool>(false)) {}

  void add(F32 logit, U32 token) const {
    (slots_ + min(*count_, U32(kSlots - 1)) * (2 * kThreads)).store({bitcast<uint32_t>(logit), token});
    count_.add(1);
  }
  void close() const { complete_.set(warp_max(*count_) <= kSlots); }

  /// Whether it has been closed, and had room in every lane of the warp.
  [[nodiscard]] Bool is_complete() const { return *complete_; }
  void visit(const Visitor& visitor) const {
    k_.loop(*count_, [&](U32 i) {
      const Vals<uint32_t> entry = (slots_ + i * (2 * kThreads)).load(2);
      visitor(bitcast<float>(entry[0]), entry[1]);
    });
  }

 private:
  static constexpr int kSlots = 4;

  KernelBuilder& k_;
  Ptr<uint32_t> slots_;
  Var<uint32_t> count_;
  Var<bool> complete_;
};

class Sampler {
 public:
  Sampler(KernelBuilder& k, const SampleProblem& p)
      : k_(k),
        p_(p),
        logits_(TensorRef(k, "logits", p.logits).row(k.block_index())),
        summaries_(k.global<uint32_t>("summaries") + mul_wide(k.block_index(), p.pieces() * kSummaryWords)),
        settings_(load_settings()),
        shortlist_(k) {}

  void summarize(U32 piece) const {
    const Ptr<uint32_t> summary = summaries_ + piece * kSummaryWords;
    const Leader largest(k_, piece * p_.piece());
    const Var<uint32_t> magnitude = k_.variable<uint32_t>();  // as bits, where NaN is above infinity
    visit(
        piece, [&](F32 logit, U32 token) { largest.offer(logit, token); },
        [&](F32 raw) { magnitude.set(max(*magnitude, bitcast<uint32_t>(raw) & 0x7FFFFFFF)); });
    const Choice top = best_in_warp(largest.choice());
    Vals<uint32_t> words{top.key, top.token};
    if (p_.checks_finite) words.insert(words.end(), {warp_max(*magnitude), 0});
    k_.when(k_.lane() == 0, [&] { summary.store(words); });
    k_.when(draws(), [&] {
      const Leader leader(k_, top.token);
      const Var<float> mass = k_.variable<float>();
      visit(piece, [&](F32 logit, U32 token) {
        const F32 score = settings_.score(logit, score_of_key(top.key));
        mass.add(exp2(score));
        leader.offer(score + settings_.noise(token), token);
      });
      const Choice drawn = best_in_warp(leader.choice());
      const U32 total = bitcast<uint32_t>(warp_sum(*mass));
      k_.when(k_.lane() == 0, [&] { (summary + 4).store({drawn.key, drawn.token, total, 0}); });
    });
  }

  /// By a whole block, once every piece has its summary.
  U32 decide() {
    const auto read = [&](int first, int count) {
      const Ptr<uint32_t> at = summaries_.with(ir::Cache::coherent) + piece_of(k_.lane()) * kSummaryWords + first;
      return k_.values_if<uint32_t>(has_piece(), count, [&] { return at.load(count); });
    };
    const Vals<uint32_t> largest = read(0, p_.checks_finite ? 4 : 2);
    const auto flag = [&](Bool writes, uint32_t value) {
      if (!p_.checks_finite) return;
      k_.when(writes, [&] { (k_.global<uint32_t>("not_finite") + k_.block_index()).store(value); });
    };
    flag(k_.thread_index() == 0, 0);
    const Choice best = best_in_block(k_, {largest[0], largest[1]});  // whose barrier puts the two stores in order
    if (p_.checks_finite) flag(largest[2] >= kBitsOfInfinity, 1);
    const Var<uint32_t> token = k_.variable(best.token);
    top_ = score_of_key(best.key);
    k_.when(draws() & (abs(top_) < kInfinity), [&] {
      const Vals<uint32_t> drawn = read(4, 4);
      piece_top_ = select(has_piece(), score_of_key(largest[0]), -kInfinity);
      const F32 offset = settings_.score(piece_top_, top_);
      piece_draw_ = {order_key(score_of_key(drawn[0]) + offset), drawn[1]};
      token.set(best_in_block(k_, piece_draw_).token);
      k_.when(*token != best.token, [&] { filter(token, bitcast<float>(drawn[2]) * exp2(offset)); });
    });
    return *token;
  }

 private:
  [[nodiscard]] Settings load_settings() const {
    Vals<uint32_t> words(kSampleSettingsWords);
    if (!p_.has_settings) return Settings(words);
    const U64 start = k_.scalar<uint64_t>("settings_stride") * convert<uint64_t>(k_.block_index());
    for (int i = 0; i < kSampleSettingsWords; ++i) words[i] = (k_.global<uint32_t>("settings") + start + i).load();
    return Settings(words);
  }

  [[nodiscard]] Bool draws() const { return p_.has_settings ? settings_.temperature > 0.0F : Bool(false); }
  /// Neighbouring pieces go to different warps, since the likely tokens tend to have low ids.
  [[nodiscard]] U32 piece_of(U32 lane) const { return lane * kWarps + k_.warp(); }
  [[nodiscard]] Bool has_piece() const { return piece_of(k_.lane()) < p_.pieces(); }

  /// The mask's bits from `token` on. A run never straddles two words.
  [[nodiscard]] U32 mask_from(U32 token) const {
    const U64 row = k_.scalar<uint64_t>("mask_stride") * convert<uint64_t>(k_.block_index());
    return (k_.global<uint32_t>("mask") + row + token / 32).load() >> token % 32;
  }

  /// A warp's walk over one piece. Past the row's end, and where the mask is clear, `visitor` sees minus infinity.
  void visit(U32 piece, const Visitor& visitor, const std::function<void(F32)>& see_unmasked = {}) const {
    k_.loop(0, p_.piece(), p_.loads() * kWarpSize, [&](U32 start) {
      const U32 first = piece * p_.piece() + start + k_.lane() * p_.run;
      const int runs = p_.loads() / p_.run;
      const auto token = [&](int run) { return first + run * p_.run * kWarpSize; };
      std::vector<Vals<float>> loaded;
      Vals<uint32_t> masks;
      for (int i = 0; i < runs; ++i) {
        const U32 inside = min(token(i), p_.vocabulary - p_.run);
        loaded.push_back((logits_ + inside).load(p_.run));
        if (p_.has_mask) masks.push_back(mask_from(inside));
      }
      for (int i = 0; i < runs; ++i) {
        for (int j = 0; j < p_.run; ++j) {
          if (p_.checks_finite && see_unmasked) see_unmasked(loaded[i][j]);
          Bool counts = token(i) < p_.vocabulary;
          if (p_.has_mask) counts = counts & ((masks[i] & 1U << j) != 0);
          visitor(select(counts, loaded[i][j], -kInfinity), token(i) + j);
        }
      }
    });
  }

  [[nodiscard]] Bool piece_reaches(F32 floor) const { return has_piece() & (piece_top_ >= floor); }

  /// The block's walk over the pieces whose threads want it.
  void scan_pieces(Bool wanted, const Visitor& visitor) const {
    const Var<uint32_t> pending = k_.variable(ballot(wanted));
    k_.when(*pending != 0, [&] {
      k_.repeat([&] {
        const U32 lanes = *pending;
        visit(piece_of(count_bits(~lanes & (lanes - 1))), visitor);
        pending.set(lanes & (lanes - 1));
        return *pending != 0;
      });
    });
  }

  /// The same, or the shortlist in its place. Floors only rise, so that has every logit that can still matter.
  void scan(Bool wanted, const Visitor& visitor) const {
    k_.when(shortlist_.is_complete(), [&] { shortlist_.visit(visitor); }, [&] { scan_pieces(wanted, visitor); });
  }

  [[nodiscard]] F32 mass_from(F32 floor) const {
    const Var<float> mass = k_.variable<float>();
    scan(piece_reaches(floor),
         [&](F32 logit, U32) { mass.add(select(logit >= floor, exp2(settings_.score(logit, top_)), 0.0F)); });
    return block_sum(k_, *mass);
  }

  /// No token of a piece does better than its first winner, so the best winner that reaches the floor rules out most.
  [[nodiscard]] U32 draw_from(F32 floor) const {
    const Bool stands = has_piece() & ((logits_ + piece_draw_.token).load() >= floor);
    const F32 standing = block_max(k_, select(stands, score_of_key(piece_draw_.key), -kInfinity));
    const Leader leader(k_, kNoToken);
    scan(piece_reaches(floor) & (score_of_key(piece_draw_.key) >= standing), [&](F32 logit, U32 token) {
      leader.offer(select(logit >= floor, settings_.score(logit, top_) + settings_.noise(token), -kInfinity), token);
    });
    return best_in_block(k_, leader.choice()).token;
  }

  [[nodiscard]] F32 kth_largest(U32 rank) const {
    // At least `rank` logits reach the `rank`-th largest of the pieces' maxima, or its first two bytes.
    const Var<float> bound = k_.variable<float>(-kInfinity);
    k_.when(rank <= p_.pieces(), [&] {
      bound.set(score_of_key(
          radix_select(k_, rank, 2, [&](const KeyCounter& count) { count(order_key(piece_top_), true); })));
      const F32 least = *bound;
      scan_pieces(piece_reaches(least), [&](F32 logit, U32 token) {
        k_.when(max(logit, -kInfinity) >= least, [&] { shortlist_.add(logit, token); });
      });
      shortlist_.close();
    });
    const F32 floor = *bound;
    return score_of_key(radix_select(k_, rank, 4, [&](const KeyCounter& count) {
      scan(piece_reaches(floor), [&](F32 logit, U32) { count(order_key(logit), max(logit, -kInfinity) >= floor); });
    }));
  }

  /// Draws again until `token` passes the filters. The likeliest token always does.
  void filter(const Var<uint32_t>& token, F32 piece_mass) const {
    const Var<float> floor = k_.variable<float>(-kInfinity);
    const Var<float> mass = k_.variable(block_sum(k_, piece_mass));
    const Bool has_top_p = settings_.top_p < 1.0F;
    k_.when(settings_.top_k - 1 < p_.vocabulary - 1, [&] {
      floor.set(kth_largest(settings_.top_k));
      k_.when(has_top_p, [&] { mass.set(mass_from(*floor)); });
    });
    const F32 least_likely = fma(log2(min(settings_.min_p, 1.0F)) * kLn2, settings_.temperature, top_);
    floor.set(select(settings_.min_p > 0.0F, max(*floor, min(least_likely, top_)), *floor));

    k_.repeat([&] {
      const F32 logit = (logits_ + *token).load();
      F32 next_up = score_of_key(order_key(logit) + 1);
      if (k_.target().is_apple()) {  // which compares a subnormal as zero, so that the floor would never rise
        constexpr float kLeast = std::numeric_limits<float>::min();
        next_up = select(abs(next_up) < kLeast, select(logit < 0.0F, F32(0.0F), kLeast), next_up);
      }
      const Var<bool> passes = k_.variable(logit >= *floor);
      k_.when(*passes & has_top_p & (logit < top_), [&] { passes.set(mass_from(next_up) < settings_.top_p * *mass); });
      k_.sync_block();
      k_.when(!*passes, [&] {
        floor.set(max(*floor, next_up));
        token.set(draw_from(*floor));
      });
      return !*passes;
    });
  }

  KernelBuilder& k_;
  const SampleProblem& p_;
  TensorRef logits_;
  // For each piece: the key and token of its largest logit, and the bits of its largest magnitude; from word 4, the key
  // and token of its draw, and its mass.
  Ptr<uint32_t> summaries_;
  Settings settings_;
  Shortlist shortlist_;
  F32 top_;            // the row's largest logit
  F32 piece_top_;      // the largest of this thread's piece
  Choice piece_draw_;  // and the winner of its draw with no filter
};

Kernel sample(const SampleProblem& p, const Target& target) {
  KernelBuilder k(p.has_settings ? "sample" : "argmax", target, {.threads = kThreads, .blocks_per_sm = 2});
  k.release_next_kernel();
  k.await_previous_kernel();
  Sampler sampler(k, p);
  const U32 row = k.block_index();
  const U32 blocks = k.block_count(1);
  if (p.stage != Stage::decide) {
    k.loop(k.warp() * blocks + k.block_index(1), p.pieces(), blocks * kWarps,
           [&](U32 piece) { sampler.summarize(piece); });
  }
  const Bool decides = p.stage == Stage::whole
                           ? is_last_to_arrive(k, k.global<uint32_t>("arrivals") + row, blocks, kThreads)
                           : Bool(p.stage == Stage::decide);
  k.when(decides, [&] {
    const U32 token = sampler.decide();
    k.when(k.thread_index() == 0, [&] { (k.global<uint32_t>("tokens") + row).store(token); });
  });
  return k.finish();
}

}  // namespace

void lower(const Sample& op, Plan& plan) {
  constexpr int64_t kLargestVocabulary = 1 << 30;
  constexpr int kFewestPiecesPerBlock = 4;
  if (op.logits.cols > kLargestVocabulary) {
    fail(ErrorKind::unsupported, "sample: logits has {} columns, more than {}", op.logits.cols, kLargestVocabulary);
  }
  const int64_t rows = op.logits.rows;
  SampleProblem problem{
      static_cast<int>(op.logits.cols), std::min(widest_run({op.logits}), 4), op.logits,
      static_cast<bool>(op.settings),   static_cast<bool>(op.mask),           static_cast<bool>(op.not_finite)};
  const int64_t blocks =
      std::clamp<int64_t>(2 * plan.target().sm_count / rows, 1, ceil_div(problem.pieces(), kFewestPiecesPerBlock));
  Args args;
  args.tensor("logits", op.logits).tensor("settings", op.settings).tensor("tokens", op.tokens);
  args.tensor("mask", op.mask).tensor("not_finite", op.not_finite);
  args.pointer("summaries", plan.scratch(rows * problem.pieces() * kSummaryWords * 4));
  if (!plan.target().is_apple()) {
    return plan.launch(sample, problem, {rows, blocks}, args.pointer("arrivals", plan.counters(rows)));
  }
  problem.stage = Stage::summarize;
  plan.launch(sample, problem, {rows, blocks}, args);
  problem.stage = Stage::decide;
  plan.launch(sample, problem, {rows}, args);
}

}  // namespace bitmill::gpu
