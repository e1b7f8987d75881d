// A model's weights: first listed, so that they can be checked and sized, then moved to a device all at once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "ops/device.h"

namespace bitmill {

struct WeightId {
  size_t index = 0;
};

/// Of f32 values. The default one stands for an absent vector.
struct VectorId {
  size_t offset = 0;
  int64_t size = 0;

  explicit operator bool() const { return size > 0; }
};

struct LoadOptions {
  int threads = 0;                                            // 0: all cores
  std::function<void(int64_t done, int64_t total)> progress;  // bytes; called by one thread at a time; optional
};

/// What happens to a source's parts at load.
enum class Arrangement {
  as_stored,
  transposed,  // each is [K, N], and is turned
  joined,      // neighbours with one format are copied into one matrix
};

class WeightStore {
 public:
  /// `name` is for errors. With `quantize`, the float parts become that format, or the nearest that fits their width.
  WeightId add(std::string name, WeightSource source, const Format* quantize,
               Arrangement arrangement = Arrangement::as_stored);
  VectorId add(std::span<const float> values);

  /// What the weights take on a device, but for the back end's padding.
  [[nodiscard]] int64_t bytes() const;
  /// `checkpoint` is where the listed matrices lie, and must outlive the weights.
  void load(const Checkpoint& checkpoint, Device& device, const LoadOptions& options);

  [[nodiscard]] WeightView operator[](WeightId id) const { return {entries_[id.index].weights.get()}; }
  [[nodiscard]] Tensor operator[](VectorId id) const;

 private:
  struct Entry {
    std::string name;
    WeightSource source;
    const Format* quantize = nullptr;
    Arrangement arrangement = Arrangement::as_stored;
    int64_t bytes = 0;
    std::unique_ptr<Weights> weights;
  };

  static void prepare(Entry& entry, const Checkpoint& checkpoint, Device& device, int threads);

  std::vector<Entry> entries_;
  std::vector<float> vectors_;  // all in one allocation
  Buffer device_vectors_;
};

/// The format in which `matrix` reaches the device.
const Format* loaded_format(const Matrix& matrix, const Format* quantize);

/// "4.58 GiB", "512 MiB"
std::string memory_text(int64_t bytes);

}  // namespace bitmill
