// Flash attention on simdgroup matrices. Each simdgroup has eight rows. One buffer holds in turn the queries, each tile
// of keys and of values, and the output, all as f32.
//
// A matrix's elements cannot be touched, so scores go through shared memory for their softmax, and the sums are
// rescaled by a product with a diagonal matrix.
#include "gpu/kernels/attention/flash.h"

#include "gpu/kernels/apple/attention.h"
#include "gpu/kernels/attention/packed_head.h"
#include "gpu/lang/simd_matrix.h"

namespace bitmill::gpu::apple {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = kWarps * kMatrixSide;
constexpr int kMostColumns = 128;  // of the output. A wider head's is shared between two blocks
constexpr int kPadding = 4;

int slices_of(const FlashAttentionProblem& problem) { return ceil_div(problem.page.head_dim, kMostColumns); }

class Flash {
 public:
  Flash(KernelBuilder& k, const FlashAttentionProblem& p)
      : k_(k),
        p_(p),
        dim_(p.page.head_dim),
        columns_(dim_ / slices_of(p)),
        keys_(KvPage::kTokens / slices_of(p)),
        pitch_(columns_ + kPadding),
        scores_pitch_(keys_ + kMatrixSide + kPadding),
        tile_(k.shared<float>(kRows * pitch_)),
        scores_(k.shared<float>(kRows * scores_pitch_) + k.warp() * (kMatrixSide * scores_pitch_)),
        block_(k, p, kRows, k.block_index()),
        first_column_(slices_of(p) > 1 ? k.block_index(1) * columns_ : U32(0)) {}

  void run() const {
    k_.when(block_.has_rows(), [&] {
      const Vals<SimdElements> queries = load_queries();
      const OnlineSoftmax softmax(k_);
      const Vars<SimdElements> sums = k_.variables<SimdElements>(columns_ / kMatrixSide);
      const KeyRange seen = block_.keys_of(k_.thread_index() / 4);
      k_.loop(block_.keys().first / keys_ * keys_, block_.keys().last + 1, keys_, [&](U32 first_key) {
        const Bytes head = block_.head(block_.pages(first_key, keys_)[0]);
        fetch(head, KvPage::keys, first_key, 0, dim_);
        store_scores(queries);
        weigh(softmax, seen, first_key);
        fetch(head, KvPage::values, first_key, first_column_, columns_);
        add_values(sums);
      });
      write(softmax, sums);
    });
    block_.report_faults();
  }

 private:
  /// Replaces the buffer with `rows` of `width` floats, of which `load` gives eight at a time.
  void fill(int rows, int width, const std::function<Vals<float>(U32 row, U32 column)>& load) const {
    k_.sync_block();
    k_.loop(k_.thread_index() * kMatrixSide, rows * width, k_.threads() * kMatrixSide,
            [&](U32 i) { (tile_ + (i / width * (width + kPadding) + i % width)).store(load(i / width, i % width)); });
    k_.sync_block();
  }

  [[nodiscard]] Ptr<float> own_rows() const { return tile_ + k_.warp() * (kMatrixSide * pitch_); }

  [[nodiscard]] Vals<SimdElements> load_queries() const {
    Vals<SimdElements> queries;
    for (int first = 0; first < dim_; first += columns_) {
      fill(kRows, columns_, [&](U32 row, U32 column) {
        const Bytes query = block_.queries() + block_.real_row(row) * PackedQuery::pitch(dim_);
        return load_query(query, dim_, column + first, kMatrixSide).values();
      });
      for (int d = 0; d < columns_; d += kMatrixSide) queries.push_back(simd_load(own_rows() + d, pitch_));
    }
    return queries;
  }

  /// A slot that no row sees may hold anything, so a neighbour stands in for it.
  void fetch(Bytes head, KvPage::Side side, U32 first_key, U32 first_column, int width) const {
    fill(keys_, width, [&](U32 row, U32 column) {
      const U32 key = block_.keys().nearest(first_key + row);
      return load_cached(p_.page, head, side, key % KvPage::kTokens, first_column + column, kMatrixSide).values();
    });
  }

  void store_scores(const Vals<SimdElements>& queries) const {
    const int pitch = dim_ + kPadding;
    k_.loop(0, keys_, kMatrixSide, [&](U32 key) {
      SimdMatrix scores;
      for (int d = 0; d < dim_; d += kMatrixSide)
        scores = simd_multiply(queries[d / kMatrixSide], simd_load(tile_ + key * pitch + d, pitch, true), scores);
      simd_store(scores_ + key, scores_pitch_, scores);
    });
    k_.sync_warp();
  }

  /// Turns the scores into weights, and puts the diagonal of factors beside them. Four lanes share a row.
  void weigh(const OnlineSoftmax& softmax, const KeyRange& seen, U32 first_key) const {
    const U32 row = k_.lane() / 4;
    const U32 part = k_.lane() % 4;
    const int count = keys_ / 4;
    const Ptr<float> own = scores_ + (row * scores_pitch_ + part * count);
    Vals<float> weights = own.load(count);
    for (int i = 0; i < count; ++i) {
      const F32 score = block_.score(k_.thread_index() / 4, first_key + part * count + i, weights[i]);
      weights[i] = select(seen.has(first_key + part * count + i), score, -kInfinity);
    }
    const F32 factor = softmax.advance(weights);
    softmax.add(factor, sum(weights));
    own.store(weights);
    (scores_ + (row * scores_pitch_ + part * 2) + keys_)
        .store({select(part * 2 == row, factor, 0.0F), select(part * 2 + 1 == row, factor, 0.0F)});
  }

  void add_values(const Vars<SimdElements>& sums) const {
    const SimdMatrix factors = simd_load(scores_ + keys_, scores_pitch_);
    for (const Var<SimdElements>& sum : sums) sum.set(simd_multiply(factors, *sum));
    k_.loop(0, keys_, kMatrixSide, [&](U32 key) {
      const SimdMatrix weights = simd_load(scores_ + key, scores_pitch_);
      for (int i = 0; i < std::ssize(sums); ++i)
        sums[i].set(simd_multiply(weights, simd_load(tile_ + key * pitch_ + i * kMatrixSide, pitch_), *sums[i]));
    });
  }

  void write(const OnlineSoftmax& softmax, const Vars<SimdElements>& sums) const {
    k_.sync_block();
    for (int i = 0; i < std::ssize(sums); ++i) simd_store(own_rows() + i * kMatrixSide, pitch_, *sums[i]);
    k_.sync_warp();
    const U32 row = k_.thread_index() / 4;
    const F32 factor = block_.output_factor(row, softmax);
    block_.with_output(row, [&](const TensorRef& head) {
      k_.loop(k_.lane() % 4 * 4, columns_, 16, [&](U32 column) {
        Vals<float> values = (tile_ + (row * pitch_ + column)).load(4);
        for (F32& v : values) v = v * factor;
        (head + (first_column_ + column)).store(values);
      });
    });
  }

  KernelBuilder& k_;
  const FlashAttentionProblem& p_;
  int dim_;
  int columns_;
  int keys_;  // in a tile, which never crosses a page
  int pitch_;
  int scores_pitch_;
  Ptr<float> tile_;
  Ptr<float> scores_;  // this simdgroup's
  FlashBlock block_;
  U32 first_column_;
};

Kernel flash_attention(const FlashAttentionProblem& p, const Target& target) {
  KernelBuilder k("apple_flash_attention", target, {kWarps * kWarpSize});
  k.await_previous_kernel();
  Flash(k, p).run();
  return k.finish();
}

}  // namespace

void launch_flash(const FlashAttentionProblem& problem, int64_t rows, int64_t sequences, Args args, Plan& plan) {
  const int64_t blocks = FlashBlock::count(problem, kRows, rows, sequences);
  plan.launch(flash_attention, problem, {blocks, slices_of(problem)}, args.integer("blocks", blocks));
}

}  // namespace bitmill::gpu::apple
