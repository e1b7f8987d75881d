// A request to /v1/embeddings, from its body to its response. For one thread at a time.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/served_model.h"

namespace bitmill::server {

class Embeddings {
 public:
  /// Reads and tokenizes, or throws an ApiError. The model outlives this.
  Embeddings(std::string_view text, const ServedModel& model);

  /// On the model's thread. Embeds the next few inputs, so that a large request takes turns with the others.
  void compute_some();
  [[nodiscard]] bool computed() const { return vectors_.size() == inputs_.size(); }
  [[nodiscard]] int64_t tokens() const { return tokens_; }
  [[nodiscard]] std::string response() const;

 private:
  const ServedModel* model_;
  bool base64_ = false;
  int64_t tokens_ = 0;
  std::vector<std::vector<int32_t>> inputs_;
  std::vector<std::vector<float>> vectors_;
};

}  // namespace bitmill::server
