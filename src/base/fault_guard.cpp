#include "base/fault_guard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <utility>

namespace bitmill {

/// Slots are reused and never freed, so that the handler can walk them without a lock.
struct FaultGuard::Slot {
  std::atomic<uint64_t> version = 0;  // odd while the slot is in use
  std::atomic<uintptr_t> begin = 0;
  std::atomic<uintptr_t> end = 0;
  std::atomic<bool> tripped = false;
  Slot* next = nullptr;
  Slot* next_free = nullptr;
};

namespace {

using Slot = FaultGuard::Slot;

std::atomic<Slot*> all_slots = nullptr;
uintptr_t page_bytes = 0;
struct sigaction earlier{};

std::mutex mutex;  // for what follows, and for writing the above
Slot* free_slots = nullptr;
int64_t guards = 0;
bool installed = false;

/// Whether `address` lay in a guarded mapping, which now has zeros from there on.
bool patch(uintptr_t address) {
  for (Slot* slot = all_slots; slot != nullptr; slot = slot->next) {
    const uint64_t version = slot->version;
    const uintptr_t begin = slot->begin;
    const uintptr_t end = slot->end;
    if (version % 2 == 0 || address < begin || address >= end || slot->version != version) continue;
    slot->tripped = true;
    const uintptr_t first = address / page_bytes * page_bytes;
    return mmap(reinterpret_cast<void*>(first), end - first, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                0) != MAP_FAILED;
  }
  return false;
}

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  const int saved = errno;
  const bool is_fault = info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR || info->si_code == BUS_ADRALN;
  const bool patched = is_fault && patch(reinterpret_cast<uintptr_t>(info->si_addr));
  errno = saved;
  if (patched || (earlier.sa_handler == SIG_IGN && !is_fault)) return;
  if (!is_function(earlier)) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  } else if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
}

struct sigaction current_action() {
  struct sigaction action{};
  sigaction(SIGBUS, nullptr, &action);
  return action;
}

void install() {
  // A handler of the host's that lies over ours may call it. Going over that one again would make a loop.
  const struct sigaction current = current_action();
  if (installed && is_function(current)) return;
  earlier = current;
  page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  struct sigaction ours{};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;  // Go's runtime demands the second of every handler
  sigemptyset(&ours.sa_mask);
  installed = sigaction(SIGBUS, &ours, nullptr) == 0;
}

void uninstall() {
  if (current_action().sa_sigaction == on_bus_error) installed = sigaction(SIGBUS, &earlier, nullptr) != 0;
}

}  // namespace

FaultGuard::FaultGuard(std::span<const std::byte> mapping) {
  const std::scoped_lock lock(mutex);
  if (free_slots == nullptr) all_slots = free_slots = new Slot{.next = all_slots};
  slot_ = std::exchange(free_slots, free_slots->next_free);
  ++guards;
  install();
  slot_->tripped = false;
  slot_->begin = reinterpret_cast<uintptr_t>(mapping.data());
  slot_->end = slot_->begin + mapping.size();
  ++slot_->version;
}

FaultGuard::~FaultGuard() {
  const std::scoped_lock lock(mutex);
  ++slot_->version;
  slot_->next_free = std::exchange(free_slots, slot_);
  if (--guards == 0) uninstall();
}

bool FaultGuard::tripped() const { return slot_->tripped; }

}  // namespace bitmill
