#include "gpu/kernels/matmul/tiled_fetch.h"

#include "gpu/kernels/matmul/parts.h"

namespace bitmill::gpu {

void fetch_weights(KernelBuilder& k, const TiledProblem& p, const Pipe& pipe) {
  if (!p.starts_early) k.await_previous_kernel();
  const RingCursor cursor(k, pipe.stages);
  for_each_job(k, p, [&](const Job& job) {
    in_part_of(k, p, job, [&](int index) {
      const int row_tiles = p.row_tiles(p.parts[index]);
      const int bytes = p.parts[index].layout.bytes();
      const Bytes tiles =
          k.global<uint8_t>(name_of_part(index)).with(p.read_once ? ir::Cache::once : ir::Cache::normal);
      const int job_tiles = p.grid.job_tiles();
      const U32 first = (job.expert * row_tiles + job.first_row_tile) * p.k_tiles();
      const U32 count = row_tiles % job_tiles == 0 ? job_tiles : min(row_tiles - job.first_row_tile, job_tiles);
      const int early_turns = most_early_stages(p.parts[index].layout);
      k.loop(job.first_turn, job.end_turn, 1, [&](U32 turn) {
        // Experts are bound by memory, and so go as far ahead as they can.
        if (!p.grouped) k.when(turn == job.first_turn + early_turns, [&] { k.await_previous_kernel(); });
        pipe.push(k, cursor, tiles + mul_wide(first + turn * p.grid.depth, bytes), p.grid.depth * bytes, count,
                  int64_t{p.k_tiles()} * bytes);
      });
    });
  });
  if (p.starts_early) k.await_previous_kernel();
}

void fetch_activations(KernelBuilder& k, const TiledProblem& p, const TiledResources& r, const Pipe& pipe) {
  k.await_previous_kernel();
  const RingCursor cursor(k, pipe.stages);
  for_each_job(k, p, [&](const Job& job) {
    const int piece_bytes = job.width * SwizzledTile::kRowBytes;
    const int pieces_a_stage = r.pieces_a_stage(job.width);
    const int stages_a_turn = r.pieces_a_tile / pieces_a_stage;
    const int bytes = p.grid.depth * pieces_a_stage * piece_bytes;
    const Bytes block =
        k.global<uint8_t>("x") + mul_wide(job.first_place, p.k_tiles() * r.pieces_a_tile * SwizzledTile::kRowBytes);
    k.loop(job.first_turn * stages_a_turn, job.end_turn * stages_a_turn, 1,
           [&](U32 stage) { pipe.push(k, cursor, block + mul_wide(stage, bytes), bytes); });
  });
}

}  // namespace bitmill::gpu
