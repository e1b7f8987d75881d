#include <algorithm>
#include <cctype>

#include "api/kernel/recording.h"

namespace bitmill::kernel {
namespace {

using detail::Recording;
using Shared = std::shared_ptr<Recording>;

/// A name goes into the PTX as it is.
std::string identifier(std::string_view name) {
  const auto allowed = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_'); };
  if (name.empty() || name == "_" || (name[0] >= '0' && name[0] <= '9') || !std::ranges::all_of(name, allowed)) {
    fail(ErrorKind::invalid_argument, "the name of a kernel or a parameter must be a C identifier, not '{}'", name);
  }
  return std::string(name);
}

template <class T>
gpu::Val<T> inner(const Shared& recording, const Value<T>& value) {
  return {&recording->builder().recorder(), recording->raw(detail::Access::term(value))};
}

U32 outer(const Shared& recording, gpu::U32 value) {
  return detail::Access::make<U32>(term_of(recording, value.raw()));
}

}  // namespace

Builder::Builder(std::string_view name, int threads)
    : recording_(std::make_shared<Recording>(identifier(name), threads)) {}

detail::Term Builder::parameter(std::string_view name, detail::Type type, bool is_pointer) {
  gpu::KernelBuilder& k = recording_->builder();
  const auto& [key, declared] = *recording_->signature.try_emplace(identifier(name), type, is_pointer).first;
  if (declared != std::pair(type, is_pointer)) recording_->refuse(fmt::format("'{}' is used with two types", name));
  switch (type) {
    case detail::Type::u32: return term_of(recording_, k.scalar<uint32_t>(key).raw());
    case detail::Type::s32: return term_of(recording_, k.scalar<int32_t>(key).raw());
    case detail::Type::u64: return term_of(recording_, k.scalar<uint64_t>(key).raw());
    default: return term_of(recording_, k.scalar<float>(key).raw());
  }
}

detail::Term Builder::shared_bytes(int64_t bytes) {
  gpu::KernelBuilder& k = recording_->builder();
  const int limit = k.target().shared_bytes_per_block;
  if (bytes < 1 || k.shared_bytes() + bytes > limit) {
    recording_->refuse(fmt::format("{} more bytes of shared memory are asked for; a block has 1 to {}", bytes, limit));
  }
  return term_of(recording_, k.shared<uint8_t>(static_cast<int>(bytes)).address());
}

U32 Builder::thread_index() { return outer(recording_, recording_->builder().thread_index()); }
U32 Builder::block_index(int axis) { return outer(recording_, recording_->builder().block_index(axis)); }
U32 Builder::block_count(int axis) { return outer(recording_, recording_->builder().block_count(axis)); }

void Builder::when(const Bool& condition, const Body& then, const Body& otherwise) {
  recording_->builder().when(inner(recording_, condition), then ? then : [] {}, otherwise);
}

void Builder::loop(const U32& begin, const U32& end, const U32& step, const std::function<void(U32)>& body) {
  recording_->builder().loop(inner(recording_, begin), inner(recording_, end), inner(recording_, step),
                             [&](gpu::U32 i) { body(outer(recording_, i)); });
}

void Builder::repeat(const std::function<Bool()>& body) {
  recording_->builder().repeat([&] { return inner(recording_, body()); });
}

void Builder::sync_warp(Where where) { recording_->builder().sync_warp(where); }
void Builder::sync_block(Where where) { recording_->builder().sync_block(where); }

Kernel Builder::finish() {
  gpu::KernelBuilder& k = recording_->builder();
  recording_->finished = true;
  const auto state = std::make_shared<Kernel::State>();
  state->code = k.finish();
  state->signature = recording_->signature;
  return Kernel(state);
}

}  // namespace bitmill::kernel
