// Measures an importance matrix while a network runs. The sums stay on the device until they are asked for.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "io/imatrix.h"
#include "models/network.h"

namespace bitmill::convert {

class ImportanceMeter {
 public:
  /// Makes the network's steps add to the sums of its matrices, the head's too. Its weights are not yet loaded, and it
  /// runs only while the meter lives.
  ImportanceMeter(const Checkpoint& checkpoint, Network& network, Device& device);
  ImportanceMeter(const ImportanceMeter&) = delete;
  ImportanceMeter& operator=(const ImportanceMeter&) = delete;

  /// With the names and the order of columns that the model has in GGUF. Throws if a sum is not finite.
  [[nodiscard]] ImportanceMatrix result() const;

  /// A matrix of the checkpoint, as an expert of a tensor in GGUF.
  struct Origin {
    std::string name;
    int64_t expert = 0;
    int64_t experts = 1;
    Matrix matrix;
    std::vector<int64_t> column_order;  // for each column in GGUF, the checkpoint's; empty if the same
  };

 private:
  /// The input of one `Weights`.
  struct Tap {
    WeightId id;
    Buffer memory;
    Tensor sums;
    Tensor counts;
    std::multimap<int64_t, Origin> readers;  // by the row of `sums`
  };

  void add_ops(Graph& graph, const Matmul& op) const;

  Device& device_;
  std::vector<Tap> taps_;
};

}  // namespace bitmill::convert
