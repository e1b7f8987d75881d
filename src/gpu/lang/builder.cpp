#include "gpu/lang/builder.h"

#include "base/error.h"
#include "base/sizes.h"
#include "gpu/ir/verify.h"
#include "gpu/lang/warp.h"

namespace bitmill::gpu {

KernelBuilder::KernelBuilder(std::string name, const Target& target, BlockShape shape)
    : target_(target), shape_(shape) {
  Kernel& kernel = recorder_.kernel();
  kernel.name = std::move(name);
  kernel.arch = target.arch;
  kernel.threads = shape.threads;
  kernel.blocks_per_sm = shape.blocks_per_sm;
  // The shuffle tells ptxas that the value is the same in every lane, which moves work to the uniform registers.
  warp_ = shuffle(thread_index() / kWarpSize, 0);
}

void KernelBuilder::when(Bool condition, const Body& then, const Body& otherwise) {
  if (condition.raw().is_constant()) {
    const Body& taken = condition.raw().bits != 0 ? then : otherwise;
    if (taken) taken();
    return;
  }
  recorder_.append({ir::Op::begin_if, {}, {condition.raw()}});
  then();
  if (otherwise) {
    recorder_.append({ir::Op::begin_else});
    otherwise();
  }
  recorder_.append({ir::Op::end_if});
}

void KernelBuilder::repeat(const std::function<Bool()>& body) {
  recorder_.append({ir::Op::begin_loop});
  const Bool again = body();
  recorder_.append({ir::Op::end_loop, {}, {again.raw()}});
}

void KernelBuilder::loop(U32 begin, U32 end, U32 step, const std::function<void(U32)>& body) {
  const auto known = [](U32 v) { return v.raw().is_constant(); };
  when(begin < end, [&] {
    if (known(end) && known(step) && end.raw().bits <= step.raw().bits) return body(begin);  // one turn at most
    const Var<uint32_t> counter = variable(begin);
    repeat([&] {
      const U32 i = *counter;
      body(i);
      counter.set(i + step);
      return i + step < end;
    });
  });
}

ir::Value KernelBuilder::parameter(const std::string& name, ir::Type type) {
  std::vector<ir::Parameter>& all = recorder_.kernel().parameters;
  const auto index = std::ranges::find(all, name, &ir::Parameter::name) - all.begin();
  if (index == std::ssize(all)) all.push_back({name, type});
  invariant(all[index].type == type, "a parameter is used with two types");
  return Recorder::pure(&recorder_, ir::Op::parameter, type, {}, index);
}

Address KernelBuilder::allocate_shared(int bytes, int alignment) {
  int& used = recorder_.kernel().shared_bytes;
  const int offset = round_up(used, alignment);
  used = offset + bytes;
  return {&recorder_, special(ir::Op::shared_base).raw(), offset};
}

Kernel KernelBuilder::finish() {
  Kernel kernel = std::move(recorder_.kernel());
  if (kernel.shared_bytes > target_.shared_bytes_per_block) {
    fail(ErrorKind::unsupported, "{}: this shape needs {} bytes of shared memory, and the GPU gives a block {}",
         kernel.name, kernel.shared_bytes, target_.shared_bytes_per_block);
  }
  ir::verify(kernel);
  ir::tidy(kernel);
  return kernel;
}

}  // namespace bitmill::gpu
