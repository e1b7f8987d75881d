// The part of the CUDA driver's interface that is used here, declared by hand so that building needs no toolkit.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace bitmill::cuda {

using Status = int;
using Handle = void*;  // of a context, stream, event, module, function, graph or pool

constexpr Status kOutOfMemory = 2;
constexpr Status kNotReady = 600;

enum class DeviceAttribute : int32_t {
  sm_count = 16,
  is_integrated = 18,
  major_version = 75,
  minor_version = 76,
  shared_bytes_per_block = 97,
  has_memory_pools = 115,
};
enum class FunctionAttribute : int32_t { dynamic_shared_bytes = 8, shared_percentage = 9 };
enum class PointerAttribute : int32_t { memory_type = 2, is_managed = 8, ordinal = 9 };
enum class MemoryType : uint32_t { unknown = 0, host = 1, device = 2 };
enum class JitOption : int32_t { error_log = 5, error_log_bytes = 6 };
enum class PoolAttribute : int32_t { bytes_to_keep = 4 };
enum class CaptureMode : int32_t { relaxed = 2 };
enum class StreamFlags : uint32_t { non_blocking = 1 };
enum class PinFlags : uint32_t { portable_and_mapped = 3 };
enum class EventFlags : uint32_t { no_timing = 2 };

/// The attribute that lets a kernel start before the previous one has ended.
struct DependentLaunch {
  int32_t id = 6;
  alignas(8) std::array<int32_t, 16> value{1};
};

struct LaunchConfig {
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t shared_bytes;
  Handle stream;
  const DependentLaunch* attributes;
  uint32_t attribute_count;
};

struct PoolProperties {
  int32_t pinned = 1;
  int32_t handle_types = 0;
  int32_t on_device = 1;
  int32_t ordinal = 0;
  void* security = nullptr;
  std::array<uint8_t, 64> reserved{};
};

/// Throws an error with the driver's own words unless `status` is success.
void check(Status status, std::string_view doing);

/// Null if there is no driver.
void* driver_library();
/// Null if the driver lacks it.
void* find_symbol(const char* name);

/// Calling it throws on failure. A destructor, which can do nothing about one, uses `attempt`.
template <class... Args>
class Function {
 public:
  Function(const char* name) : name_(name), attempt_(reinterpret_cast<Status (*)(Args...)>(find_symbol(name))) {}

  void operator()(Args... args) const { check(attempt(args...), name_); }
  Status attempt(Args... args) const {  // NOLINT(modernize-use-nodiscard)
    constexpr Status kNeedsNewerDriver = 36;
    return attempt_ != nullptr ? attempt_(args...) : kNeedsNewerDriver;
  }

 private:
  const char* name_;
  Status (*attempt_)(Args...);
};

// Device addresses are 64-bit integers in the driver's header, and are passed exactly as pointers are.
struct Driver {
  Function<uint32_t> init = "cuInit";
  Function<int*> version = "cuDriverGetVersion";
  Function<Status, const char**> error_text = "cuGetErrorString";

  Function<int*> device_count = "cuDeviceGetCount";
  Function<int*, int> device = "cuDeviceGet";
  Function<char*, int, int> device_name = "cuDeviceGetName";
  Function<int*, DeviceAttribute, int> device_attribute = "cuDeviceGetAttribute";
  Function<Handle*, int> retain_context = "cuDevicePrimaryCtxRetain";
  Function<int> release_context = "cuDevicePrimaryCtxRelease_v2";
  Function<Handle> push_context = "cuCtxPushCurrent_v2";
  Function<Handle*> pop_context = "cuCtxPopCurrent_v2";

  Function<size_t*, size_t*> memory_info = "cuMemGetInfo_v2";
  Function<void**, size_t> allocate = "cuMemAlloc_v2";
  Function<void*> free = "cuMemFree_v2";
  Function<void**, size_t> allocate_pinned = "cuMemAllocHost_v2";
  Function<void*> free_pinned = "cuMemFreeHost";
  Function<void*, size_t, PinFlags> pin = "cuMemHostRegister_v2";
  Function<void*> unpin = "cuMemHostUnregister";
  Function<void**, void*, uint32_t> address_on_device = "cuMemHostGetDevicePointer_v2";
  Function<Handle*, const PoolProperties*> create_pool = "cuMemPoolCreate";
  Function<Handle, PoolAttribute, const uint64_t*> set_pool_attribute = "cuMemPoolSetAttribute";
  Function<Handle, size_t> trim_pool = "cuMemPoolTrimTo";
  Function<Handle> destroy_pool = "cuMemPoolDestroy";
  Function<void**, size_t, Handle, Handle> allocate_queued = "cuMemAllocFromPoolAsync";
  Function<void*, Handle> free_queued = "cuMemFreeAsync";
  Function<uint32_t, const PointerAttribute*, void* const*, const void*> pointer_attributes = "cuPointerGetAttributes";
  Function<void*, uint8_t, size_t, Handle> fill = "cuMemsetD8Async";
  Function<void*, const void*, size_t, Handle> copy_to_device = "cuMemcpyHtoDAsync_v2";
  Function<void*, const void*, size_t, Handle> copy_to_host = "cuMemcpyDtoHAsync_v2";
  Function<void*, const void*, size_t, Handle> copy_on_device = "cuMemcpyDtoDAsync_v2";

  Function<Handle*, StreamFlags> create_stream = "cuStreamCreate";
  Function<Handle> await_stream = "cuStreamSynchronize";
  Function<Handle, Handle, uint32_t> make_stream_await = "cuStreamWaitEvent";
  Function<Handle> destroy_stream = "cuStreamDestroy_v2";
  Function<Handle*, EventFlags> create_event = "cuEventCreate";
  Function<Handle, Handle> record_event = "cuEventRecord";
  Function<Handle> query_event = "cuEventQuery";
  Function<Handle> await_event = "cuEventSynchronize";
  Function<Handle> destroy_event = "cuEventDestroy_v2";

  Function<Handle*, const void*, uint32_t, const JitOption*, void**> load_module = "cuModuleLoadDataEx";
  Function<Handle> unload_module = "cuModuleUnload";
  Function<Handle*, Handle, const char*> find_function = "cuModuleGetFunction";
  Function<Handle, FunctionAttribute, int> set_function_attribute = "cuFuncSetAttribute";
  Function<const LaunchConfig*, Handle, const void**, void**> launch = "cuLaunchKernelEx";

  Function<CaptureMode*> exchange_capture_mode = "cuThreadExchangeStreamCaptureMode";
  Function<Handle, int32_t*> capture_status = "cuStreamIsCapturing";
  Function<Handle, CaptureMode> begin_capture = "cuStreamBeginCapture_v2";
  Function<Handle, Handle*> end_capture = "cuStreamEndCapture";
  Function<Handle> destroy_graph = "cuGraphDestroy";
  Function<Handle*, Handle, uint64_t> instantiate = "cuGraphInstantiateWithFlags";
  Function<Handle, Handle> launch_graph = "cuGraphLaunch";
  Function<Handle> destroy_instance = "cuGraphExecDestroy";
};

/// Opens the driver's library on first use, and throws if there is none.
const Driver& driver();

}  // namespace bitmill::cuda
