// Writes an importance matrix, and gives a quantized file's tensors their share of one.
#pragma once

#include <filesystem>
#include <vector>

#include "base/staging.h"
#include "convert/gguf_writer.h"
#include "io/imatrix.h"

namespace bitmill::convert {

/// llama-imatrix's kind of GGUF file. It appears whole or not at all, and replaces only another importance matrix.
class ImatrixOutput {
 public:
  explicit ImatrixOutput(const std::filesystem::path& path);
  void write(const ImportanceMatrix& matrix);

 private:
  StagedFile file_;
};

/// Sets `importance` of each quantized tensor that the job's matrix covers, and says so in the keys. Throws if the
/// matrix is of another model.
void apply_importance(const Job& job, std::vector<PlannedTensor>& tensors, GgufKeys& keys);

}  // namespace bitmill::convert
