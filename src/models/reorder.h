// The orders of rows and columns in which one kind of checkpoint differs from another.
#pragma once

#include <cstdint>
#include <vector>

#include "models/inventory.h"

namespace bitmill {

/// For each index after the change, the one that it was; with `undo`, the reverse. `change` is `paired_rows`,
/// `dealt_rows` or `dealt_columns`, and `length` that of the axis which it moves.
std::vector<int64_t> order_after(Change change, bool undo, const Inventory& inventory, int64_t length);

}  // namespace bitmill
