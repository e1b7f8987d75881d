// The quantized layers of a Hugging Face folder, each as one tensor named as its float weight would be.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "io/packed/layer.h"

namespace bitmill::packed {

/// Most layers need their bits moved, which waits until a matrix is loaded, so that opening costs nothing and memory
/// holds one matrix at a time. Until then a tensor's scales point into addresses that cannot be read: they say which
/// rows of which layer a matrix is, and a reader that forgets to unpack it cannot get wrong values.
class Layers {
 public:
  /// Puts a tensor in the place of each layer's codes, and moves its other arrays to `parts`. A layer that cannot be
  /// read gets a refusal, not an error: it may belong to a part of the model that is never run.
  void join(std::vector<StoredTensor>& tensors, std::vector<StoredTensor>& parts, const Json& config);

  /// Without storage, and the same matrix, if that can be read as it is.
  [[nodiscard]] OwnedMatrix unpack(const Matrix& matrix, int threads) const;

 private:
  void reserve_addresses(std::vector<StoredTensor>& tensors, const std::vector<size_t>& owners);

  std::vector<Layer> layers_;  // those that need unpacking, by address
  std::unique_ptr<std::byte, std::function<void(std::byte*)>> addresses_;
};

}  // namespace bitmill::packed
