// The lines of a file through an encoder, for `embed` and `rerank`.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "apps/model_options.h"
#include "session/retrieval.h"

namespace bitmill::cli {

/// Results are handed on as they come, so that they take no memory and a closed pipe ends the work.
class EncodedLines {
 public:
  using Prepare = std::function<EncoderInput(std::string_view line)>;
  using Take = std::function<void(std::span<const float> result)>;

  /// Reads the file, and then loads the model.
  EncodedLines(const std::string& path, const ModelArguments& model) : EncodedLines(path, model, model.complete()) {}

  [[nodiscard]] const Session& session() const { return session_; }
  /// Checks the length of every line before it runs any. `dimensions` is as in `Encoder::embed`.
  void run(const Prepare& prepare, const Take& take, int64_t dimensions = 0) const;

 private:
  EncodedLines(const std::string& path, const ModelArguments& model, const ModelOptions& options);

  [[nodiscard]] std::vector<EncoderInput> checked_inputs(const Prepare& prepare) const;

  std::string path_;
  std::vector<std::string> lines_;
  int threads_;
  Session session_;
};

}  // namespace bitmill::cli
