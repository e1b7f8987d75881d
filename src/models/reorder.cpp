#include "models/reorder.h"

#include <numeric>

namespace bitmill {
namespace {

using Order = std::vector<int64_t>;

/// For each row after `Change::paired_rows`, the one that it was.
Order paired_order(const Inventory::Rotary& rotary, int64_t length) {
  const int64_t pairs = std::ssize(rotary.frequencies);
  Order order(length);
  for (int64_t row = 0; row < length; ++row) {
    const int64_t i = row % rotary.head_dim;
    order[row] = i < 2 * pairs ? row - i + i % 2 * pairs + i / 2 : row;
  }
  return order;
}

/// The same for an axis that ends in the value heads, with a whole head or one element for each.
Order dealt_order(const Inventory& inventory, int64_t length) {
  const int64_t heads = inventory.count("ssm.time_step_rank");
  const int64_t key_heads = inventory.count("ssm.group_count");
  const int64_t width = length == heads ? 1 : inventory.count("ssm.inner_size") / heads;
  const int64_t first = length - heads * width;
  Order order(length);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 0; i < heads * width; ++i) {
    const int64_t head = i / width;
    order[first + i] = first + (head % key_heads * (heads / key_heads) + head / key_heads) * width + i % width;
  }
  return order;
}

Order inverse(const Order& order) {
  Order result(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) result[order[i]] = i;
  return result;
}

}  // namespace

Order order_after(Change change, bool undo, const Inventory& inventory, int64_t length) {
  const Order order =
      change == Change::paired_rows ? paired_order(*inventory.rotary, length) : dealt_order(inventory, length);
  return undo ? inverse(order) : order;
}

}  // namespace bitmill
