#include "backends/gpu/launcher.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "gpu/kernels/weights/context.h"

namespace bitmill::gpu {
namespace {

class ProgramWithMemory final : public Program {
 public:
  ProgramWithMemory(std::shared_ptr<std::byte> scratch, std::shared_ptr<std::byte> counters,
                    std::unique_ptr<Program> program)
      : scratch_(std::move(scratch)), counters_(std::move(counters)), program_(std::move(program)) {}
  void run() override { program_->run(); }

 private:
  std::shared_ptr<std::byte> scratch_;
  std::shared_ptr<std::byte> counters_;
  std::unique_ptr<Program> program_;
};

}  // namespace

Launcher::Launcher(Runtime& runtime) : runtime_(runtime), fault_(runtime.allocate_host_visible(4)) {}

void Launcher::provide_codebooks(const WeightSource& source) {
  const auto has_codebook = [](const Matrix& part) { return part.format->code.codebook != nullptr; };
  if (std::ranges::none_of(source.parts, has_codebook)) return;
  std::call_once(codebooks_provided_, [&] {
    const std::span<const std::byte> bytes = std::as_bytes(all_codebook_entries());
    codebooks_ = runtime_.allocate(std::ssize(bytes));
    runtime_.upload(codebooks_.get(), bytes.data(), std::ssize(bytes));
    runtime_.synchronize({});  // a caller's stream does not wait for the device's own
  });
}

void Launcher::check_fault() {
  // Not std::atomic_ref, which libc++ lacks before version 19.
  if (__atomic_exchange_n(reinterpret_cast<uint32_t*>(fault_.get()), 0, __ATOMIC_SEQ_CST) != 0) {
    fail(ErrorKind::invalid_argument, "a token, row or expert id was out of range on {}", runtime_.name());
  }
}

std::vector<const Launcher::Entry*> Launcher::load_kernels(const Plan& plan) {
  std::vector<const Entry*> entries;
  std::map<Slot*, const Recipe*> missing;
  {
    const std::scoped_lock lock(mutex_);
    for (const PlannedLaunch& launch : plan.launches()) {
      Slot& slot = kernels_[launch.recipe];
      if (!slot.ready) missing.emplace(&slot, launch.recipe.get());
      entries.push_back(&slot.entry);
    }
  }
  if (missing.empty()) return entries;
  const std::vector<std::pair<Slot*, const Recipe*>> work(missing.begin(), missing.end());
  parallel_for(std::ssize(work), [&](int64_t i) {
    Slot& slot = *work[i].first;
    const std::scoped_lock lock(slot.loading);
    if (slot.ready) return;
    const ir::Kernel kernel = work[i].second->generate(runtime_.target());
    slot.entry = {runtime_.load(kernel), kernel.parameters};
    slot.ready = true;
  });
  return entries;
}

std::vector<Launch> Launcher::bind(const Plan& plan, const Starts& starts, const std::byte* scratch,
                                   const std::byte* counters) {
  std::vector<Launch> launches;
  for (const Entry* entry : load_kernels(plan)) {
    const PlannedLaunch& planned = plan.launches()[launches.size()];
    Launch launch{entry->loaded.get(), {static_cast<uint32_t>(planned.grid.x), static_cast<uint32_t>(planned.grid.y)}};
    launch.args.reserve(entry->parameters.size());
    for (const ir::Parameter& parameter : entry->parameters) {
      launch.args.push_back(parameter.name == kCodebooksArgument
                                ? std::bit_cast<uint64_t>(codebooks_.get())
                                : Plan::relocate(planned.args.at(parameter.name), scratch, counters));
    }
    launches.push_back(std::move(launch));
  }
  for (const auto& [index, start] : starts) launches.at(index).start = start;
  return launches;
}

void Launcher::run(const Plan& plan, Stream stream, const Starts& starts) {
  const auto allocate = [&](int64_t bytes) { return bytes > 0 ? runtime_.allocate_queued(bytes, stream) : Buffer(); };
  const Buffer scratch = allocate(plan.scratch_bytes());
  const Buffer counters = allocate(plan.counter_bytes());
  if (counters) runtime_.fill_zero(counters.get(), plan.counter_bytes(), stream);
  runtime_.launch(bind(plan, starts, scratch.get(), counters.get()), stream);
}

std::shared_ptr<std::byte> Launcher::reserve(Arena& arena, int64_t bytes, bool zeroed) {
  const std::scoped_lock lock(mutex_);
  if (bytes > arena.bytes) {
    const int64_t size = std::max(bytes, arena.bytes * 3 / 2);  // so that the abandoned ones add up to little
    arena = {runtime_.allocate(size), size};
    if (zeroed) runtime_.fill_zero(arena.memory.get(), size, {});
  }
  return arena.memory;
}

std::unique_ptr<Program> Launcher::record(const Plan& plan, const Starts& starts) {
  auto scratch = reserve(scratch_, plan.scratch_bytes(), false);
  auto counters = reserve(counters_, plan.counter_bytes(), true);
  auto program = runtime_.record(bind(plan, starts, scratch.get(), counters.get()));
  return std::make_unique<ProgramWithMemory>(std::move(scratch), std::move(counters), std::move(program));
}

}  // namespace bitmill::gpu
