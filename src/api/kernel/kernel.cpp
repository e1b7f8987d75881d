// Prints a finished kernel, and launches it on any runtime that takes PTX's ops.
#include <algorithm>
#include <utility>

#include "api/kernel/recording.h"
#include "backends/gpu/gpu_device.h"
#include "gpu/ptx/printer.h"

namespace bitmill::kernel {
namespace {

using Handles = bitmill::detail::Access;
using detail::Type;
constexpr ErrorKind kInvalid = ErrorKind::invalid_argument;
constexpr int64_t kMostBlocksInY = 65535;

/// The bits of `argument`, if it suits a parameter of this type.
std::optional<uint64_t> bits_of(const Argument& argument, Type type, bool is_pointer) {
  if (const auto* address = std::get_if<const void*>(&argument.value)) {
    return is_pointer ? std::optional(reinterpret_cast<uintptr_t>(*address)) : std::nullopt;
  }
  if (const auto* number = std::get_if<float>(&argument.value)) {
    return type == Type::f32 ? std::optional(std::bit_cast<uint32_t>(*number)) : std::nullopt;
  }
  const int64_t n = std::get<int64_t>(argument.value);
  if (type == Type::u64 && !is_pointer && n >= 0) return n;
  const bool fits = type == Type::u32 ? std::in_range<uint32_t>(n) : type == Type::s32 && std::in_range<int32_t>(n);
  return fits ? std::optional(static_cast<uint32_t>(n)) : std::nullopt;
}

const char* description(Type type, bool is_pointer) {
  if (is_pointer) return "a pointer";
  return type == Type::f32   ? "a float"
         : type == Type::s32 ? "an int32_t"
         : type == Type::u32 ? "a uint32_t"
                             : "a uint64_t";
}

std::vector<uint64_t> in_order_of(const gpu::ir::Kernel& code, const Signature& signature,
                                  const std::vector<Argument>& arguments, const gpu::Runtime& runtime, Stream stream) {
  const bool can_check = !runtime.is_capturing(stream);
  std::map<std::string_view, uint64_t> given;
  for (const Argument& argument : arguments) {
    const auto declared = signature.find(argument.name);
    if (declared == signature.end()) fail(kInvalid, "{}: there is no parameter '{}'", code.name, argument.name);
    const auto [type, is_pointer] = declared->second;
    const std::optional<uint64_t> bits = bits_of(argument, type, is_pointer);
    if (!bits) fail(kInvalid, "{}: '{}' must be {}", code.name, argument.name, description(type, is_pointer));
    if (is_pointer && *bits != 0 && can_check && !runtime.can_access(std::get<const void*>(argument.value))) {
      fail(kInvalid, "{}: '{}' is not in the memory of {}", code.name, argument.name, runtime.name());
    }
    if (!given.emplace(argument.name, *bits).second)
      fail(kInvalid, "{}: '{}' is given twice", code.name, argument.name);
  }
  for (const auto& [name, declared] : signature) {
    if (!given.contains(name)) fail(kInvalid, "{}: '{}' is missing", code.name, name);
  }
  std::vector<uint64_t> in_order;
  for (const gpu::ir::Parameter& parameter : code.parameters) in_order.push_back(given.at(parameter.name));
  return in_order;
}

}  // namespace

std::string Kernel::ptx() const { return gpu::print_ptx(Handles::alive(state_)->code); }

void Kernel::launch(const Context& context, Grid grid, const std::vector<Argument>& arguments) const {
  State& state = *Handles::alive(state_);
  const std::string& name = state.code.name;
  gpu::Runtime* runtime = gpu::runtime_of(Handles::device(context));
  if (runtime == nullptr || runtime->target().is_apple()) {
    fail(ErrorKind::unsupported, "{}: a kernel runs on cuda, sim or sim:rtx, not on {}", name, context.device());
  }
  if (grid.x < 0 || grid.y < 0 || grid.x > INT32_MAX || grid.y > kMostBlocksInY) {
    fail(kInvalid, "{}: a grid has at most {} by {} blocks, not {} by {}", name, INT32_MAX, kMostBlocksInY, grid.x,
         grid.y);
  }
  const Stream stream = Handles::stream(context);
  gpu::Launch launch{.grid = {static_cast<uint32_t>(grid.x), static_cast<uint32_t>(grid.y)},
                     .args = in_order_of(state.code, state.signature, arguments, *runtime, stream)};
  if (grid.x == 0 || grid.y == 0) return;
  {
    const std::scoped_lock lock(state.mutex);
    if (!state.loaded.contains(runtime)) {
      gpu::ir::Kernel code = state.code;
      code.arch = runtime->target().arch;  // The public ops are the same on every card.
      state.loaded.emplace(runtime, State::Loaded{context, runtime->load(code)});
    }
    launch.kernel = state.loaded.at(runtime).kernel.get();
  }
  runtime->launch({&launch, 1}, stream);
}

}  // namespace bitmill::kernel
