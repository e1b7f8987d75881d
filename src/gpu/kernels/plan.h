// A plan is the list of launches that a list of ops becomes. Making one generates no code and touches no GPU.
#pragma once

#include <any>
#include <bit>
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bitmill/tensor.h"
#include "gpu/ir/ir.h"

namespace bitmill {
struct Matmul;
}

namespace bitmill::gpu {

/// A generator with its problem: all that decides a kernel's text on a given target. Ordered, to be a cache's key.
class Recipe {
 public:
  virtual ~Recipe() = default;
  [[nodiscard]] virtual ir::Kernel generate(const Target& target) const = 0;
  [[nodiscard]] virtual uintptr_t generator() const = 0;
  /// `other` has the same generator.
  [[nodiscard]] virtual bool problem_precedes(const Recipe& other) const = 0;
};

template <class Problem>
using Generator = ir::Kernel (*)(const Problem&, const Target&);

inline bool precedes(const Recipe& a, const Recipe& b) {
  return a.generator() != b.generator() ? a.generator() < b.generator() : a.problem_precedes(b);
}

/// A launch's arguments, by name. Those that the kernel does not use are ignored.
class Args {
 public:
  Args& pointer(const std::string& name, const void* address) { return set(name, std::bit_cast<uint64_t>(address)); }
  Args& integer(const std::string& name, int64_t value) { return set(name, static_cast<uint64_t>(value)); }
  Args& real(const std::string& name, float value) { return set(name, std::bit_cast<uint32_t>(value)); }
  /// `name` and `name_stride`, as `TensorRef` reads them. A single row gets stride 0, which broadcasts it.
  Args& tensor(const std::string& name, const Tensor& t) {
    return pointer(name, t.data).integer(name + "_stride", t.rows == 1 ? 0 : t.stride);
  }

  bool operator==(const Args&) const = default;
  [[nodiscard]] uint64_t at(const std::string& name) const;

 private:
  Args& set(const std::string& name, uint64_t bits) {
    values_[name] = bits;
    return *this;
  }

  std::map<std::string, uint64_t> values_;
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;  // at most 65,535
};

struct PlannedLaunch {
  std::shared_ptr<const Recipe> recipe;
  Grid grid;
  Args args;
};

inline bool same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.rows == b.rows && a.cols == b.cols && a.stride == b.stride;
}

class Plan {
 public:
  /// A kernel reports an id out of range by storing 1 to `fault`, an argument of every launch.
  Plan(const Target& target, const void* fault) : target_(target), fault_(fault) {}

  [[nodiscard]] const Target& target() const { return target_; }

  /// `Problem` has a defaulted `<=>`.
  template <class Problem>
  void launch(Generator<Problem> generator, Problem problem, Grid grid, Args args) {
    add({std::make_shared<RecipeFor<Problem>>(generator, std::move(problem)), grid, std::move(args)});
  }

  // These two return stand-in addresses, good for pointer arithmetic and arguments, until the end of the op.
  /// Aligned to 1,024 bytes, with unspecified contents.
  std::byte* scratch(int64_t bytes);
  /// 32-bit words that are zero, and that the kernel must leave zero.
  std::byte* counters(int64_t count);
  Tensor scratch_tensor(DType dtype, int64_t rows, int64_t cols) {
    return {scratch(rows * cols * size_of(dtype)), dtype, rows, cols};
  }
  /// Frees the scratch and counters of the op before. `next` is the op after this one, if that is a matmul.
  void begin_op(const Matmul* next);

  // An op can do the first step of the matmul after it, such as packing its input, and so save that a launch.
  [[nodiscard]] const Matmul* next_matmul() const { return next_matmul_; }
  /// Keeps `bytes` of scratch from `start` on through the next op, which gets `note` from `handed_over`.
  void hand_over(std::any note, const std::byte* start, int64_t bytes);
  /// Null unless the op before left a note of this type.
  template <class Note>
  [[nodiscard]] const Note* handed_over() const {
    return std::any_cast<Note>(&received_.note);
  }

  /// For memory that a kernel reads before its wait unless an earlier op of the plan has written it: a KV cache.
  void note_write(const void* start, int64_t bytes);
  [[nodiscard]] bool was_written(const void* start, int64_t bytes) const;

  /// The last launch releases the next only after its own wait, so the next may read `input` before waiting.
  void allow_early_read(const Tensor& input) { early_input_ = input; }
  [[nodiscard]] bool may_read_early(const Tensor& input) const { return same_view(input, early_input_); }

  /// The last launch leaves some SMs empty before it ends, and so room on them for two blocks of the next (see
  /// chain.h).
  void note_idle_blocks() { idle_blocks_ = true; }
  [[nodiscard]] bool follows_idle_blocks() const { return idle_blocks_; }

  [[nodiscard]] const std::vector<PlannedLaunch>& launches() const { return launches_; }
  [[nodiscard]] int64_t scratch_bytes() const { return scratch_bytes_; }
  [[nodiscard]] int64_t counter_bytes() const { return counter_bytes_; }
  /// Turns a stand-in address into a real one, and leaves any other argument as it is.
  static uint64_t relocate(uint64_t argument, const std::byte* scratch, const std::byte* counters);

 private:
  template <class Problem>
  class RecipeFor final : public Recipe {
   public:
    RecipeFor(Generator<Problem> function, Problem problem) : generator_(function), problem_(std::move(problem)) {}
    [[nodiscard]] ir::Kernel generate(const Target& target) const override { return generator_(problem_, target); }
    [[nodiscard]] uintptr_t generator() const override { return std::bit_cast<uintptr_t>(generator_); }
    [[nodiscard]] bool problem_precedes(const Recipe& other) const override {
      return problem_ < static_cast<const RecipeFor&>(other).problem_;
    }

   private:
    Generator<Problem> generator_;
    Problem problem_;
  };

  struct Handover {
    std::any note;
    int64_t begin = 0;  // in scratch
    int64_t end = 0;
  };

  void add(PlannedLaunch launch);

  Target target_;
  const void* fault_;
  const Matmul* next_matmul_ = nullptr;
  Handover received_;
  Handover left_;
  Tensor early_input_;
  bool idle_blocks_ = false;
  std::vector<PlannedLaunch> launches_;
  std::vector<std::pair<uint64_t, uint64_t>> written_;  // from the first address up to the second
  int64_t scratch_used_ = 0;
  int64_t scratch_bytes_ = 0;
  int64_t counter_bytes_used_ = 0;
  int64_t counter_bytes_ = 0;
};

}  // namespace bitmill::gpu
