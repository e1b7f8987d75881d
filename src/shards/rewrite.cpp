#include "shards/rewrite.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/operands.h"

namespace bitmill::shards {
namespace {

using Axis = WeightSplit::Axis;

constexpr int64_t kMostRowsOfAShortStep = 64;

bool is_same(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.rows == b.rows && a.cols == b.cols &&
         (a.rows == 1 || a.stride == b.stride);
}
bool is_plain_f32(const Tensor& t) { return t.dtype == DType::f32 && (t.rows == 1 || t.stride == t.cols); }

/// Columns that a rank has: where they belong, and where it keeps them.
struct Piece {
  int64_t first;
  int64_t kept_at;
  int64_t count;
};

/// A tensor of which each rank has only its pieces, one for each section, side by side from column 0 on.
struct Scattered {
  Tensor whole;
  std::vector<Bounds> sections;
  bool is_spent = false;  // the op that it was made for has read it, so it may be overwritten without a gather

  [[nodiscard]] std::vector<Piece> pieces(int rank) const {
    std::vector<Piece> all;
    int64_t first = 0;
    int64_t kept = 0;
    for (const Bounds& bounds : sections) {
      all.push_back({first + bounds[rank], kept, bounds[rank + 1] - bounds[rank]});
      first += bounds.back();
      kept += all.back().count;
    }
    return all;
  }

  [[nodiscard]] std::optional<int> owner() const {
    const std::optional<int> rank = sole_owner(sections[0]);
    return std::ranges::all_of(sections, [&](const Bounds& b) { return sole_owner(b) == rank; }) ? rank : std::nullopt;
  }
};

class Rewriter {
 public:
  Rewriter(const Device& device, const Workspace& workspace, CacheHomes& caches)
      : device_(device),
        workspace_(workspace),
        caches_(caches),
        ranks_(caches.ranks),
        result_{std::vector<RankSteps>(ranks_)} {}

  void add(Op op) {
    const OperandList operands = operands_of(op, device_);
    const auto is_split = [](const WeightView* view) { return split_of(*view).axis != Axis::none; };
    const auto split = std::ranges::find_if(operands.weights, is_split);
    if (split != operands.weights.end()) return add_with_split_weights(op, operands, split_of(**split));
    auto* attention = std::get_if<Attention>(&op);
    if (attention != nullptr && caches_.splits_heads(attention->cache.layout))
      return add_by_heads(*attention, operands);
    if (caches_.by_layers && operands.caches.size() == 1) {
      const int owner = caches_.owners.try_emplace(*operands.caches[0], last_owner_).first->second;
      add_on(owner, op, operands, attention != nullptr);
      // A card shows its progress between programs, and a prompt can spend minutes in a run of layers.
      if (attention != nullptr && attention->q.rows > kMostRowsOfAShortStep) end_program(owner);
      return;
    }
    if (attention == nullptr && !operands.caches.empty()) refuse(operands, "its cache is split");
    make_ready(operands, {});
    for (int rank = 0; rank < ranks_; ++rank) emit(rank, op);
  }

  Rewritten finish() {
    gather_if([](const Scattered& s) { return !s.is_spent; });
    return std::move(result_);
  }

 private:
  static const SplitWeights& split_of(const WeightView& view) {
    return static_cast<const SplitWeights&>(*view.weights);
  }

  [[noreturn]] static void refuse(const OperandList& operands, const char* why) {
    fail(ErrorKind::unsupported, "{} cannot run on several devices, since {}", operands.op, why);
  }

  void add_with_split_weights(Op& op, const OperandList& operands, const SplitWeights& weights) {
    const std::optional<int> owner = Scattered{{}, weights.sections}.owner();
    if (owner && !operands.caches.empty()) refuse(operands, "it has both weights and a cache");
    if (owner)
      return add_on(*owner, op, operands, weights.axis == Axis::columns || std::holds_alternative<HeadMatmul>(op));
    auto* matmul = std::get_if<Matmul>(&op);
    if (matmul == nullptr || &split_of(matmul->w) != &weights) refuse(operands, "its weights are split");
    weights.axis == Axis::rows ? add_by_rows(*matmul, operands) : add_by_columns(*matmul, operands);
  }

  /// On one rank, which then alone has the outputs.
  void add_on(int owner, const Op& op, const OperandList& operands, bool spends_inputs) {
    for (const WeightView* view : operands.weights) {
      const SplitWeights& weights = split_of(*view);
      if (weights.axis != Axis::none && Scattered{{}, weights.sections}.owner() != owner)
        refuse(operands, "its weights lie apart");
    }
    last_owner_ = owner;
    for (const auto& [tensor, is_output] : operands.tensors) {
      if (is_output && !adds_to_output(op)) forget_spent(*tensor);
      gather_if([&, t = tensor, written = is_output](const Scattered& s) {
        return overlap(s.whole, *t) && (s.owner() != owner || (written && !is_same(s.whole, *t)));
      });
    }
    emit(owner, op);
    for (const auto& [tensor, is_output] : operands.tensors) {
      for (Scattered& s : scattered_)
        s.is_spent = s.is_spent || (spends_inputs && !is_output && overlap(s.whole, *tensor));
    }
    for (const auto& [tensor, is_output] : operands.tensors) {
      if (!is_output) continue;
      std::erase_if(scattered_, [t = tensor](const Scattered& s) { return is_same(s.whole, *t); });
      scattered_.push_back({*tensor, {all_with(owner, tensor->cols, ranks_)}});
    }
  }

  void add_by_rows(const Matmul& op, const OperandList& operands) {
    if (op.accumulate) refuse(operands, "it adds to a tensor that its rows would split");
    make_ready(operands, {});
    const Scattered y{op.y, split_of(op.w).sections};
    for (int rank = 0; rank < ranks_; ++rank) {
      const std::vector<Piece> pieces = y.pieces(rank);
      const int64_t outputs = pieces.back().kept_at + pieces.back().count;
      if (outputs == 0) continue;
      Matmul own = op;
      own.y = op.y.col_range(0, outputs);
      for (Tensor* bias : {&own.bias, &own.up_bias}) {
        if (*bias) *bias = pieces.size() == 1 ? bias->col_range(pieces[0].first, outputs) : joined(rank, *bias, pieces);
      }
      emit(rank, own);
      if (op.bias && pieces.size() > 1) end_program(rank);
    }
    scattered_.push_back(y);
  }

  /// A rank's pieces of a bias, side by side in the spare memory. A matmul takes its bias for constant, so nothing
  /// that writes that memory may be in the same program.
  Tensor joined(int rank, const Tensor& bias, const std::vector<Piece>& pieces) {
    const Tensor own = spare(bias.rows, pieces.back().kept_at + pieces.back().count);
    for (const auto& [first, kept_at, count] : pieces) {
      if (count > 0) emit(rank, Elementwise{.a = bias.col_range(first, count), .y = own.col_range(kept_at, count)});
    }
    end_program(rank);
    return own;
  }

  void add_by_columns(const Matmul& op, const OperandList& operands) {
    if (op.norm || op.activation != Activation::none || !is_plain_f32(op.y)) refuse(operands, "it is not a plain sum");
    const Bounds& bounds = split_of(op.w).sections[0];
    const std::vector<Tensor> x = own_columns({{&op.x, bounds}})[0];
    make_ready(operands, {&op.x}, op.accumulate);
    bool is_first = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (x[rank].cols == 0) {
        clear(rank, op.y);
        continue;
      }
      Matmul own = op;
      own.x = x[rank];
      if (!std::exchange(is_first, false)) {  // only one adds the bias, and what y held
        own.bias = {};
        own.accumulate = false;
      }
      emit(rank, own);
    }
    sum(op.y);
  }

  void add_by_heads(const Attention& op, const OperandList& operands) {
    std::vector<std::pair<const Tensor*, Bounds>> inputs;
    for (const Tensor* input : {&op.q, &op.k, &op.v}) inputs.emplace_back(input, even_bounds(input->cols, ranks_));
    const std::vector<std::vector<Tensor>> own_inputs = own_columns(inputs);
    make_ready(operands, {&op.q, &op.k, &op.v});
    for (int rank = 0; rank < ranks_; ++rank) {
      Attention own = op;
      own.q = own_inputs[0][rank];
      own.k = own_inputs[1][rank];
      own.v = own_inputs[2][rank];
      if (op.y) own.y = op.y.col_range(0, op.y.cols / ranks_);
      own.cache.layout.heads /= ranks_;
      Tensor& sinks = own.variant.sinks;
      if (sinks) sinks = sinks.col_range(rank * sinks.cols / ranks_, sinks.cols / ranks_);
      Tensor& bias = own.variant.relative_bias;
      if (bias) bias = bias.row_range(rank * bias.rows / ranks_, bias.rows / ranks_);
      emit(rank, own);
    }
    if (op.y) scattered_.push_back({op.y, {even_bounds(op.y.cols, ranks_)}});
  }

  /// The section of a scattered tensor that `tensor` is, if it is dealt out as `bounds` say.
  std::pair<Scattered*, size_t> find_section(const Tensor& tensor, const Bounds& bounds) {
    for (Scattered& s : scattered_) {
      int64_t first = 0;
      for (size_t i = 0; i < s.sections.size(); first += s.sections[i++].back()) {
        if (s.sections[i] == bounds && is_same(s.whole.col_range(first, bounds.back()), tensor)) return {&s, i};
      }
    }
    return {nullptr, 0};
  }

  /// For each input, where each rank finds its columns. Any gathers come first, since they move all of a tensor's
  /// pieces.
  std::vector<std::vector<Tensor>> own_columns(const std::vector<std::pair<const Tensor*, Bounds>>& inputs) {
    for (const auto& [tensor, bounds] : inputs) {
      if (*tensor && find_section(*tensor, bounds).first == nullptr) gather_overlapping(*tensor);
    }
    std::vector<std::vector<Tensor>> all;
    for (const auto& [tensor, bounds] : inputs) {
      std::vector<Tensor>& views = all.emplace_back(ranks_);
      if (!*tensor) continue;
      const auto [scattered, section] = find_section(*tensor, bounds);
      if (scattered != nullptr) scattered->is_spent = true;
      for (int rank = 0; rank < ranks_; ++rank) {
        const int64_t count = bounds[rank + 1] - bounds[rank];
        views[rank] = scattered != nullptr ? scattered->whole.col_range(scattered->pieces(rank)[section].kept_at, count)
                                           : tensor->col_range(bounds[rank], count);
      }
    }
    return all;
  }

  /// Of an op with weights or a cache.
  static bool adds_to_output(const Op& op) {
    const auto* matmul = std::get_if<Matmul>(&op);
    return matmul != nullptr && matmul->accumulate;
  }

  /// Makes the operands whole on every rank, but for the inputs that the caller has `placed`.
  void make_ready(const OperandList& operands, std::initializer_list<const Tensor*> placed,
                  bool keeps_outputs = false) {
    for (const auto& [tensor, is_output] : operands.tensors) {
      if (!is_output && std::ranges::count(placed, tensor) == 0) gather_overlapping(*tensor);
    }
    for (const auto& [tensor, is_output] : operands.tensors) {
      if (is_output && !keeps_outputs) forget_spent(*tensor);
      if (is_output) gather_overlapping(*tensor);
    }
  }

  void forget_spent(const Tensor& overwritten) {
    std::erase_if(scattered_, [&](const Scattered& s) { return s.is_spent && overlap(s.whole, overwritten); });
  }
  void gather_overlapping(const Tensor& tensor) {
    gather_if([&](const Scattered& s) { return overlap(s.whole, tensor); });
  }
  void gather_if(const std::function<bool(const Scattered&)>& is_needed) {
    for (auto at = scattered_.begin(); at != scattered_.end();) {
      if (!is_needed(*at)) {
        ++at;
        continue;
      }
      gather(*at);
      at = scattered_.erase(at);
    }
  }

  /// As a sum in which all ranks but one have a zero at each place, which is exact.
  void gather(const Scattered& s) {
    if (s.whole.dtype == DType::i32) {
      fail(ErrorKind::unsupported,
           "this model cannot run on several devices, since its layers share the keys that an indexer chose");
    }
    if (s.owner() && is_plain_f32(s.whole)) {
      for (int rank = 0; rank < ranks_; ++rank) {
        if (rank != s.owner()) clear(rank, s.whole);
      }
      return sum(s.whole);
    }
    const Tensor all = spare(s.whole.rows, s.whole.cols);
    for (int rank = 0; rank < ranks_; ++rank) {
      clear(rank, all);
      for (const auto& [first, kept_at, count] : s.pieces(rank)) {
        if (count > 0)
          emit(rank, Elementwise{.a = s.whole.col_range(kept_at, count), .y = all.col_range(first, count)});
      }
    }
    sum(all);
    for (int rank = 0; rank < ranks_; ++rank) emit(rank, Elementwise{.a = all, .y = s.whole});
  }

  Tensor spare(int64_t rows, int64_t cols) {
    result_.spare_bytes = std::max(result_.spare_bytes, rows * cols * size_of(DType::f32));
    return {workspace_.spare, DType::f32, rows, cols};
  }
  void clear(int rank, const Tensor& y) {
    result_.zero_bytes = std::max(result_.zero_bytes, y.cols * size_of(DType::f32));
    emit(rank, Elementwise{.a = {workspace_.zeros, DType::f32, 1, y.cols}, .y = y});
  }
  void end_program(int rank) { result_.ranks[rank].emplace_back(AllReduce()); }
  void sum(const Tensor& t) {
    for (RankSteps& steps : result_.ranks) steps.emplace_back(AllReduce{static_cast<float*>(t.data), t.rows * t.cols});
  }

  void emit(int rank, Op op) {
    for (WeightView* view : weights_of(op)) view->weights = split_of(*view).parts[rank].get();
    result_.ranks[rank].emplace_back(op);
  }
  /// A matmul may have a rank's shapes by now, which do not fit the whole weights, and an elementwise op a workspace
  /// that is yet to grow.
  std::vector<WeightView*> weights_of(Op& op) const {
    if (auto* matmul = std::get_if<Matmul>(&op)) return {&matmul->w};
    return std::holds_alternative<Elementwise>(op) ? std::vector<WeightView*>() : operands_of(op, device_).weights;
  }

  const Device& device_;
  Workspace workspace_;
  CacheHomes& caches_;
  int ranks_;
  int last_owner_ = 0;
  std::vector<Scattered> scattered_;
  Rewritten result_;
};

}  // namespace

Rewritten rewrite(std::span<const Op> ops, const Device& device, const Workspace& workspace, CacheHomes& caches) {
  Rewriter rewriter(device, workspace, caches);
  for (const Op& op : ops) rewriter.add(op);
  return rewriter.finish();
}

}  // namespace bitmill::shards
