#include "backends/gpu/expert_cache.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <optional>
#include <utility>

#include "backends/gpu/miss_worker.h"
#include "backends/gpu/prepare.h"
#include "base/error.h"
#include "gpu/kernels/experts/cache.h"
#include "gpu/kernels/lower.h"
#include "gpu/kernels/tiles/row_scales.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace bitmill::gpu {
namespace {

constexpr int64_t kJobsAt = 16;
constexpr int64_t kSlotIdsAt = 256;
static_assert(kJobsAt + Handoff::kJobBytes <= kSlotIdsAt);
constexpr int64_t kSlotMixAt = kSlotIdsAt + 4 * kMostCachedExperts;
constexpr int64_t kListsAt = kSlotMixAt + 4 * kMostCachedExperts;
constexpr int64_t kWordBytes = kListsAt + 2 * CopyList::kBytes;

// With this many pairs for each expert, copying the few that were not chosen costs less than waiting for the router.
constexpr int64_t kPairsToChooseAll = 16;
// These fill the link, and leave most SMs to the kernels that run meanwhile.
constexpr int64_t kBlocksBeside = 32;

/// Calls `visit(address, bytes)` for each array that the segments have `bytes` of for each expert.
template <class Visit>
void for_each_array(std::vector<Segment>& segments, const Visit& visit) {
  for (Segment& segment : segments) {
    visit(segment.matrix.streams[0], segment.tiles ? segment.expert_tile_bytes() : segment.matrix.bytes());
    if (segment.row_scales != nullptr) visit(segment.row_scales, segment.row_tiles() * kRowScaleBytes);
  }
}

int64_t place_bytes(int64_t bytes) { return round_up(bytes, 256); }

class CachedWeights final : public Weights {
 public:
  CachedWeights(const GpuWeights& whole, int64_t slots, std::byte* counts, Runtime& runtime)
      : Weights(whole.device(), whole.shape()), segments_(whole.segments()) {
    const int64_t experts = shape().experts;
    for_each_array(segments_, [&](const std::byte*& address, int64_t bytes) {
      std::byte* on_host = memory_.emplace_back(runtime.allocate_pinned(experts * bytes)).get();
      runtime.download(on_host, std::exchange(address, on_host), experts * bytes);
      arrays_.push_back({bytes, on_host});
    });
    table_ = {.experts = experts, .slots = slots, .counts = counts};
  }

  /// With the first experts, by the kernels that pull misses. Returns the speed of those, in bytes a second.
  double fill_slots(Launcher& launcher) {
    Runtime& runtime = launcher.runtime();
    std::vector<uint32_t> words(2 * table_.slots);
    std::iota(words.begin(), words.begin() + table_.slots, 0);
    table_.held = memory_.emplace_back(runtime.allocate(4 * std::ssize(words))).get();
    table_.ages = table_.held + 4 * table_.slots;
    runtime.upload(table_.held, words.data(), 4 * std::ssize(words));

    for (size_t i = 0; i < words.size(); ++i) words[i] = i / 2;  // each expert to the slot of its number
    const Buffer list = runtime.allocate_queued(4 * std::ssize(words), {});
    runtime.upload(list.get(), words.data(), 4 * std::ssize(words));
    Plan plan = launcher.new_plan();
    int64_t bytes = 0;
    for (ExpertArray& array : arrays_) {
      array.in_slots = memory_.emplace_back(runtime.allocate(table_.slots * array.bytes)).get();
      lower_copies(table_, {list.get(), table_.slots}, array, array.in_slots, runtime.target().sm_count, plan);
      bytes += table_.slots * array.bytes;
    }
    launcher.load(plan);
    runtime.synchronize({});
    const auto start = std::chrono::steady_clock::now();
    launcher.run(plan, {});
    runtime.synchronize({});
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return static_cast<double>(bytes) / std::max(taken.count(), 1e-9);
  }

  /// If the CPU can read the tiles.
  void offer_to(MissWorker& worker) {
    const Segment& segment = segments_[0];
    if (segments_.size() == 1 && segment.tiles && HostTiles::supports(*segment.tiles))
      host_stack_ = worker.adopt(segment);
  }

  [[nodiscard]] const std::optional<HostStack>& host_stack() const { return host_stack_; }
  [[nodiscard]] const SlotTable& table() const { return table_; }
  [[nodiscard]] const std::vector<ExpertArray>& arrays() const { return arrays_; }

  /// Where each array is: in the slots, or as a whole stack in `room`.
  [[nodiscard]] std::vector<std::byte*> places(std::byte* room) const {
    std::vector<std::byte*> all;
    int64_t offset = 0;
    for (const ExpertArray& array : arrays_) {
      all.push_back(room != nullptr ? room + offset : array.in_slots);
      offset += place_bytes(table_.experts * array.bytes);
    }
    return all;
  }

  [[nodiscard]] int64_t stack_bytes() const {
    int64_t bytes = 0;
    for (const ExpertArray& array : arrays_) bytes += place_bytes(table_.experts * array.bytes);
    return bytes;
  }

  /// What a matmul reads at `places(room)`.
  [[nodiscard]] GpuWeights view(std::byte* room) const {
    WeightShape seen = shape();
    if (room == nullptr) seen.experts = table_.slots;
    std::vector<Segment> segments = segments_;
    for (Segment& segment : segments) segment.experts = seen.experts;
    const std::vector<std::byte*> all = places(room);
    auto next = all.begin();
    for_each_array(segments, [&](const std::byte*& address, int64_t /*bytes*/) { address = *next++; });
    return {device(), seen, std::move(segments)};
  }

 private:
  std::vector<Segment> segments_;  // on the host
  std::vector<ExpertArray> arrays_;
  SlotTable table_;
  std::optional<HostStack> host_stack_;
  std::vector<Buffer> memory_;  // last, since freeing it waits for the queued work
};

/// A matmul with cached weights.
struct Use {
  size_t index;
  Matmul op;
  const CachedWeights* weights;

  [[nodiscard]] int64_t pairs() const { return op.expert_ids.rows * op.expert_ids.cols; }
  [[nodiscard]] bool chooses_all() const { return pairs() >= kPairsToChooseAll * weights->table().experts; }
};

std::vector<Use> find_uses(std::span<const Op> ops, const Device& device) {
  std::vector<Use> uses;
  for (size_t i = 0; i < ops.size(); ++i) {
    Op op = ops[i];
    const OperandList operands = operands_of(op, device);
    for (const WeightView* view : operands.weights) {
      const auto* weights = dynamic_cast<const CachedWeights*>(view->weights);
      if (weights == nullptr) continue;
      const auto* matmul = std::get_if<Matmul>(&op);
      if (matmul == nullptr || !matmul->expert_ids || view != &matmul->w) {
        fail(ErrorKind::unsupported, "{}: experts in the host's memory serve only a matmul with expert ids",
             operands.op);
      }
      uses.push_back({i, *matmul, weights});
    }
  }
  return uses;
}

}  // namespace

// A matmul takes its weights for constant and fetches them early, so no copy shares a chain with one.
class ExpertCache::Lowering {
 public:
  Lowering(const ExpertCache& cache, Plan& plan, Starts& starts) : cache_(cache), plan_(plan), starts_(starts) {}

  void lower(std::span<const Op> ops, std::span<const Use> uses) {
    gpu::lower(ops.first(uses[0].index), plan_);
    bool is_on_its_way = false;
    for (size_t n = 0; n < uses.size(); ++n) {
      const Use* next = n + 1 < uses.size() ? &uses[n + 1] : nullptr;
      std::vector<Op> piece(ops.begin() + uses[n].index, next != nullptr ? ops.begin() + next->index : ops.end());
      auto& matmul = std::get<Matmul>(piece[0]);
      plan_.begin_op(nullptr);
      const bool in_slots = uses[n].pairs() <= uses[n].weights->table().slots;
      const Handoff handoff = in_slots ? handoff_for(uses[n]) : Handoff();
      if (in_slots) bring_to_slots(uses[n], handoff, matmul, room(n));
      if (!in_slots && !is_on_its_way) bring_stack(uses[n], n, Start::after_all);
      is_on_its_way = next != nullptr && uses[n].chooses_all() && next->chooses_all();
      if (is_on_its_way) {
        bring_stack(*next, n + 1, Start::beside);
      } else {
        start_next(Start::after_all);
      }
      const GpuWeights view = uses[n].weights->view(in_slots ? nullptr : room(n));
      matmul.w = {&view};
      if (!handoff) {
        gpu::lower(piece, plan_);
        continue;
      }
      gpu::lower(std::span(piece).first(1), plan_);
      plan_.begin_op(nullptr);
      lower_collect(uses[n].op, uses[n].weights->host_stack()->segment, handoff, plan_);
      gpu::lower(std::span(piece).subspan(1), plan_);
    }
  }

 private:
  [[nodiscard]] std::byte* room(size_t turn) const { return cache_.rooms_[cache_.rooms_.size() - 1 - turn % 2].get(); }
  [[nodiscard]] std::byte* list(size_t turn) const {
    return cache_.words_.get() + kListsAt + turn % 2 * CopyList::kBytes;
  }
  void start_next(Start start) { starts_[plan_.launches().size()] = start; }

  void copy(const CachedWeights& weights, const CopyList& copies, std::byte* to, Start start) {
    const int64_t sm_count = plan_.target().sm_count;
    const std::vector<std::byte*> places = weights.places(to);
    for (size_t i = 0; i < places.size(); ++i) {
      start_next(start);
      lower_copies(weights.table(), copies, weights.arrays()[i], places[i],
                   start == Start::beside ? std::min(sm_count, kBlocksBeside) : sm_count, plan_);
    }
  }

  void bring_stack(const Use& use, size_t turn, Start start) {
    start_next(start);
    const Tensor ids = start == Start::beside || use.chooses_all() ? Tensor() : use.op.expert_ids;
    copy(*use.weights, lower_list_stack(use.weights->table(), ids, list(turn), plan_), room(turn), start);
  }

  [[nodiscard]] Handoff handoff_for(const Use& use) const {
    const std::optional<HostStack>& stack = use.weights->host_stack();
    if (!stack || !can_hand_off(use.op, stack->segment)) return {};
    const Tensor& mix = use.op.expert_mix;
    std::byte* words = cache_.words_.get();
    return {cache_.worker_->mailbox(), stack->kind->share(), words + kJobsAt,
            mix ? Tensor{words + kSlotMixAt, DType::f32, mix.rows, mix.cols} : Tensor()};
  }

  /// `op` then goes by slots, and has its rows for each expert gathered into `spare`.
  void bring_to_slots(const Use& use, const Handoff& handoff, Matmul& op, std::byte* spare) {
    const SlotTable& table = use.weights->table();
    const Tensor slot_ids{cache_.words_.get() + kSlotIdsAt, DType::i32, op.expert_ids.rows, op.expert_ids.cols};
    const CopyList copies = lower_lookup(table, op, slot_ids, handoff, list(0), plan_);
    if (handoff) lower_post(op, handoff, &*use.weights->host_stack(), plan_);
    copy(*use.weights, copies, nullptr, Start::after_all);
    if (handoff.mix) op.expert_mix = handoff.mix;
    op.expert_ids = slot_ids;
    for (Tensor* bias : {&op.bias, &op.up_bias}) {
      if (!*bias) continue;
      const Tensor by_slot{spare, bias->dtype, table.slots, bias->cols};
      gpu::lower(GatherRows{.x = *bias, .ids = {table.held, DType::i32, 1, table.slots}, .y = by_slot}, plan_);
      spare += place_bytes(by_slot.rows * by_slot.cols * size_of(by_slot.dtype));
      *bias = by_slot;
    }
  }

  const ExpertCache& cache_;
  Plan& plan_;
  Starts& starts_;
};

ExpertCache::ExpertCache(const Device& device, Launcher& launcher) : device_(device), launcher_(launcher) {}
ExpertCache::~ExpertCache() = default;

void ExpertCache::share_misses(int threads, std::optional<float> share) {
  const std::scoped_lock lock(mutex_);
  if (!worker_) worker_ = std::make_unique<MissWorker>(launcher_.runtime(), threads, share);
}

// One at a time, since each is whole on the card while it is repacked.
std::unique_ptr<Weights> ExpertCache::prepare(const WeightSource& source, int64_t slots) {
  if (slots < 1 || slots > source.experts || source.experts > kMostCachedExperts) {
    fail(ErrorKind::invalid_argument, "cannot cache {} of {} experts; a stack may have up to {}", slots, source.experts,
         kMostCachedExperts);
  }
  Runtime& runtime = launcher_.runtime();
  const std::scoped_lock lock(mutex_);
  if (!words_) {
    words_ = runtime.allocate(kWordBytes);
    runtime.fill_zero(words_.get(), kWordBytes, {});
  }
  auto whole = prepare_weights(device_, launcher_, source);
  auto cached = std::make_unique<CachedWeights>(static_cast<const GpuWeights&>(*whole), slots, words_.get(), runtime);
  whole.reset();
  const double link_speed = cached->fill_slots(launcher_);
  if (worker_) {
    worker_->note_link_speed(link_speed);
    cached->offer_to(*worker_);
  }
  stack_bytes_ = std::max(stack_bytes_, cached->stack_bytes());
  return cached;
}

int64_t ExpertCache::bytes_yet_to_take() const {
  const std::scoped_lock lock(mutex_);
  return room_bytes_ < stack_bytes_ ? 2 * launcher_.runtime().allocation_bytes(stack_bytes_) : 0;
}

ExpertCounts ExpertCache::counts() {
  const std::scoped_lock lock(mutex_);
  ExpertCounts counts;
  if (words_) launcher_.runtime().download(&counts, words_.get(), sizeof counts);
  return counts;
}

void ExpertCache::lower(std::span<const Op> ops, Plan& plan, Starts& starts) {
  std::unique_lock lock(mutex_);
  const std::vector<Use> uses = stack_bytes_ > 0 ? find_uses(ops, device_) : std::vector<Use>();
  if (uses.empty()) {
    lock.unlock();
    return gpu::lower(ops, plan);
  }
  if (room_bytes_ < stack_bytes_) {
    for (int i = 0; i < 2; ++i) rooms_.push_back(launcher_.runtime().allocate(stack_bytes_));
    room_bytes_ = stack_bytes_;
  }
  Lowering(*this, plan, starts).lower(ops, uses);
}

}  // namespace bitmill::gpu
