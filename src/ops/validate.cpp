// The rules of ops.h, checked on the host before anything is launched.
#include <algorithm>
#include <array>
#include <functional>

#include "ops/checks/checks.h"

namespace bitmill {

static void declare(const Op& op, const Device& device, Addresses addresses, OperandList* list) {
  constexpr std::array kNames{
      "matmul",       "embed",       "low_rank",      "gather_rows",   "gather_columns", "sum_squares", "elementwise",
      "norm",         "softmax",     "route",         "rope",          "attention",      "head_matmul", "choose_blocks",
      "norm_streams", "mix_streams", "write_streams", "match_streams", "delta_net",      "short_conv",  "mamba2",
      "sample",       "accept",      "patch",         "change_logits", "logprobs"};
  static_assert(kNames.size() == std::variant_size_v<Op::variant>);
  if (list != nullptr) list->op = kNames[op.index()];
  Operands in(kNames[op.index()], device, addresses, list);
  std::visit([&](const auto& one) { checks::check(one, in); }, op);
}

OperandList operands_of(Op& op, const Device& device) {
  OperandList list;
  declare(op, device, Addresses::trusted, &list);
  for (const OperandList::View& view : list.tensors) std::erase(list.caches, &view.tensor->data);  // for alignment
  const auto require_own = [&](const void* field) {
    if (!std::less()(field, static_cast<const void*>(&op)) && std::less()(field, static_cast<const void*>(&op + 1)))
      return;
    fail(ErrorKind::unsupported, "{} can run only on a model that lies whole on one device", list.op);
  };
  for (const OperandList::View& view : list.tensors) require_own(view.tensor);
  std::ranges::for_each(list.weights, require_own);
  std::ranges::for_each(list.caches, require_own);
  return list;
}

void validate(const Op& op, const Device& device, Addresses addresses) { declare(op, device, addresses, nullptr); }

void validate(const Op& op, const Device& device) { validate(op, device, Addresses::checked); }

}  // namespace bitmill
