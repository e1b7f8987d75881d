// The kernels of one instruction set. They are written once, under kernels/, and compiled for each file of levels/.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cpu/tile_format.h"
#include "ops/attention.h"
#include "ops/mamba.h"
#include "ops/matmul.h"
#include "ops/recurrent.h"
#include "quant/matrix.h"

namespace bitmill::cpu {

constexpr int kMaxLanes = 16;
/// Tiles are stored and multiplied in pairs. In gated weights a panel is a tile of the gate and the same tile of up.
constexpr int kPanelTiles = 2;
/// The tiles that one token is multiplied by side by side. The hardware's prefetcher runs only so far ahead of each
/// stream, so a core reads eight of them faster than one, however far ahead software prefetches.
constexpr int kStreams = 8;

/// One row of a tensor of any float type.
struct Row {
  void* data = nullptr;
  DType dtype = DType::f32;

  explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] Row from(int64_t col) const { return {static_cast<std::byte*>(data) + col * size_of(dtype), dtype}; }
};

/// A tensor with one row gives that row for every index, and an absent tensor an absent row.
inline Row row_of(const Tensor& tensor, int64_t index) {
  const Row first{tensor.data, tensor.dtype};
  return tensor && tensor.rows > 1 ? first.from(index * tensor.stride) : first;
}

/// One chunk of one token's activations, in the weights' groups. An activation is `steps[g] * code`.
struct QuantizedChunk {
  int8_t codes[kChunkCols];
  uint32_t starts[kMaxGroups];  // of each group's dot product: see int8_product.h
  float steps[kMaxGroups];
  float sums[kMaxGroups];  // of each group's activations, for the weights' mins
};

struct FloatChunk {
  float values[kChunkCols];
};

/// Of a matrix unit's register, and so the tokens that it takes at once.
constexpr int kMatrixRows = 16;

struct Bf16Chunk {
  uint16_t values[kChunkCols];
  uint16_t gap[32];  // spreads the rows of a register over the cache's sets
};

/// sums = x W^T for consecutive panels and consecutive tokens.
struct Product {
  const TileFormat* format;
  const std::byte* weights;
  int64_t panels;
  int64_t cols;      // padded to whole units
  const void* x;     // [chunk][x_stride] of QuantizedChunk, FloatChunk or Bf16Chunk
  int64_t x_stride;  // at least `tokens`
  int64_t tokens;
  float* sums;  // [panel][token][row of the panel]
};

/// Turns one token's sums into `count` outputs.
struct Epilogue {
  const float* sums;
  int64_t panel_stride;
  int64_t count;
  float scale;
  float up_scale;
  bool gated;
  Row bias;
  Row up_bias;
  GateClamp clamp;
  Activation activation;
  bool accumulate;
  Row y;
};

/// One KV head's share of a page: keys as [dim][token], values as [token][dim], then each token's key scale
/// and each token's value scale. A latent cache has no `values`, and the same scales for both.
struct HeadPage {
  std::byte* keys;
  std::byte* values;
  float* key_scales;
  float* value_scales;
  KvType type;
  int64_t next = 0;  // bytes from here to the page that will be read next
};

/// Queries that share a KV head, with the state of their running softmax.
struct QueryBlock {
  int64_t rows;
  int64_t dim;
  float scale;
  const AttentionVariant* variant;
  const float* queries;       // [rows][dim]
  const int64_t* first_keys;  // [rows], the positions that each row sees; neither bound ever decreases with the row
  const int64_t* end_keys;
  float* outputs;  // [rows][dim], not yet divided by the total
  float* maxima;   // [rows]
  float* totals;   // [rows][kMaxLanes], to be summed
  float* scores;   // scratch, [rows][kPageTokens]
  float* widened;  // scratch, [kPageTokens * dim]
  int64_t group;   // row i is head `first_head + i % group` of the token at `position + i / group`
  int64_t first_head;
  int64_t position;
  int64_t value_dim;       // the columns of `outputs` that count
  const uint32_t* chosen;  // sparse attention, else null: [page][token], a bit for each key that the token sees
};

/// One head of a `DeltaNet`, and a tile of consecutive tokens. A row of channels is the head's own q, k and v.
struct DeltaHead {
  const DeltaNet* op;
  int64_t index;
  float* matrix;     // S, as strips of columns that are each [key_dim][the strip's width]
  float* filter;     // [taps][channels]
  float* window;     // [taps - 1 + tokens][channels], before the convolution
  float* decays;     // [tokens], the factor on S
  float* strengths;  // [tokens], after the sigmoid
  float* mixed;      // scratch, [tokens][channels]

  [[nodiscard]] int64_t channels() const { return 2 * op->shape.key_dim + op->shape.value_dim; }
};

struct Kernels {
  VectorShape shape;

  /// Lays out at most one tile's rows, perhaps none, as a tile is stored.
  void (*repack)(const TileFormat&, const Matrix& rows, std::byte* tile);
  /// From a stored tile with a codebook to one that the other kernels read.
  void (*expand)(const TileFormat&, const std::byte* stored, int64_t cols, std::byte* tile);
  /// Gives one chunk of a tile as [col][lane], without the code's unit.
  void (*decode)(const TileFormat&, const std::byte* chunk, int cols, float* out);
  void (*quantize)(const InputLayout&, const float* x, int cols, QuantizedChunk& out);
  void (*stream_int8)(const Product&);  // for one token
  void (*multiply_int8)(const Product&);
  void (*multiply_float)(const Product&);
  /// For integer codes, and a multiple of `kMatrixRows` tokens. Null unless the level has a matrix unit.
  void (*multiply_bf16)(const Product&);
  void (*finish)(const Epilogue&);

  void (*attend)(const QueryBlock&, const HeadPage&, int64_t page_start);
  /// The sum over adjacent heads of their dot product with a key in f16, where that is positive.
  float (*index_score)(const float* queries, int64_t heads, int64_t dim, const uint16_t* key);
  /// `cosines` and `sines` have room for whole vectors.
  void (*angles)(const Rotation&, int32_t position, float* cosines, float* sines);
  void (*rotate)(const Rotation&, const float* cosines, const float* sines, float* head);
  /// Advances S, and writes the head's share of y from `first_row` on.
  void (*delta_tile)(const DeltaHead&, int64_t first_row, int64_t tokens);
  /// Rows [first, end) of one sequence, for `count` channels. `window` is their last inputs, [taps - 1][count].
  void (*short_conv)(const ShortConv&, int64_t channel, int64_t count, int64_t first, int64_t end, float* window);
  /// The same rows of one head, whose output goes to y before the gate and the norm.
  void (*mamba_head)(const Mamba2&, int64_t head, int64_t first, int64_t end, float* state);

  void (*convert)(Row from, Row to, int64_t count);
  void (*rms_scale)(const RmsScale&, float* x, int64_t count);
  void (*elementwise)(const Elementwise&, int64_t row, int64_t first, int64_t count);
  /// `scratch` has room for a row in f32.
  void (*norm)(const Norm&, int64_t row, float* scratch);
  void (*softmax)(const Softmax&, int64_t row, float* scratch);
  int64_t (*argmax)(Row, int64_t count);
  bool (*all_finite)(Row, int64_t count);

  [[nodiscard]] int panel_rows() const { return kPanelTiles * shape.lanes; }
};

struct Level {
  const char* name;
  const char* description;
  bool (*supported)();
  Kernels (*kernels)();   // only if supported
  bool emulated = false;  // for tests, which ask for it by name
};

/// Those that this build has, fastest first.
std::span<const Level> all_levels();

}  // namespace bitmill::cpu
