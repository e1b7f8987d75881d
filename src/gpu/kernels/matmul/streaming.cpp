// A block owns whole rows of tiles, which lie together in memory. Its warps take those tiles in turn, each through a
// ring of its own that it starts to fill before the previous kernel has ended. RMSNorm's factor is linear, so it
// waits for the epilogue, and the activations are read just once.
#include "gpu/kernels/matmul/streaming.h"

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/common/ring.h"
#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/matmul/parts.h"
#include "gpu/kernels/matmul/tile_dot.h"

namespace bitmill::gpu {
namespace {

constexpr int kWarps = 8;

/// A token's experts act as one matrix.
enum class Experts {
  none,
  stacked,       // one above another: the slots share x, and each has its own outputs
  side_by_side,  // each slot has its own x, weighted by its mix, and the outputs add up
};

struct Problem {
  std::vector<Part> parts;
  int cols = 0;
  TensorKind x;
  TensorKind norm;
  Epilogue epilogue;
  Experts experts = Experts::none;
  int slots = 1;
  bool ids_early = false;
  bool exclusive = false;
  int heads = 1;  // matrices that the rows of x take in turn

  auto operator<=>(const Problem&) const = default;
};

/// A part's sizes in tiles, and its places in shared memory, which starts with the rings.
struct Geometry {
  int expert_rows, expert_cols, cols;
  int most_rows;  // of any one block
  int partials;   // the warps that add to one row
  int x_at, partials_at, squares_at, barriers_at, shared_bytes;

  Geometry(const Problem& p, const Part& part)
      : expert_rows(ceil_div(part.outputs, p.epilogue.outputs_a_tile())),
        expert_cols(part.layout.k_tiles(p.cols)),
        cols(expert_cols * (p.experts == Experts::side_by_side ? p.slots : 1)),
        most_rows(part.most_rows()),
        partials(std::min(cols, kWarps)),
        x_at(round_up(kWarps * part.stages * part.layout.bytes(), 128)),
        partials_at(x_at + TileDot::shared_bytes(part.layout, cols)),
        squares_at(partials_at + most_rows * partials * kTileRows * 4),
        barriers_at(squares_at + kWarps * 4),
        shared_bytes(barriers_at + kWarps * part.stages * 8) {}
};

class PartProgram {
 public:
  PartProgram(KernelBuilder& k, const Problem& p, const OwnPart& own, Bytes shared)
      : k_(k),
        p_(p),
        part_(own.part),
        tiles_(own.tiles),
        scale_(own.scale),
        at_(p, part_),
        shared_(shared),
        token_(k.block_index(1)),
        first_row_(own.first_row),
        row_count_(own.row_count),
        barriers_(Mbarrier(shared + at_.barriers_at)[k.warp() * part_.stages]),
        dot_(k, part_.layout, at_.cols, shared + at_.x_at) {}

  void run() {
    k_.when(k_.lane() < part_.stages, [&] { barriers_[k_.lane()].init(fetch_arrivals(k_.target())); });
    publish_barriers(k_);
    k_.sync_warp();
    const int passes = ceil_div(at_.cols * part_.layout.cols(), k_.threads() * TileDot::kRun);
    const int passes_at_once = (p_.norm ? 32 : 64) / kWarps;  // as many as the registers hold
    std::vector<Vals<float>> gains = load_gains(0, std::min(passes, passes_at_once));
    std::vector<OutputBias> biases;
    if (!p_.epilogue.bias_by_expert) biases = load_biases();
    const bool starts_early = p_.experts == Experts::none || p_.ids_early;
    if (starts_early) fill_ring();
    k_.await_previous_kernel();

    F32 squares = 0.0F;
    for (int first = 0; first < passes; first += passes_at_once) {
      const int count = std::min(passes - first, passes_at_once);
      if (first > 0) gains = load_gains(first, count);
      std::vector<Vals<float>> inputs;
      for (int i = 0; i < count; ++i) inputs.push_back(load_input(first + i));
      if (first == 0 && p_.experts == Experts::side_by_side) mix_ = of_own_slot("mix").as<float>().load();
      if (first == 0 && !starts_early) fill_ring();
      for (int i = 0; i < count; ++i) {
        squares = squares + sum_of_squares(inputs[i]);
        stage(first + i, inputs[i], gains[i]);
      }
    }
    if (p_.norm) {
      const F32 total = warp_sum(squares);
      k_.when(k_.lane() == 0, [&] { (floats_at(at_.squares_at) + k_.warp()).store(total); });
    }
    if (p_.experts != Experts::none) k_.when(!exists_, [&] { report_fault(k_); });
    if (p_.epilogue.bias_by_expert) biases = load_biases();
    k_.sync_block();
    const F32 factor = output_factor();
    multiply();
    k_.sync_block();
    finish(factor, biases);
  }

 private:
  [[nodiscard]] Ptr<float> floats_at(int offset) const { return (shared_ + offset).as<float>(); }
  [[nodiscard]] U32 tile_count() const { return row_count_ * at_.cols; }
  [[nodiscard]] Bytes stage_memory(U32 stage) const {
    return shared_ + (k_.warp() * part_.stages + stage) * part_.layout.bytes();
  }

  /// Lane j learns the expert and mix of slot j.
  [[nodiscard]] Ptr<uint32_t> of_own_slot(const std::string& name) const {
    const U64 row = mul_wide(token_, k_.scalar<uint32_t>(name + "_stride"));
    return k_.global<uint32_t>(name).with(ir::Cache::coherent) + row + min(k_.lane(), p_.slots - 1);
  }

  void choose_experts() {
    const U32 id = of_own_slot("ids").load();
    exists_ = id < k_.scalar<uint32_t>("experts");
    expert_ = select(exists_, id, U32(0));
  }

  /// The block's `index`-th tile.
  Bytes tile_address(U32 index) {
    const int bytes = part_.layout.bytes();
    if (p_.experts == Experts::none) return tiles_ + mul_wide(first_row_ * at_.cols + index, bytes);
    const U32 row = first_row_ + index / at_.cols;
    const U32 col = index % at_.cols;
    const U32 expert = shuffle(expert_, p_.experts == Experts::stacked ? row / at_.expert_rows : col / at_.expert_cols);
    const U32 tile = (expert * at_.expert_rows + row % at_.expert_rows) * at_.expert_cols + col % at_.expert_cols;
    return tiles_ + mul_wide(tile, bytes);
  }

  void fetch_tile(U32 index, U32 stage) {
    k_.when(index < tile_count(),
            [&] { fetch(k_, barriers_[stage], stage_memory(stage), tile_address(index), part_.layout.bytes()); });
  }

  void fill_ring() {
    if (p_.experts != Experts::none) choose_experts();
    k_.loop(part_.stages, [&](U32 stage) { fetch_tile(k_.warp() + stage * kWarps, stage); });
  }

  [[nodiscard]] U32 run_of(int pass) const { return k_.thread_index() + pass * k_.threads(); }
  [[nodiscard]] int padded_cols() const { return at_.expert_cols * part_.layout.cols(); }
  [[nodiscard]] U32 slot_of(int pass) const { return min(run_of(pass) * TileDot::kRun / padded_cols(), p_.slots - 1); }

  /// Past the last tile, any values will do.
  [[nodiscard]] Vals<float> load_run(const TensorRef& row, int pass) const {
    const bool wraps = (pass + 1) * k_.threads() * TileDot::kRun > padded_cols();
    const U32 column = wraps ? run_of(pass) * TileDot::kRun % padded_cols() : run_of(pass) * TileDot::kRun;
    if (padded_cols() == p_.cols) return (row + column).load(TileDot::kRun);
    return row.load_within(column, TileDot::kRun, p_.cols);
  }

  [[nodiscard]] Bool has_run(int pass) const {
    const int runs = at_.cols * part_.layout.cols() / TileDot::kRun;
    return (pass + 1) * k_.threads() <= runs ? Bool(true) : run_of(pass) < runs;
  }

  std::vector<Vals<float>> load_gains(int first_pass, int count) {
    std::vector<Vals<float>> gains(count, Vals<float>(TileDot::kRun, 1.0F));
    for (int i = 0; p_.norm && i < count; ++i) {
      gains[i] = load_run(TensorRef(k_, "norm", p_.norm, ir::Cache::constant), first_pass + i);
    }
    return gains;
  }

  Vals<float> load_input(int pass) {
    const U32 row = p_.experts == Experts::side_by_side ? token_ * p_.slots + slot_of(pass) : token_;
    const TensorRef x = TensorRef(k_, "x", p_.x).row(row);
    return k_.values_if<float>(has_run(pass), TileDot::kRun, [&] { return load_run(x, pass); });
  }

  void stage(int pass, Vals<float> values, const Vals<float>& gains) {
    const F32 mix =
        p_.experts == Experts::side_by_side ? shuffle(select(exists_, mix_, F32(0.0F)), slot_of(pass)) : 1.0F;
    for (int i = 0; i < TileDot::kRun; ++i) values[i] = values[i] * gains[i] * mix;
    dot_.stage(run_of(pass), values, has_run(pass));
  }

  F32 output_factor() {
    if (!p_.norm) return scale_;
    const F32 squares = sum(floats_at(at_.squares_at).load(kWarps));
    return scale_ * rsqrt(fma(squares, 1 / static_cast<float>(p_.cols), k_.scalar<float>("eps")));
  }

  void multiply() {
    const RingCursor cursor(k_, part_.stages);
    const Vars<float> sums = k_.variables<float>(2);
    const U32 t = k_.lane() % 4;
    const Ptr<float> partials = floats_at(at_.partials_at) + (t * 8 + k_.lane() / 4);
    k_.loop(k_.warp(), tile_count(), kWarps, [&](U32 index) {
      const U32 stage = cursor.stage();
      const U32 col = index % at_.cols;
      barriers_[stage].await(cursor.parity());
      // After the wait, the next kernel can read the ids early; after a tile has landed, its fetches queue behind ours.
      if (p_.experts == Experts::stacked) k_.release_next_kernel();
      const std::array<F32, 2> dots = dot_.multiply(stage_memory(stage), col);
      assign(sums, {*sums[0] + dots[0], *sums[1] + dots[1]});
      if (at_.most_rows * at_.cols > part_.stages * kWarps) {
        k_.sync_warp();
        fetch_tile(index + part_.stages * kWarps, stage);
      }
      cursor.advance();
      k_.when(at_.cols <= kWarps ? Bool(true) : col + kWarps >= at_.cols, [&] {
        // Even lanes collect the upper row and odd lanes the lower.
        const Bool odd = t % 2 == 1;
        const F32 pair = select(odd, *sums[1], *sums[0]) + shuffle_xor(select(odd, *sums[0], *sums[1]), 1);
        const F32 total = pair + shuffle_xor(pair, 2);
        const Ptr<float> partial = partials + (index / at_.cols * at_.partials + col % kWarps) * kTileRows;
        k_.when(t < 2, [&] { partial.store(total); });
        assign(sums, {0.0F, 0.0F});
      });
    });
  }

  /// What a thread has to do in one pass of the epilogue.
  struct Output {
    U32 row_tile;  // within the block
    U32 row;       // within the tile
    U32 slot;
    U32 column;  // of y
    Bool exists;
  };

  [[nodiscard]] int epilogue_passes() const {
    return ceil_div(at_.most_rows * p_.epilogue.outputs_a_tile(), k_.threads());
  }

  [[nodiscard]] Output output_of(int pass) const {
    const int per_tile = p_.epilogue.outputs_a_tile();
    const U32 row_tile = run_of(pass) / per_tile;
    const U32 row = run_of(pass) % per_tile;
    const U32 slot = p_.experts == Experts::stacked ? (first_row_ + row_tile) / at_.expert_rows : 0;
    const U32 output = (first_row_ + row_tile - slot * at_.expert_rows) * per_tile + row;
    return {row_tile, row, slot, output + part_.first_output, (row_tile < row_count_) & (output < part_.outputs)};
  }

  [[nodiscard]] OutputBias load_bias(const Output& out) const {
    const Epilogue& epilogue = p_.epilogue;
    const U32 column = min(out.column, part_.first_output + part_.outputs - 1);
    if (!epilogue.bias_by_expert) return epilogue.load_bias(k_, column);
    if (p_.experts == Experts::stacked) {
      return epilogue.load_bias(k_, column, shuffle(expert_, min(out.slot, p_.slots - 1)));
    }
    F32 mixed = 0.0F;
    for (int slot = 0; slot < p_.slots; ++slot) {
      const F32 mix = shuffle(select(exists_, mix_, F32(0.0F)), slot);
      mixed = fma(mix, epilogue.load_bias(k_, column, shuffle(expert_, slot)).sum, mixed);
    }
    return {mixed};
  }

  [[nodiscard]] std::vector<OutputBias> load_biases() const {
    std::vector<OutputBias> biases;
    for (int pass = 0; pass < epilogue_passes(); ++pass) biases.push_back(load_bias(output_of(pass)));
    return biases;
  }

  void finish(F32 factor, const std::vector<OutputBias>& biases) {
    const bool stacked = p_.experts == Experts::stacked;
    const U32 live_slots = stacked ? ballot(exists_) : 1;
    for (int pass = 0; pass < epilogue_passes(); ++pass) {
      const Output out = output_of(pass);
      k_.when(out.exists, [&] {
        const auto total = [&](int row_offset) {
          const Ptr<float> first = floats_at(at_.partials_at) + (out.row_tile * (at_.partials * kTileRows) + out.row);
          Vals<float> partials;
          for (int i = 0; i < at_.partials; ++i) partials.push_back((first + (i * kTileRows + row_offset)).load());
          return sum(partials) * factor;
        };
        const F32 value = p_.epilogue.apply(total(0), total(8), biases[pass]);
        const TensorRef y = TensorRef(k_, "y", p_.epilogue.y).row(stacked ? token_ * p_.slots + out.slot : token_);
        p_.epilogue.write(y + out.column, select((live_slots >> out.slot & 1) == 1, value, F32(0.0F)));
      });
    }
  }

  KernelBuilder& k_;
  const Problem& p_;
  const Part& part_;
  Bytes tiles_;
  F32 scale_;
  Geometry at_;
  Bytes shared_;
  U32 token_;
  U32 first_row_;
  U32 row_count_;
  Mbarrier barriers_;
  TileDot dot_;
  U32 expert_;
  Bool exists_;
  F32 mix_;
};

Kernel streaming_matmul(const Problem& p, const Target& target) {
  KernelBuilder k("streaming_matmul", target, {kWarps * kWarpSize, kChainBlocksPerSm});
  int bytes = 0;
  for (const Part& part : p.parts) bytes = std::max(bytes, Geometry(p, part).shared_bytes);
  const Bytes shared = k.shared<uint8_t>(bytes, 128);
  if (p.experts != Experts::stacked) k.release_next_kernel();
  in_own_part(k, p.parts, [&](OwnPart own) {
    const int head_bytes = own.part.row_tiles * own.part.layout.k_tiles(p.cols) * own.part.layout.bytes();
    if (p.heads > 1) own.tiles = own.tiles + mul_wide(k.block_index(1) % p.heads, head_bytes);
    PartProgram(k, p, own, shared).run();
  });
  claim_half_of_sm(k, p.exclusive);
  return k.finish();
}

bool choose_stages(Problem& p, const Target& target) {
  const int bytes_in_flight = 76 << 10;
  for (Part& part : p.parts) {
    const Geometry at(p, part);
    part.stages = std::min(ceil_div(at.most_rows * at.cols, kWarps),
                           std::clamp(bytes_in_flight / (kWarps * part.layout.bytes()), 2, 16));
    while (part.stages > 1 && Geometry(p, part).shared_bytes > chain_shared_bytes(target)) --part.stages;
    if (Geometry(p, part).shared_bytes > chain_shared_bytes(target)) return false;
  }
  return true;
}

}  // namespace

bool lower_streaming(const Matmul& op, std::span<const Segment> segments, Plan& plan) {
  Problem p{
      .cols = static_cast<int>(op.x.cols), .x = op.x, .norm = op.norm.weight, .epilogue = {op, segments[0].gated}};
  Args args;
  args.tensor("x", op.x).tensor("y", op.y).tensor("norm", op.norm.weight).real("eps", op.norm.eps);
  Epilogue::pass(op, args);
  args.tensor("ids", op.expert_ids).tensor("mix", op.expert_mix);
  if (op.expert_ids) {
    p.experts = op.expert_mix ? Experts::side_by_side : Experts::stacked;
    p.ids_early = plan.may_read_early(op.expert_ids);
    p.slots = static_cast<int>(op.expert_ids.cols);
    args.integer("experts", segments[0].experts);
  }
  p.heads = op.expert_ids ? 1 : static_cast<int>(segments[0].experts);
  const int sms = std::max(1, plan.target().sm_count / (p.heads > 1 ? static_cast<int>(op.x.rows) : 1));
  p.parts = make_parts(segments, p.experts == Experts::stacked ? p.slots : 1, sms, args);
  if (!choose_stages(p, plan.target())) return false;
  const int blocks = total_blocks(p.parts);
  p.exclusive = plan.follows_idle_blocks() && blocks == plan.target().sm_count;
  plan.launch(streaming_matmul, std::move(p), {blocks, op.expert_ids ? op.expert_ids.rows : op.x.rows},
              std::move(args));
  if (op.expert_ids && !op.expert_mix) plan.allow_early_read(op.expert_ids);
  return true;
}

}  // namespace bitmill::gpu
