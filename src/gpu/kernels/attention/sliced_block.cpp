#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/attention/sliced.h"

namespace bitmill::gpu {
namespace {

constexpr int kKeys = SlicedProblem::kKeys;
constexpr int kLineColumns = SlicedProblem::kLineColumns;
constexpr int kUnitColumns = RowTile::kUnitBytes / 2;
// In tiles. A shorter piece takes longer to join than to attend to; a longer one would keep the other SMs waiting.
constexpr int kShortestPiece = 2;
constexpr int kLongPiece = 64;

int memory_bytes(const SlicedProblem& p) {
  const int queries = p.rows * PackedQuery::pitch(p.flash.page.head_dim);
  const int last_stages = std::min(2, p.stages - 1) * p.stage_bytes();
  return p.stages * p.stage_bytes() + std::max(p.score_buffers * p.score_bytes(), queries - last_stages);
}

}  // namespace

SlicedBlock::SlicedBlock(KernelBuilder& k, const SlicedProblem& p)
    : k_(k),
      p_(p),
      block_(k, p.flash, p.rows, k.block_index()),
      slice_(k.warp() / p.row_tiles()),
      first_row_(k.warp() % p.row_tiles() * kFragmentRows),
      begin_(block_.keys().first / kKeys * kKeys),
      end_(block_.keys().last + 1),
      next_page_(k.variable<uint32_t>()),
      memory_(k.shared<uint8_t>(memory_bytes(p), RowTile::kBlockBytes)),
      exponents_(k.shared<uint32_t>(p.stages * kKeys)) {
  if (p.in_pieces) {
    const U32 tiles = ceil_div(end_ - begin_, kKeys);
    const U32 to_fill = min(ceil_div(tiles, k.scalar<uint32_t>("pieces_to_fill")), U32(kLongPiece));
    const U32 length = max(max(ceil_div(tiles, k.block_count(1)), to_fill), U32(kShortestPiece)) * kKeys;
    begin_ = begin_ + k.block_index(1) * length;
    end_ = min(end_, begin_ + length);
  }
  if (p.flash.variant.is_sparse()) return;
  k.when(block_.has_rows(), [&] { next_page_.set(block_.pages(begin_, kKeys)[0]); });
}

void SlicedBlock::run(int ahead, const std::function<void(const Rows&)>& attend,
                      const std::function<U32(int)>& column_of) const {
  const auto attend_to_piece = [&] {
    const int dim = p_.flash.page.head_dim;
    const RowTile queries = PackedQuery::rows(memory_ + ahead * p_.stage_bytes(), dim);
    k_.loop(k_.thread_index() * RowTile::kUnitBytes, block_.row_count() * PackedQuery::pitch(dim),
            k_.threads() * RowTile::kUnitBytes,
            [&](U32 byte) { copy_async(queries.start() + byte, block_.queries() + byte); });
    k_.loop(ahead, [&](U32 stage) { fetch(begin_ + stage * kKeys, stage); });
    await_copies(k_, ahead - 1);
    if (k_.target().is_hopper()) fence_async_proxy(k_);
    k_.sync_block();

    const FlashRows flash(k_, p_.flash, block_, first_row_, p_.value_lines() * kLineColumns / p_.slices);
    const Rows rows{flash, load_queries(queries), flash.load_units(queries)};
    k_.sync_block();
    attend(rows);
    write(flash, column_of);
  };
  const auto leave_piece_empty = [&] {
    if (p_.in_pieces) k_.when(k_.thread_index() < p_.rows, [&] { write_log_sum(k_.thread_index(), -kInfinity); });
  };
  k_.await_previous_kernel();
  k_.when(block_.has_rows(), [&] { k_.when(begin_ < end_, attend_to_piece, leave_piece_empty); });
  block_.report_faults();
}

// Zeros meet the columns that pad a key.
std::vector<FragmentA> SlicedBlock::load_queries(const RowTile& from) const {
  const int dim = p_.flash.page.head_dim;
  const int share = kLineColumns / p_.slices;
  std::vector<FragmentA> steps;
  for (int line = 0; line < dim; line += kLineColumns) {
    for (int step = 0; step < share; step += kFragmentDepth) {
      const U32 first = slice_ * share + (line + step);
      const Bool is_real = line + kLineColumns <= dim ? Bool(true) : first < dim;
      const auto at = [&](U32 row, U32 column) {
        return from.at(block_.real_row(first_row_ + row), (select(is_real, first, U32(0)) + column) * 2);
      };
      Vals<uint32_t> words = load_a(k_.lane(), Major::k, at).registers();
      for (U32& word : words) word = select(is_real, word, U32(0));
      steps.emplace_back(std::move(words));
    }
  }
  return steps;
}

void SlicedBlock::fetch(U32 key, U32 stage) const {
  k_.when(key < end_, [&] {
    for (int first = 0; first < kKeys; first += k_.threads() / RowTile::kLineUnits) {
      const U32 row = k_.thread_index() / RowTile::kLineUnits + first;
      fetch_row(block_.keys().nearest(key + row), row, stage);
    }
    if (p_.flash.variant.is_sparse()) return;
    const U32 token = k_.thread_index() * (RowTile::kUnitBytes / 4);
    k_.when(token < kKeys, [&] {
      copy_async((exponents_ + (stage * kKeys + token)).as<uint8_t>(), block_.exponents(*next_page_, token));
    });
    next_page_.set(block_.pages(key + kKeys, kKeys)[0]);
  });
  commit_copies(k_);
}

// A row that no query sees repeats one that some query does, so it is finite.
void SlicedBlock::fetch_row(U32 key, U32 row, U32 stage) const {
  const KvPage& page = p_.flash.page;
  const bool sparse = p_.flash.variant.is_sparse();
  const U32 position = block_.position_of_key(key);
  const Bytes head = block_.head(sparse ? block_.page_of(position) : *next_page_);
  const U32 slot = position % KvPage::kTokens;
  const U32 own = k_.thread_index() % RowTile::kLineUnits * kUnitColumns;
  for (int index = 0; index < page.sides(); ++index) {
    const auto side = static_cast<KvPage::Side>(index);
    const F32 scale = page.quantized() ? page.scale(head, index, slot).load() : F32();
    for (int line = 0; line < page.head_dim; line += kLineColumns) {
      const int left = page.head_dim - line;
      const U32 column = left >= kLineColumns ? own : min(own, U32(left - kUnitColumns));
      const Bytes from = page.rows(head, side).at(slot, line * page.element_bytes(), column * page.element_bytes());
      const Bytes to = tile(stage, side).at(row, 2 * line, own * 2);
      page.quantized() ? to.as<uint32_t>().store(widen_kv_bytes(from.as<uint32_t>().load(2), scale))
                       : copy_async(to, from);
    }
  }
  if (!sparse) return;
  k_.when(own == 0, [&] { (exponents_ + (stage * kKeys + row)).store(page.exponents(head, slot).load()); });
}

RowTile SlicedBlock::tile(U32 stage, KvPage::Side side) const {
  return RowTile::swizzled(memory_ + stage * p_.stage_bytes() + side % p_.flash.page.sides() * p_.side_bytes(),
                           p_.key_lines() * RowTile::kLineBytes);
}

TileExponents SlicedBlock::exponents(U32 stage) const { return {k_, exponents_ + stage * kKeys, kKeys}; }

// [buffer][slice][tile of rows][four registers][lane]
Ptr<float> SlicedBlock::partial_scores(U32 buffer, U32 slice) const {
  const U32 row = (buffer * p_.slices + slice) * (p_.row_tiles() * kFragmentRows) + first_row_;
  return (memory_ + p_.stages * p_.stage_bytes()).as<float>() + (row * kKeys + k_.lane() * 4);
}

void SlicedBlock::share(const FragmentC<>& partial, U32 buffer) const {
  const Vals<float>& values = partial.registers();
  for (int i = 0; i < std::ssize(values); i += 4) {
    (partial_scores(buffer, slice_) + i * kWarpSize).store(gpu::slice(values, i, 4));
  }
}

// Every slice must come to the same bits. Two terms do in either order.
void SlicedBlock::add_shared(const VarFragmentC& scores, U32 buffer) const {
  for (int i = 0; i < std::ssize(scores.registers()); i += 4) {
    const Vars<float> own = gpu::slice(scores.registers(), i, 4);
    const auto load = [&](U32 slice) { return (partial_scores(buffer, slice) + i * kWarpSize).load(4); };
    Vals<float> total = p_.slices == 2 ? read(own) : load(0);
    for (int other = 1; other < p_.slices; ++other) {
      const Vals<float> term = load(p_.slices == 2 ? 1 - slice_ : U32(other));
      for (int j = 0; j < 4; ++j) total[j] = total[j] + term[j];
    }
    assign(own, total);
  }
}

U32 SlicedBlock::query_of(U32 token, U32 head) const { return token * (p_.flash.page.heads * p_.flash.group) + head; }

void SlicedBlock::write_log_sum(U32 row, F32 log_sum) const {
  block_.with_query(row, [&](U32 token, U32 head) {
    (k_.global<float>("log_sums") + (query_of(token, head) * k_.block_count(1) + k_.block_index(1))).store(log_sum);
  });
}

void SlicedBlock::write(const FlashRows& rows, const std::function<U32(int)>& column_of) const {
  const FragmentLane lane(k_.lane());
  const int width = p_.flash.page.value_dim();
  for (const int offset : kCellRows) {
    const U32 row = first_row_ + lane.row() + offset;
    const auto store = [&](const TensorRef& head, F32 factor) {
      for (int c = 0; c < rows.sums().columns(); c += 8) {
        const U32 column = column_of(c / 16 * 16);
        k_.when(width % kLineColumns == 0 ? Bool(true) : column < width, [&] {
          (head + (column + lane.column()) + c % 16)
              .store({*rows.sums()[{offset, c}] * factor, *rows.sums()[{offset, c + 1}] * factor});
        });
      }
    };
    const OnlineSoftmax& softmax = rows.softmax(offset);
    if (!p_.in_pieces) {
      const F32 factor = block_.output_factor(row, softmax);
      block_.with_output(row, [&](const TensorRef& head) { store(head, factor); });
      continue;
    }
    // A row that saw no key of the piece leaves minus infinity, and sums that nobody reads.
    const F32 total = softmax.weight_sum();
    k_.when((slice_ == 0) & (lane.quarter == 0), [&] { write_log_sum(row, softmax.max_score() + log2(total)); });
    block_.with_query(row, [&](U32 token, U32 head) {
      const U32 index = query_of(token, head) * k_.block_count(1) + k_.block_index(1);
      store(TensorRef(k_, "partial", TensorKind::aligned_f32()).row(index), reciprocal(total));
    });
  }
}

}  // namespace bitmill::gpu
