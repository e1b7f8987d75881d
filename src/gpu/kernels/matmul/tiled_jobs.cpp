#include "gpu/kernels/matmul/tiled_jobs.h"

namespace bitmill::gpu {
namespace {

constexpr int kBandTokens = 1024;

void choose_rows(const TiledProblem& p, U32 row_block, Job& job) {
  U32 within = row_block;
  for (int i = 1, first = 0; i < std::ssize(p.parts); ++i) {
    first += p.row_blocks(p.parts[i - 1]);
    job.part = select(row_block >= first, U32(i), job.part);
    within = select(row_block >= first, row_block - first, within);
  }
  job.first_row_tile = within * p.grid.job_tiles();
}

// Each job loads the next one's entry, since waiting for it would take as long as a short job does.
void for_each_grouped_job(KernelBuilder& k, const TiledProblem& p, const std::function<void(const Job&)>& body) {
  const auto load_entry = [&](U32 index) {
    const U32 block = min(index / p.row_blocks(), k.scalar<uint32_t>("most_blocks"));
    return slice((k.global<uint32_t>("blocks").with(ir::Cache::coherent) + block * kBlockWords).load(kBlockWords), 0,
                 3);
  };
  const Var<uint32_t> index = k.variable(k.block_index());
  const Vars<uint32_t> entry = k.variables<uint32_t>(3);
  assign(entry, load_entry(*index));
  const int block_tokens = p.packed.block_tokens;
  for (int halvings = 0; halvings <= most_halvings(block_tokens); ++halvings) {
    const auto has_this_width = [&] { return *entry[1] > pairs_below(block_tokens, halvings); };
    const auto next_job = [&] {
      Job job{.width = block_tokens >> halvings,
              .first_place = *entry[2],
              .tokens = *entry[1],
              .expert = *entry[0],
              .end_turn = p.k_tiles() / p.grid.depth};
      choose_rows(p, *index % p.row_blocks(), job);
      index.add(k.block_count());
      assign(entry, load_entry(*index));
      body(job);
      return has_this_width();
    };
    k.when(has_this_width(), [&] { k.repeat(next_job); });
  }
}

}  // namespace

std::vector<TiledPart> tiled_parts(std::span<const Segment> segments, bool bare) {
  std::vector<TiledPart> parts;
  for (const Segment& segment : segments) {
    const int64_t outputs = bare && segment.gated ? segment.row_tiles() * kTileRows : segment.outputs();
    parts.push_back({*segment.tiles, static_cast<int>(outputs), static_cast<int>(segment.first_output),
                     segment.row_scales != nullptr});
  }
  return parts;
}

int TiledProblem::row_blocks() const {
  int total = 0;
  for (const TiledPart& part : parts) total += row_blocks(part);
  return total;
}

// Jobs go through all the weights for one band of token blocks, which stays in L2, before the next band.
void for_each_job(KernelBuilder& k, const TiledProblem& p, const std::function<void(const Job&)>& body) {
  if (p.grouped) return for_each_grouped_job(k, p, body);
  const int block_tokens = p.packed.block_tokens;
  const int band = kBandTokens / block_tokens;
  const int turns = p.k_tiles() / p.grid.depth;
  const U32 splits = p.split ? k.scalar<uint32_t>("splits") : 1;
  const U32 rows = k.scalar<uint32_t>("rows");
  const U32 token_blocks = ceil_div(rows, block_tokens);
  k.loop(k.block_index(), token_blocks * p.row_blocks() * splits, k.block_count(), [&](U32 index) {
    const U32 first = index / splits / p.row_blocks() / band * band;
    const U32 within = index / splits - first * p.row_blocks();
    const U32 width = min(token_blocks - first, band);
    Job job{.width = block_tokens, .first_place = (first + within % width) * block_tokens, .split = index % splits};
    job.tokens = min(rows - job.first_place, block_tokens);
    job.first_turn = job.split * turns / splits;
    job.end_turn = (job.split + 1) * turns / splits;
    choose_rows(p, within / width, job);
    body(job);
  });
}

void in_part_of(KernelBuilder& k, const TiledProblem& p, const Job& job, const std::function<void(int)>& body) {
  const auto from = [&](const auto& self, int i) -> void {
    k.when(i + 1 == std::ssize(p.parts) ? Bool(true) : job.part == i, [&] { body(i); }, [&] { self(self, i + 1); });
  };
  from(from, 0);
}

}  // namespace bitmill::gpu
