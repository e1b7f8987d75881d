// A model's files, whatever their kind: metadata and tensors by name.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/gguf.h"
#include "io/json.h"
#include "io/stored_tensor.h"

namespace bitmill {

struct OwnedMatrix;

enum class CheckpointKind {
  gguf,         // one file, or all the shards of a split one
  safetensors,  // an MLX or Hugging Face folder
};

/// Maps the files and checks their structure, without touching the weights. A checkpoint may hold only a vocabulary,
/// or tensors that cannot be decoded. Views into it live as long as it does, across moves too.
///
/// An MLX layer's `weight`, `scales` and `biases` appear as one tensor, under the name of the `weight`, with its
/// format resolved and its shape in weights. So do the arrays of GPTQ, AWQ, compressed-tensors, FP8 and NVFP4, but
/// their bytes can be read only through `unpack`.
class Checkpoint {
 public:
  /// `path` is a GGUF file (any shard), a safetensors file, or a folder. `resolve_model` turns a hub name into one.
  explicit Checkpoint(const std::filesystem::path& path);
  /// What is known of a model before its weights are downloaded. Either `path` is a folder with its small files, and
  /// there are no tensors; or `gguf_headers` has the start of each shard, and the tensors have no data.
  static Checkpoint outline(const std::filesystem::path& path, std::vector<std::string> gguf_headers = {});
  ~Checkpoint();
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;

  [[nodiscard]] CheckpointKind kind() const;
  [[nodiscard]] bool is_outline() const;
  /// What was opened, for messages.
  [[nodiscard]] const std::filesystem::path& path() const;
  /// Where the files lie: look here for tokenizer.json and generation_config.json.
  [[nodiscard]] const std::filesystem::path& folder() const;
  /// Those that hold the tensors.
  [[nodiscard]] std::vector<const MappedFile*> files() const;

  /// Empty unless the kind is `gguf`.
  [[nodiscard]] const GgufMetadata& metadata() const;
  /// config.json. An empty object for GGUF, or if the folder has none.
  [[nodiscard]] const Json& config() const;

  /// All of them, those that cannot be decoded too.
  [[nodiscard]] std::span<const StoredTensor> tensors() const;
  [[nodiscard]] bool contains(std::string_view name) const;
  /// Null if absent. Throws `unsupported`, naming the tensor and its type, if it cannot be decoded.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  /// The same, but an absent tensor is a `bad_file` error.
  [[nodiscard]] const StoredTensor& tensor(std::string_view name) const;

  /// Some rows of a tensor, in their format's layout. Most lie so in the file, and come back as they are, with no
  /// storage. Safe from any thread.
  [[nodiscard]] OwnedMatrix unpack(const Matrix& matrix, int threads = 1) const;
  /// For `WeightSource::consumed`: gives back the pages under `matrix`, which stays readable. Ignores a matrix that
  /// lies elsewhere. Safe from any thread.
  void release(const Matrix& matrix) const;

  /// Throws `bad_file` if one of the files has been cut or written to since it was opened. What is gone reads as zeros,
  /// so no result counts before this has passed.
  void require_intact() const;
  /// Runs `body` and then that check, whose error also takes the place of any that `body` throws.
  void reading(const std::function<void()>& body) const;

 private:
  struct State;
  explicit Checkpoint(std::unique_ptr<const State> state);

  std::unique_ptr<const State> state_;
};

}  // namespace bitmill
