// The Objective-C runtime and the Metal framework, opened at run time, with the few declarations that are needed of
// them. Nothing here needs Apple's SDK to compile.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace bitmill::metal {

using Id = struct Object*;
using UInteger = uint64_t;

struct Size {  // MTLSize
  UInteger width, height, depth;
};
struct Range {  // NSRange
  UInteger location, length;
};

struct Functions {
  void (*send)() = nullptr;  // objc_msgSend, which must be called as the type of the method
  const void* (*selector)(const char* name) = nullptr;
  Id (*find_class)(const char* name) = nullptr;
  Id (*default_device)() = nullptr;
};

/// Null on a system without Metal.
const Functions* functions();

template <class Signature>
class Method;

/// A selector with its signature, so that every argument is converted to the type that the method has.
template <class Result, class... Args>
class Method<Result(Args...)> {
 public:
  explicit Method(const char* name) : selector_(functions()->selector(name)) {}

  Result operator()(Id self, Args... args) const {
    return reinterpret_cast<Result (*)(Id, const void*, Args...)>(functions()->send)(self, selector_, args...);
  }

 private:
  const void* selector_;
};

struct Methods {
  // Foundation. A class is sent `create` and `string_from`.
  Method<Id()> create{"new"};
  Method<Id()> retain{"retain"};
  Method<void()> release{"release"};
  Method<Id(const char*, UInteger encoding)> string_from{"stringWithCString:encoding:"};
  Method<const char*()> utf8{"UTF8String"};
  Method<Id()> error_text{"localizedDescription"};
  // MTLDevice
  Method<Id()> name{"name"};
  Method<bool(int64_t)> supports_family{"supportsFamily:"};
  Method<uint64_t()> working_set_bytes{"recommendedMaxWorkingSetSize"};
  Method<UInteger()> allocated_bytes{"currentAllocatedSize"};
  Method<UInteger()> longest_buffer{"maxBufferLength"};
  Method<Id()> new_queue{"newCommandQueue"};
  Method<Id(UInteger bytes, UInteger options)> new_buffer{"newBufferWithLength:options:"};
  Method<Id(const void*, UInteger bytes, UInteger options, const void* block)> new_buffer_in_place{
      "newBufferWithBytesNoCopy:length:options:deallocator:"};
  Method<Id(Id source, Id options, Id* error)> new_library{"newLibraryWithSource:options:error:"};
  Method<Id(Id descriptor, UInteger options, Id* reflection, Id* error)> new_pipeline{
      "newComputePipelineStateWithDescriptor:options:reflection:error:"};
  // MTLBuffer
  Method<void*()> contents{"contents"};
  Method<uint64_t()> gpu_address{"gpuAddress"};
  // MTLCompileOptions, MTLLibrary, MTLComputePipelineDescriptor and MTLComputePipelineState
  Method<void(bool)> set_fast_math{"setFastMathEnabled:"};
  Method<void(UInteger)> set_language{"setLanguageVersion:"};
  Method<Id(Id name)> new_function{"newFunctionWithName:"};
  Method<void(Id)> set_function{"setComputeFunction:"};
  Method<void(UInteger)> set_most_threads{"setMaxTotalThreadsPerThreadgroup:"};
  Method<UInteger()> most_threads{"maxTotalThreadsPerThreadgroup"};
  Method<UInteger()> simd_width{"threadExecutionWidth"};
  // MTLCommandQueue and MTLCommandBuffer
  Method<Id()> command_buffer{"commandBuffer"};
  Method<Id()> compute_encoder{"computeCommandEncoder"};
  Method<Id()> blit_encoder{"blitCommandEncoder"};
  Method<void()> commit{"commit"};
  Method<void()> wait{"waitUntilCompleted"};
  Method<UInteger()> status{"status"};
  Method<Id()> error{"error"};
  // The encoders
  Method<void(const Id*, UInteger count, UInteger usage)> use_resources{"useResources:count:usage:"};
  Method<void(Id)> set_pipeline{"setComputePipelineState:"};
  Method<void(const void*, UInteger bytes, UInteger index)> set_bytes{"setBytes:length:atIndex:"};
  Method<void(UInteger bytes, UInteger index)> set_shared_bytes{"setThreadgroupMemoryLength:atIndex:"};
  Method<void(Size groups, Size threads)> dispatch{"dispatchThreadgroups:threadsPerThreadgroup:"};
  Method<void(Id from, UInteger, Id to, UInteger, UInteger bytes)> copy{
      "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:"};
  Method<void(Id, Range, uint8_t)> fill{"fillBuffer:range:value:"};
  Method<void()> end_encoding{"endEncoding"};
};

/// Only where `functions` is not null.
const Methods& methods();

constexpr UInteger kUtf8Encoding = 4;
constexpr int64_t kFamilyApple7 = 1007;
constexpr int64_t kFamilyMetal3 = 5001;
constexpr UInteger kLanguage3 = 3 << 16;
constexpr UInteger kStorageShared = 0;
constexpr UInteger kUsageRead = 1;
constexpr UInteger kUsageWrite = 2;
constexpr UInteger kStatusCompleted = 4;
constexpr UInteger kStatusError = 5;

struct Release {
  void operator()(Id object) const { methods().release(object); }
};
/// For what a method named new... returns. Any other result lives until the innermost `Pool` ends.
using Owned = std::unique_ptr<Object, Release>;

Owned new_object(const char* class_name);

/// An autorelease pool. A thread needs one around its calls.
class Pool {
 private:
  Owned pool_ = new_object("NSAutoreleasePool");
};

Id to_string_object(const std::string& text);
std::string text_of(Id string);
/// Of an NSError, which may be null.
std::string text_of_error(Id error);

}  // namespace bitmill::metal
