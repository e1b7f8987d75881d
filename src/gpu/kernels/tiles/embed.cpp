// Embedding lookup and dequantize, from tiles or from the file layout.
#include "gpu/kernels/common/math.h"
#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/tiles/reader.h"
#include "gpu/kernels/tiles/weights.h"
#include "gpu/kernels/weights/file_row.h"
#include "ops/matmul.h"

namespace bitmill::gpu {
namespace {

constexpr int kThreads = 128;

struct EmbedProblem {
  const Format* format;
  std::optional<TileLayout> tiles;
  int64_t cols;
  bool has_ids;
  bool has_earlier;
  TensorKind y;

  auto operator<=>(const EmbedProblem&) const = default;
  /// A thread takes a lane's span of a tile, or the fewest weights of a file's row that can be decoded alone.
  [[nodiscard]] int cols_a_thread() const { return tiles ? tiles->span() : format->code.codebook != nullptr ? 8 : 1; }
};

/// Out of range unless it names a row.
U32 read_id(KernelBuilder& k, const EmbedProblem& p, U32 index) {
  if (!p.has_ids) return index;
  const Var<uint32_t> id = k.variable((k.global<uint32_t>("ids") + index).load());
  if (p.has_earlier) {
    const U32 slot = ~*id;
    k.when(slot < k.scalar<uint32_t>("earlier_count"), [&] { id.set((k.global<uint32_t>("earlier") + slot).load()); });
  }
  return *id;
}

Vals<float> decode_span(KernelBuilder& k, const EmbedProblem& p, U32 row, U32 span) {
  const TileLayout& layout = *p.tiles;
  const U64 tile = mul_wide(row / kTileRows, layout.k_tiles(p.cols)) + convert<uint64_t>(span / 4);
  TileReader reader(layout, k.constant<uint8_t>("table0") + tile * layout.bytes(), row % 8 * 4 + span % 4,
                    DecodeContext(k, *p.format));
  Vals<float> weights;
  for (int column = 0; column < layout.span(); ++column) {
    const F32 upper = reader[0].weight(column);
    weights.push_back(select(row % kTileRows < 8, upper, reader[1].weight(column)));
  }
  return weights;
}

Vals<float> decode_file_run(KernelBuilder& k, const EmbedProblem& p, U32 row, U32 run) {
  const FileRow file(k, "table", *p.format, row, ir::Cache::constant);
  Decoder decoder(file.source(run * p.cols_a_thread()), DecodeContext(k, *p.format));
  Vals<float> weights;
  for (int column = 0; column < p.cols_a_thread(); ++column) weights.push_back(decoder.weight(column));
  return weights;
}

Kernel embed(const EmbedProblem& p, const Target& target) {
  KernelBuilder k("embed", target, {kThreads});
  k.release_next_kernel();
  k.await_previous_kernel();
  const int run = p.cols_a_thread();
  const U32 first = k.block_index(1) * kThreads + k.thread_index();
  k.loop(first, ceil_div(p.cols, run), k.block_count(1) * kThreads, [&](U32 piece) {
    const U32 id = read_id(k, p, k.block_index());
    const Bool exists = id < k.scalar<uint32_t>("rows");
    k.when(!exists, [&] { report_fault(k); });
    const U32 row = select(exists, id, U32(0));
    Vals<float> weights = p.tiles ? decode_span(k, p, row, piece) : decode_file_run(k, p, row, piece);
    for (F32& w : weights) w = select(exists, w * k.scalar<float>("table_scale") * k.scalar<float>("scale"), F32(0.0F));
    TensorRef(k, "y", p.y).row(k.block_index()).store_within(piece * run, weights, p.cols);
  });
  return k.finish();
}

}  // namespace

void lower(const Embed& op, Plan& plan) {
  const Segment table = segments_of(op.table)[0].expert(op.table.expert);
  const Matrix& matrix = table.matrix;
  const EmbedProblem problem{matrix.format, table.tiles, matrix.cols, bool(op.ids), bool(op.earlier), op.y};
  Args args;
  FileRow::pass(args, "table", matrix);
  args.integer("rows", matrix.rows).real("scale", op.scale).tensor("y", op.y);
  args.pointer("ids", op.ids.data).pointer("earlier", op.earlier.data).integer("earlier_count", op.earlier.cols);
  const int64_t blocks_a_row = ceil_div(matrix.cols, kThreads * problem.cols_a_thread());
  plan.launch(embed, problem, {op.y.rows, std::min<int64_t>(blocks_a_row, 65535)}, std::move(args));
}

}  // namespace bitmill::gpu
