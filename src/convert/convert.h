// Writes a float checkpoint as a quantized GGUF file or MLX folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "io/imatrix.h"
#include "models/mixes.h"

namespace bitmill::convert {

/// A GGUF mix, or else MLX's bits and group.
struct Target {
  const Mix* mix = nullptr;
  int bits = 0;
  int group = 0;
};

/// "Q4_K_M" or "mlx-4", ignoring case. Only MLX takes a group. Throws `invalid_argument` with the list of names.
Target parse_target(std::string_view format, std::optional<int> group = {});

struct Job {
  std::filesystem::path output;
  Target target;
  int threads = 0;                             // 0: all cores
  std::optional<ImportanceMatrix> importance;  // only with a mix
  /// In weights; called by one thread at a time. An exception from it stops the job.
  std::function<void(int64_t done, int64_t total)> progress = [](int64_t, int64_t) {};
  /// Hears of what the output cannot keep.
  std::function<void(std::string_view)> note = [](std::string_view) {};
};

struct Summary {
  int64_t weights = 0;
  int64_t bytes = 0;                   // of the tensors
  std::map<std::string, int> tensors;  // by format
};

/// Refuses weights that are already quantized, and a family that cannot become the target. An outline will do.
void require_convertible(const Checkpoint& checkpoint, const Target& target);

/// The output appears whole or not at all, and its bytes do not depend on the threads.
Summary write_quantized(const Checkpoint& checkpoint, const Job& job);

}  // namespace bitmill::convert
