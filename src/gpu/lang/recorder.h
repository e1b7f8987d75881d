// The untyped core of the language: appends instructions, folds constants, and reuses pure values within a scope.
#pragma once

#include <initializer_list>
#include <map>
#include <tuple>
#include <vector>

#include "gpu/ir/ir.h"

namespace bitmill::gpu {

class Recorder {
 public:
  /// Folds if it can. `recorder` may be null if every source is a constant.
  static ir::Value pure(Recorder* recorder, ir::Op op, ir::Type type, std::initializer_list<ir::Value> src,
                        int64_t imm = 0);

  /// Appends `inst` with `count` fresh results, and returns them.
  std::vector<ir::Value> produce(ir::Inst inst, ir::Type type, int count);
  void append(ir::Inst inst);
  ir::Value new_register(ir::Type type);

  ir::Kernel& kernel() { return kernel_; }

 private:
  using Expression = std::tuple<ir::Op, ir::Type, std::vector<ir::Value>, int64_t>;

  ir::Kernel kernel_;
  std::vector<std::map<Expression, ir::Value>> scopes_{1};
};

}  // namespace bitmill::gpu
