#include "backends/cuda/nccl.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <mutex>
#include <thread>

#include "backends/cuda/context.h"
#include "base/error.h"

namespace bitmill::cuda {
namespace {

using namespace std::chrono_literals;

struct GroupId {
  std::array<char, 128> bytes;
};
constexpr int kFloat32 = 7;
constexpr int kSum = 0;

void* nccl_symbol(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) {
    fail(
        ErrorKind::device,
        "several GPUs need NCCL, and libnccl.so.2 cannot be loaded; install it, and put its folder in LD_LIBRARY_PATH");
  }
  return symbol;
}

struct Nccl {
  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(nccl_symbol(name));
  }

  void check(int result, const char* doing) const {
    if (result != 0)
      fail(ErrorKind::device, "NCCL failed to {}: {}; NCCL_DEBUG=WARN tells more", doing, error_text(result));
  }

  using AllReduce = int(const void*, void*, size_t, int, int, Handle, Handle);
  const char* (*error_text)(int) = find<const char*(int)>("ncclGetErrorString");
  int (*new_id)(GroupId*) = find<int(GroupId*)>("ncclGetUniqueId");
  int (*join)(Handle*, int, GroupId, int) = find<int(Handle*, int, GroupId, int)>("ncclCommInitRank");
  AllReduce* all_reduce = find<AllReduce>("ncclAllReduce");
  int (*later_error)(Handle, int*) = find<int(Handle, int*)>("ncclCommGetAsyncError");
  int (*abort)(Handle) = find<int(Handle)>("ncclCommAbort");
};

const Nccl& nccl() {
  static const Nccl functions;
  return functions;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(int ordinal, Handle stream, const GroupId& id, int rank, int ranks)
      : context_(ordinal), stream_(stream) {
    const Context::Scope scope(context_);
    nccl().check(nccl().join(&handle_, ranks, id, rank), "join the other ranks");
  }
  ~NcclCommunicator() override { NcclCommunicator::abort(); }

  void all_reduce(float* values, int64_t count) override {
    const std::scoped_lock lock(mutex_);
    if (aborted_) fail(ErrorKind::device, "the other ranks are gone");
    const Context::Scope scope(context_);
    nccl().check(nccl().all_reduce(values, values, count, kFloat32, kSum, handle_, stream_), "sum over the ranks");
  }

  void check() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    int result = 0;
    if (lock && !aborted_ && nccl().later_error(handle_, &result) == 0) nccl().check(result, "reach another rank");
  }

  // A call that keeps the lock is waiting for a rank that is gone, and aborting is what ends it.
  void abort() override {
    if (aborted_.exchange(true)) return;
    const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + 1s);
    const Context::Scope scope(context_);
    nccl().abort(handle_);
  }

 private:
  Context context_;
  Handle stream_;
  Handle handle_ = nullptr;
  std::timed_mutex mutex_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

std::string new_nccl_group() {
  GroupId id{};
  nccl().check(nccl().new_id(&id), "start a group");
  return {id.bytes.begin(), id.bytes.end()};
}

// Joining cannot be interrupted, so it gets a thread that can be left behind.
std::unique_ptr<Communicator> join_nccl_group(int ordinal, Handle stream, const GroupPlace& place) {
  GroupId id{};
  if (place.group.size() != id.bytes.size()) fail(ErrorKind::device, "rank 0 has not started an NCCL group");
  place.group.copy(id.bytes.data(), id.bytes.size());
  std::packaged_task<std::unique_ptr<Communicator>()> join([=, rank = place.rank, ranks = place.ranks] {
    return std::make_unique<NcclCommunicator>(ordinal, stream, id, rank, ranks);
  });
  auto joined = join.get_future();
  std::thread(std::move(join)).detach();
  while (joined.wait_for(100ms) != std::future_status::ready) place.check_others();
  return joined.get();
}

}  // namespace bitmill::cuda
