#include "backends/metal/pipeline.h"

#include <bit>
#include <set>

#include "base/sizes.h"
#include "gpu/msl/pointers.h"
#include "gpu/msl/printer.h"

namespace bitmill::metal {
namespace {

struct Pipeline final : gpu::LoadedKernel {
  Owned state;
  std::string name;
  UInteger threads = 0;
  UInteger shared_bytes = 0;
  std::vector<bool> is_pointer;  // for each parameter
};

const Pipeline& pipeline_of(const gpu::Launch& launch) { return static_cast<const Pipeline&>(*launch.kernel); }

Owned compile_function(Id device, const gpu::ir::Kernel& kernel) {
  const Methods& send = methods();
  const Owned options = new_object("MTLCompileOptions");
  send.set_fast_math(options.get(), false);  // kernels rely on infinities, NaN and the order of their sums
  send.set_language(options.get(), kLanguage3);
  Id error = nullptr;
  const Owned library(send.new_library(device, to_string_object(gpu::print_msl(kernel)), options.get(), &error));
  if (!library) fail(ErrorKind::device, "Metal cannot compile the kernel {}: {}", kernel.name, text_of_error(error));
  Owned function(send.new_function(library.get(), to_string_object(gpu::msl_function_name(kernel))));
  if (!function) fail(ErrorKind::device, "Metal compiled the kernel {}, but has no function of its name", kernel.name);
  return function;
}

}  // namespace

std::unique_ptr<gpu::LoadedKernel> compile(Id device, const gpu::ir::Kernel& kernel) {
  const Methods& send = methods();
  const Pool pool;
  const Owned function = compile_function(device, kernel);
  const Owned descriptor = new_object("MTLComputePipelineDescriptor");
  send.set_function(descriptor.get(), function.get());
  send.set_most_threads(descriptor.get(), kernel.threads);  // caps the registers, so that a block fits
  Id error = nullptr;
  auto pipeline = std::make_unique<Pipeline>();
  pipeline->state.reset(send.new_pipeline(device, descriptor.get(), 0, nullptr, &error));
  if (!pipeline->state)
    fail(ErrorKind::device, "Metal cannot make a pipeline of the kernel {}: {}", kernel.name, text_of_error(error));
  pipeline->name = kernel.name;
  pipeline->threads = kernel.threads;
  pipeline->shared_bytes = round_up(kernel.shared_bytes, 16);
  pipeline->is_pointer = gpu::find_pointers(kernel).parameters;
  const UInteger width = send.simd_width(pipeline->state.get());
  const UInteger most = send.most_threads(pipeline->state.get());
  if (width != gpu::kWarpSize || most < pipeline->threads) {
    fail(ErrorKind::device,
         "the kernel {} needs {} threads in simdgroups of {}, and Metal gives it {} in simdgroups of {}", kernel.name,
         kernel.threads, gpu::kWarpSize, most, width);
  }
  return pipeline;
}

Chain::Chain(std::vector<gpu::Launch> launches, const Memory& memory) : launches_(std::move(launches)) {
  std::set<const Region*> seen;
  for (gpu::Launch& launch : launches_) {
    const Pipeline& pipeline = pipeline_of(launch);
    for (size_t i = 0; i < launch.args.size(); ++i) {
      if (!pipeline.is_pointer[i] || launch.args[i] == 0) continue;
      const auto* address = std::bit_cast<const void*>(launch.args[i]);
      const SharedRegion region = memory.find(address);
      if (!region) fail(ErrorKind::invalid_argument, "an operand of {} is not in the memory of metal", pipeline.name);
      launch.args[i] = region->gpu_address + region->offset_of(address);
      if (!seen.insert(region.get()).second) continue;
      regions_.push_back(region);
      (region->read_only ? read_only_ : writable_).push_back(region->buffer.get());
    }
  }
}

void Chain::encode(Id encoder) const {
  const Methods& send = methods();
  // Buffers that are reached by address must be declared, to be resident and to be ordered with other encoders' work.
  if (!read_only_.empty()) send.use_resources(encoder, read_only_.data(), read_only_.size(), kUsageRead);
  if (!writable_.empty()) send.use_resources(encoder, writable_.data(), writable_.size(), kUsageRead | kUsageWrite);
  for (const gpu::Launch& launch : launches_) {
    const Pipeline& pipeline = pipeline_of(launch);
    send.set_pipeline(encoder, pipeline.state.get());
    send.set_bytes(encoder, launch.args.data(), launch.args.size() * sizeof(uint64_t), 0);
    send.set_shared_bytes(encoder, pipeline.shared_bytes, 0);
    send.dispatch(encoder, {launch.grid[0], launch.grid[1], 1}, {pipeline.threads, 1, 1});
  }
}

}  // namespace bitmill::metal
