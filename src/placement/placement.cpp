// The KV cache and the steps come first, then attention and whatever else every token reads. Routed experts share the
// rest as a cache. If that is not enough, weights move to the CPU, beginning with the last layers' feed-forward ones.
#include "placement/placement.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/bisect.h"
#include "base/error.h"
#include "engine/encoder.h"
#include "engine/memory_plan.h"
#include "models/draft_head.h"
#include "models/graph.h"
#include "placement/forwarding_device.h"

namespace bitmill {
namespace {

// When no context is given. A model stays whole on the card if the first fits beside it.
constexpr int64_t kUsefulContext = 4096;
constexpr int64_t kAmpleContext = 32768;
constexpr int64_t kShortestContext = 512;
constexpr int64_t kContextShare = 6;  // the cache takes at most a sixth of the card

constexpr int64_t kFewestRows = 8;
constexpr int64_t kStepShare = 8;
// A step of a prompt moves every expert that is not cached, so its cost for each token falls with its length.
constexpr int64_t kStreamedRows = 4096;

constexpr int64_t kSmallScratchBytes = 64 << 10;  // what the back end needs however short the step
constexpr int64_t kEngineBuffers = 8;

/// For a token, in any layer. The blocks that route need nothing of a step but its rows.
int64_t most_chosen_experts(const Network& network) {
  std::byte anywhere{};
  Graph graph(network.weights, {}, &anywhere);
  int64_t most = 1;
  graph.before_matmul = [&](Graph& /*graph*/, const Matmul& op) { most = std::max(most, op.expert_ids.cols); };
  for (const Block& block : network.blocks) {
    if (block.reach == Reach::own_row) block.emit(graph, {&anywhere, DType::f32, 1, network.streams * network.hidden});
  }
  return most;
}

/// Of a row. Until the weights are loaded, a trace lacks the ops of adapters and of sorted columns. The inputs that are
/// gathered for the latter, one for each chosen expert, last to the end of their block.
int64_t untraced_floats(const Network& network, const std::vector<WeightInfo>& weights) {
  const auto is_sorted = [](const WeightPart& part) { return part.matrix.column_order != nullptr; };
  std::map<int64_t, int64_t> by_layer;
  int64_t chosen = 0;
  int64_t gathered = 0;
  int64_t adapted = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const WeightShape shape = shape_of(weights[i].shapes);
    if (network.adapters > 0 && weights[i].layer >= 0) adapted = std::max(adapted, shape.rows + network.hidden);
    if (std::ranges::none_of(network.weights.recipe({i}).parts, is_sorted)) continue;
    if (shape.experts > 1 && chosen == 0) chosen = most_chosen_experts(network);
    by_layer[weights[i].layer] += (1 + (shape.experts > 1 ? chosen : 1)) * shape.cols;
    gathered = std::max(gathered, by_layer[weights[i].layer]);
  }
  return gathered + adapted;
}

/// A device that has no free memory, and prefers steps of a given size.
class WithStepRows final : public ForwardingDevice {
 public:
  WithStepRows(Device& device, int64_t rows) : ForwardingDevice(device), rows_(rows) {}
  [[nodiscard]] MemoryInfo memory() const override { return {}; }
  [[nodiscard]] int64_t preferred_step_rows() const override { return rows_; }

 private:
  int64_t rows_;
};

class Placer {
 public:
  Placer(Device& device, const Card& card, const Network& network, const Demand& demand)
      : device_(device),
        card_(card),
        network_(network),
        demand_(demand),
        weights_(network.weights.list()),
        untraced_floats_(untraced_floats(network, weights_)),
        free_(device.memory().free - card.allocation_bytes(network.weights.vector_bytes()) - draft_bytes()),
        host_left_(demand.host_bytes - demand.host_bytes / 8),
        placement_{.homes = std::vector<WeightHome>(weights_.size())} {}

  Placement place() {
    const int64_t asked = demand_.engine.context;
    const int64_t whole_context = asked > 0 ? asked : std::min(longest_context(), kUsefulContext);
    if (card_bytes() + working_bytes(whole_context, device_.preferred_step_rows()) <= free_) return placement_;

    const bool caches = card_.can_cache_experts() && std::ranges::any_of(weights_, is_routed);
    size_engine(caches ? kStreamedRows : device_.preferred_step_rows());
    room_ = free_ - working_bytes(placement_.context, placement_.step_rows) - placement_.kept_free;
    if (room_ < 0) fail_too_small();
    if (card_bytes() <= room_) return placement_;
    if (!caches || !cache_experts()) move_to_cpu();
    return placement_;
  }

 private:
  static bool is_feed_forward(const WeightInfo& weight) {
    return weight.role.starts_with("ffn_") && !weight.role.starts_with("ffn_gate_inp");
  }
  static bool is_routed(const WeightInfo& weight) { return is_feed_forward(weight) && weight.shapes.experts > 1; }

  [[nodiscard]] int64_t bytes_of(const WeightStore& store) const {
    int64_t bytes = card_.allocation_bytes(store.vector_bytes());
    for (const WeightInfo& weight : store.list()) bytes += card_.weight_bytes(weight.shapes, weight.shapes.experts);
    return bytes;
  }

  [[nodiscard]] int64_t draft_bytes() const {
    const auto& head = network_.draft_head;
    return (head ? bytes_of(head->layer.weights) + bytes_of(head->common_output) : 0) +
           (demand_.engine.draft != nullptr ? bytes_of(demand_.engine.draft->weights) : 0);
  }

  [[nodiscard]] int64_t longest_context() const {
    const int64_t cache = demand_.engine.cache_tokens;
    return cache > 0 ? std::min(cache, network_.context) : network_.context;
  }

  [[nodiscard]] int64_t working_bytes(int64_t context, int64_t rows) const {
    const WithStepRows device(device_, rows);
    EngineOptions options = demand_.engine;
    options.context = context;
    const int64_t traced = network_.pooling ? Encoder::least_memory(device, network_, context, options.kv_type)
                                            : least_memory(device, network_, options);
    constexpr int64_t kScratchCopies = 3;  // as the engine plans for a GPU
    return traced + kScratchCopies * rows * untraced_floats_ * size_of(DType::f32);
  }

  void size_engine(int64_t rows) {
    int64_t context = demand_.engine.context;
    if (context == 0 && (demand_.engine.cache_tokens > 0 || network_.pooling)) context = longest_context();
    if (context == 0) {
      context = std::min(network_.context, kAmpleContext);
      while (context / 2 >= kShortestContext && working_bytes(context, kFewestRows) > free_ / kContextShare)
        context /= 2;
    }
    const auto step_bytes = [&] { return working_bytes(context, rows) - working_bytes(context, kFewestRows); };
    while (rows > kFewestRows && step_bytes() > free_ / kStepShare) rows /= 2;
    // The driver rounds up each buffer.
    const int64_t buffers = std::ssize(network_.caches) + std::ssize(network_.states) + kEngineBuffers;
    const int64_t rounding = card_.allocation_bytes((2 << 20) + 1) - (2 << 20);
    placement_.context = context;
    placement_.step_rows = rows;
    placement_.kept_free = step_bytes() / 3 + buffers * rounding + kSmallScratchBytes;
  }

  [[noreturn]] void fail_too_small() const {
    const MemoryInfo memory = device_.memory();
    const auto fits = [&](int64_t context) {
      return working_bytes(context, placement_.step_rows) + placement_.kept_free <= free_;
    };
    const int64_t shorter = largest(0, placement_.context, fits);
    fail(ErrorKind::out_of_memory,
         "a context of {} tokens needs {} of KV cache and activations even with the weights on the CPU, but {} has {} "
         "free of {}; {}use more --gpu-memory, or the device cpu",
         placement_.context, memory_text(memory.free - room_), device_.name(), memory_text(memory.free),
         memory_text(memory.total), shorter > 0 ? fmt::format("{} tokens would fit, or else ", shorter) : "");
  }

  [[nodiscard]] int64_t whole_bytes(size_t i) const {
    return card_.weight_bytes(weights_[i].shapes, weights_[i].shapes.experts);
  }

  [[nodiscard]] int64_t card_bytes() const {
    int64_t bytes = 0;
    int64_t largest_stack = 0;
    for (size_t i = 0; i < weights_.size(); ++i) {
      const auto [home, slots] = placement_.homes[i];
      if (home == Home::device) bytes += whole_bytes(i);
      if (home != Home::cached) continue;
      bytes += card_.weight_bytes(weights_[i].shapes, slots);
      largest_stack = std::max(largest_stack, whole_bytes(i));
    }
    return bytes + 2 * largest_stack;
  }

  /// False, with nothing changed, unless the card holds an expert of each stack and the host holds them all.
  bool cache_experts() {
    std::vector<size_t> stacks;
    int64_t host_bytes = 0;
    int64_t most = 0;
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (!is_routed(weights_[i])) continue;
      stacks.push_back(i);
      host_bytes += weights_[i].bytes;
      most = std::max(most, weights_[i].shapes.experts);
    }
    const int64_t count = std::ssize(stacks);
    const auto fits = [&](int64_t total) {  // deals that many slots to the stacks in turn
      for (int64_t n = 0; n < count; ++n) {
        const int64_t slots = (total + count - 1 - n) / count;
        const bool is_whole = slots >= weights_[stacks[n]].shapes.experts;
        placement_.homes[stacks[n]] = is_whole ? WeightHome() : WeightHome{Home::cached, slots};
      }
      return card_bytes() <= room_;
    };
    if (host_bytes > host_left_ || !fits(count)) {
      std::ranges::fill(placement_.homes, WeightHome());
      return false;
    }
    return fits(largest(count, most * count, fits));
  }

  /// Those that leave first cost the CPU least for each byte: a token reads one row of a table, and few experts.
  void move_to_cpu() {
    const auto turn = [&](size_t i) {
      const WeightInfo& weight = weights_[i];
      const bool is_table = weight.role.ends_with("_embd") && i != network_.head.index;
      const int kind = is_table ? 0 : is_routed(weight) ? 1 : is_feed_forward(weight) ? 2 : weight.layer >= 0 ? 3 : 4;
      return std::pair(kind, -static_cast<int64_t>(i));
    };
    std::vector<size_t> order(weights_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, turn);
    int64_t excess = card_bytes() - room_;
    for (auto i = order.begin(); excess > 0 && i != order.end(); ++i) {
      const bool is_copied = weights_[*i].bytes <= host_left_;
      placement_.homes[*i].home = is_copied ? Home::cpu : Home::file;
      host_left_ -= is_copied ? weights_[*i].bytes : 0;
      excess -= whole_bytes(*i);
    }
  }

  Device& device_;
  const Card& card_;
  const Network& network_;
  const Demand& demand_;
  std::vector<WeightInfo> weights_;
  int64_t untraced_floats_;
  int64_t free_;
  int64_t host_left_;
  int64_t room_ = 0;  // for weights
  Placement placement_;
};

/// " (of layers 20 to 31)"
std::string layers_text(const Placement& placement, const Network& network, Home home) {
  const std::vector<WeightInfo> weights = network.weights.list();
  std::vector<int64_t> layers;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (placement.homes[i].home == home && weights[i].layer >= 0) layers.push_back(weights[i].layer);
  }
  if (layers.empty()) return "";
  const auto [first, last] = std::ranges::minmax(layers);
  return first == last ? fmt::format(" (of layer {})", first) : fmt::format(" (of layers {} to {})", first, last);
}

}  // namespace

bool Placement::has(Home home) const { return std::ranges::count(homes, home, &WeightHome::home) > 0; }

void limit_gpu_memory(Device& device, int64_t bytes) {
  if (bytes < 0) fail(ErrorKind::invalid_argument, "the GPU's memory is limited to {} bytes, which is negative", bytes);
  if (Card* card = card_of(device); card != nullptr && bytes > 0) card->limit_memory(bytes);
}

Placement place_weights(Device& device, const Network& network, const Demand& demand) {
  const Card* card = card_of(device);
  const bool has_engine = !network.audio && (network.pooling || network.output == Output::logits);
  if (card == nullptr || device.memory().is_hosts || !has_engine) {
    return {.homes = std::vector<WeightHome>(network.weights.list().size())};
  }
  return Placer(device, *card, network, demand).place();
}

PlacedBytes placed_bytes(const Placement& placement, const Network& network) {
  PlacedBytes bytes{.device = network.weights.vector_bytes()};
  auto placed = placement.homes.begin();
  for (const WeightInfo& weight : network.weights.list()) {
    const auto [home, slots] = *placed++;
    (home == Home::device   ? bytes.device
     : home == Home::cached ? bytes.pinned
     : home == Home::cpu    ? bytes.cpu
                            : bytes.file) += weight.bytes;
    bytes.cached += weight.bytes / weight.shapes.experts * slots;
  }
  return bytes;
}

std::string describe(const Placement& placement, const Network& network, const Device& device) {
  const PlacedBytes bytes = placed_bytes(placement, network);
  std::string text = fmt::format("{} holds {} of weights", device.name(), memory_text(bytes.device));
  if (bytes.pinned > 0) {
    text += fmt::format(" and caches {} of the {} of experts in host memory", memory_text(bytes.cached),
                        memory_text(bytes.pinned));
  }
  if (bytes.cpu > 0) {
    text += fmt::format("; the CPU holds {}{}", memory_text(bytes.cpu), layers_text(placement, network, Home::cpu));
  }
  if (bytes.file > 0) {
    text += fmt::format("; the CPU reads {}{} from the file, for lack of host memory", memory_text(bytes.file),
                        layers_text(placement, network, Home::file));
  }
  return text;
}

}  // namespace bitmill
