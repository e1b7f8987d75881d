// MTLDevice, with its buffers, libraries and pipelines.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "metal/stand_in/resources.h"

namespace stand_in {
namespace {

constexpr uint64_t kWorkingSetBytes = uint64_t{4} << 30;
constexpr uint64_t kLongestBuffer = uint64_t{2} << 30;

std::atomic<uint64_t> allocated_bytes = 0;
std::atomic<uint64_t> next_gpu_address = uint64_t{1} << 60;

struct CompileOptions final : Object {
  Reply receive(Message& message) override {
    if (message == "setFastMathEnabled:") {
      fast_math = message.byte() != 0;
    } else if (message == "setLanguageVersion:") {
      language = message.number();
    } else {
      return Object::receive(message);
    }
    return {};
  }

  bool fast_math = true;
  uint64_t language = 0;
};

struct Function final : Object {
  explicit Function(Compiled initial) : compiled(std::move(initial)) {}
  Compiled compiled;
};

struct Library final : Object {
  explicit Library(Compiled initial) : compiled(std::move(initial)) {}
  Reply receive(Message& message) override {
    if (message != "newFunctionWithName:") return Object::receive(message);
    return message.object<String>().text == compiled.name ? new Function(compiled) : nullptr;
  }

  Compiled compiled;
};

struct PipelineDescriptor final : Object {
  Reply receive(Message& message) override {
    if (message == "setComputeFunction:") {
      function = message.object<Function>().compiled;
    } else if (message == "setMaxTotalThreadsPerThreadgroup:") {
      most_threads = message.number();
    } else {
      return Object::receive(message);
    }
    return {};
  }

  Compiled function;
  uint64_t most_threads = 384;  // unless asked for more, a kernel with many registers gets no more
};

void plant_fault(std::string& source) {
  constexpr std::array<std::array<std::string_view, 3>, 4> kEdits{{
      {"wrong_space", "reinterpret_cast<device", "reinterpret_cast<threadgroup"},
      {"read_beyond", "*reinterpret_cast<device uint4*>(", "*reinterpret_cast<device uint4*>(512 + "},
      {"read_askew", "*reinterpret_cast<device uint4*>(", "*reinterpret_cast<device uint4*>(4 + "},
      {"skipped_barrier", "threadgroup_barrier", "if (simdgroup != 1u) threadgroup_barrier"},
  }};
  for (const auto& [fault, before, after] : kEdits) {
    if (has_fault(fault)) source.replace(source.rfind(before), before.size(), after);
  }
}

Object* new_library(Message& message) {
  std::string source = message.object<String>().text;
  const auto& options = message.object<CompileOptions>();
  require(!options.fast_math && options.language == 196608, "only Metal 3.0 without fast math is emulated");
  plant_fault(source);
  const Compiled compiled = compile(source);
  count("libraries");
  if (compiled.entry != nullptr) return new Library(compiled);
  *message.next<Object**>() = make_error(compiled.log);
  return nullptr;
}

Object* new_buffer(Message& message, void* data) {
  const uint64_t bytes = message.number();
  require(bytes > 0 && bytes <= kLongestBuffer, "a buffer's length is out of range");
  require(message.number() == 0, "a buffer is not shared and tracked");
  if (data != nullptr) {
    const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    require(bytes % page == 0 && msync(data, bytes, MS_ASYNC) == 0,
            "a buffer without a copy is not whole mapped pages");
    require(message.next<void*>() == nullptr, "deallocators are not emulated");
    if (has_fault("no_mapping")) return nullptr;
  }
  count(data != nullptr ? "bytes_in_place" : "bytes_allocated", static_cast<int64_t>(bytes));
  return new Buffer(data, bytes);
}

struct Device final : Object {
  Reply receive(Message& message) override {
    if (message == "name") return (new String("Stand-in GPU"))->autorelease();
    if (message == "supportsFamily:") {
      const auto family = message.next<int64_t>();
      return family == 5001 || (family >= 1001 && family <= (has_fault("old_gpu") ? 1006 : 1007));
    }
    if (message == "recommendedMaxWorkingSetSize") return kWorkingSetBytes;
    if (message == "currentAllocatedSize") return allocated_bytes.load();
    if (message == "maxBufferLength") return kLongestBuffer;
    if (message == "newCommandQueue") return make_queue();
    if (message == "newBufferWithLength:options:") return new_buffer(message, nullptr);
    if (message == "newBufferWithBytesNoCopy:length:options:deallocator:")
      return new_buffer(message, message.next<void*>());
    if (message == "newLibraryWithSource:options:error:") return new_library(message);
    if (message != "newComputePipelineStateWithDescriptor:options:reflection:error:") return Object::receive(message);
    const auto& descriptor = message.object<PipelineDescriptor>();
    require(descriptor.function.entry != nullptr && descriptor.most_threads <= 1024,
            "a pipeline's descriptor is invalid");
    require(message.number() == 0 && message.next<void*>() == nullptr, "reflection is not emulated");
    return new Pipeline(descriptor.function, descriptor.most_threads);
  }
};

}  // namespace

Buffer::Buffer(void* data, uint64_t bytes) {
  const bool owned = data == nullptr;
  if (owned) {
    require(posix_memalign(&data, 256, bytes) == 0, "the host is out of memory");
    std::memset(data, 0xFF, bytes);
  }
  allocated_bytes += bytes;
  storage_ = std::make_shared<Storage>(
      Storage{static_cast<std::byte*>(data), bytes, next_gpu_address.fetch_add(2 * kLongestBuffer), owned});
}

Buffer::~Buffer() {
  allocated_bytes -= storage_->bytes;
  if (storage_->owned) std::free(storage_->data);
}

Reply Buffer::receive(Message& message) {
  if (message == "contents") return Reply::pointer(storage_->data);
  return message == "gpuAddress" ? storage_->gpu_address : Object::receive(message);
}

Reply Pipeline::receive(Message& message) {
  if (message == "threadExecutionWidth") return 32;
  return message == "maxTotalThreadsPerThreadgroup" ? most_threads : Object::receive(message);
}

Object* make_metal_object(std::string_view class_name) {
  if (class_name == "MTLCompileOptions") return new CompileOptions;
  return class_name == "MTLComputePipelineDescriptor" ? new PipelineDescriptor : nullptr;
}

}  // namespace stand_in

extern "C" [[gnu::visibility("default")]] stand_in::Object* MTLCreateSystemDefaultDevice() {
  return stand_in::has_fault("no_device") ? nullptr : new stand_in::Device;
}
