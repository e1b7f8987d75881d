#include "gpu/ir/describe.h"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>

namespace bitmill::gpu::ir {
namespace {

// In the order of Op, each followed by a space.
constexpr std::string_view kNames =
    "add sub mul div rem min max fma neg abs bit_and bit_or bit_xor bit_not shl shr permute count_bits "
    "count_leading_zeros equal not_equal less less_equal select convert bitcast mul_wide round exp2 log2 reciprocal "
    "rsqrt sqrt sin cos pack_f16 pack_bf16 pack_e4m3 unpack_f16 thread_index block_index block_count shared_base "
    "parameter read load load_matrix shuffle_xor shuffle ballot warp_add warp_min warp_max mma simd_load simd_multiply "
    "assign store atomic_add simd_store fence "
    "begin_if begin_else end_if begin_loop end_loop sync_warp barrier copy_async commit_copies await_copies "
    "mbarrier_init mbarrier_arrive mbarrier_arrive_after_copies mbarrier_await mbarrier_expect bulk_copy "
    "bulk_prefetch fence_async_proxy wgmma wgmma_fence wgmma_commit wgmma_await set_register_count "
    "release_next_kernel await_previous_kernel ";
static_assert(std::ranges::count(kNames, ' ') == static_cast<int>(Op::await_previous_kernel) + 1);

std::string_view name_of(Op op) {
  std::string_view rest = kNames;
  for (int i = 0; i < static_cast<int>(op); ++i) rest.remove_prefix(rest.find(' ') + 1);
  return rest.substr(0, rest.find(' '));
}

bool has_line(const Inst& inst) { return inst.where.line() != 0; }

std::string line_of(const Inst& inst) {
  const std::string_view path = inst.where.file_name();
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), inst.where.line());
}

}  // namespace

std::string describe(const Inst& inst) {
  return has_line(inst) ? fmt::format("{} at {}", name_of(inst.op), line_of(inst)) : std::string(name_of(inst.op));
}

std::string describe(const Kernel& kernel, int index) {
  if (index == std::ssize(kernel.code)) return "at its end";
  const Inst& inst = kernel.code[index];
  for (int i = index - 1; i >= 0 && !has_line(inst); --i) {
    if (has_line(kernel.code[i])) return fmt::format("{} after {}", name_of(inst.op), line_of(kernel.code[i]));
  }
  return describe(inst);
}

}  // namespace bitmill::gpu::ir
