// An op travels as its bytes, with the offsets of its addresses and weights, which the receiver replaces by its own.
#include "shards/shard.h"

#include <bit>
#include <utility>

#include "ops/operands.h"

namespace bitmill::shards {
namespace {

enum class Part : uint8_t { op, address, weights, end_of_op, sum };

[[noreturn]] void fail_out_of_step(const char* what) {
  fail(ErrorKind::device, "rank 0 has named {} that is not here", what);
}

}  // namespace

void put_steps(Message& message, RankSteps steps, const Device& device) {
  for (auto& step : steps) {
    Op* op = std::get_if<Op>(&step);
    if (op == nullptr) {
      message.put(Part::sum).put(std::get<AllReduce>(step));
      continue;
    }
    const auto put_field = [&](Part part, const void* field) -> Message& {
      return message.put(part).put<uint64_t>(static_cast<const char*>(field) - reinterpret_cast<const char*>(op));
    };
    const OperandList operands = operands_of(*op, device);
    message.put(Part::op).put(*op);
    for (const OperandList::View& view : operands.tensors) put_field(Part::address, &view.tensor->data);
    for (void* const* cache : operands.caches) put_field(Part::address, cache);
    for (const WeightView* view : operands.weights) {
      put_field(Part::weights, &view->weights).put(static_cast<const RankWeights*>(view->weights)->id);
    }
    message.put(Part::end_of_op);
  }
}

void Shard::add_weights(uint64_t id, std::unique_ptr<Weights> weights) {
  const std::scoped_lock lock(mutex_);
  weights_[id] = std::move(weights);
}

void Shard::drop_weights(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto dropped = weights_.extract(id);
  lock.unlock();  // since freeing them waits for the device
}

std::byte* Shard::own_address(const void* address, int64_t bytes) const {
  if (rank_ == 0) return static_cast<std::byte*>(const_cast<void*>(address));
  const auto wanted = std::bit_cast<uintptr_t>(address);
  const auto after = mirrors_.upper_bound(wanted);
  if (after == mirrors_.begin()) fail_out_of_step("an address");
  const auto& [first, mirror] = *std::prev(after);
  if (bytes < 0 || bytes > mirror.bytes || wanted - first > static_cast<uint64_t>(mirror.bytes - bytes))
    fail_out_of_step("an address");
  return mirror.memory.get() + (wanted - first);
}

Op Shard::take_op(Message& message) const {
  auto op = message.take<Op>();
  if (op.index() >= std::variant_size_v<Op::variant>) fail_out_of_step("an op");
  for (auto part = message.take<Part>(); part != Part::end_of_op; part = message.take<Part>()) {
    const auto offset = message.take<uint64_t>();
    if (offset > sizeof op - sizeof(void*)) fail_out_of_step("an operand");
    char* field = reinterpret_cast<char*>(&op) + offset;
    const void* value = nullptr;
    std::memcpy(&value, field, sizeof value);
    if (part == Part::address) {
      value = own_address(value);
    } else {
      const std::scoped_lock lock(mutex_);
      const auto found = weights_.find(message.take<uint64_t>());
      if (found == weights_.end()) fail_out_of_step("a weight");
      value = found->second.get();
    }
    std::memcpy(field, &value, sizeof value);
  }
  return op;
}

std::vector<Shard::Stage> Shard::take_stages(Message& message) const {
  std::vector<Stage> stages(1);
  while (!message.is_read()) {
    if (message.take<Part>() == Part::op) {
      stages.back().ops.push_back(take_op(message));
      continue;
    }
    const auto [values, count] = message.take<AllReduce>();
    if (count > 0)
      stages.back().sum = {reinterpret_cast<float*>(own_address(values, count * size_of(DType::f32))), count};
    stages.emplace_back();
  }
  return stages;
}

void Shard::run(const std::vector<Stage>& stages) {
  for (const auto& [ops, program, sum] : stages) {
    if (program) program->run();
    if (!ops.empty()) device_.run(ops, {});
    card_->end_stage(sum.values, sum.count);
  }
}

void Shard::apply(Message message) {
  if (message.topic() == Topic::run) return run(take_stages(message));
  const auto id = message.take<uint64_t>();
  if (message.topic() == Topic::compile) {
    std::vector<Stage> stages = take_stages(message);
    for (Stage& stage : stages) {
      if (!stage.ops.empty()) stage.program = device_.compile(std::exchange(stage.ops, {}));
    }
    programs_[id] = std::move(stages);
  } else if (!programs_.contains(id)) {
    fail_out_of_step("a program");
  } else if (message.topic() == Topic::run_program) {
    run(programs_[id]);
  } else {
    programs_.erase(id);
  }
}

void Shard::serve(Link& link) {
  for (Message message = link.receive(); message.topic() != Topic::goodbye; message = link.receive()) {
    switch (message.topic()) {
      case Topic::allocate: {
        const auto first = message.take<uintptr_t>();
        const auto bytes = message.take<int64_t>();
        mirrors_[first] = {device_.allocate(bytes), bytes};
        break;
      }
      case Topic::free: mirrors_.erase(message.take<uintptr_t>()); break;
      case Topic::upload: {
        const auto* to = message.take<const void*>();
        const std::string_view bytes = message.take_text();
        device_.upload(own_address(to, std::ssize(bytes)), bytes.data(), static_cast<int64_t>(bytes.size()));
        break;
      }
      case Topic::copy: {
        const auto* to = message.take<const void*>();
        const auto* from = message.take<const void*>();
        const auto bytes = message.take<int64_t>();
        device_.copy(own_address(to, bytes), own_address(from, bytes), bytes);
        break;
      }
      case Topic::synchronize:
        device_.synchronize({});
        link.send(Message(Topic::synchronize).put(device_.memory()));
        break;
      default: apply(std::move(message));
    }
  }
}

}  // namespace bitmill::shards
