// From texts to what an encoder takes: one text to embed, or a query and a document to score. Control-token text in
// them stays text. Each function throws `unsupported` for a model of another kind.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "session/session.h"

namespace bitmill {

/// For `keep`, the most tokens of an input with those around it: all stay, and the encoder refuses too many.
constexpr int64_t kKeepAll = INT64_MAX;
/// The `keep` of the model's own library.
int64_t usual_truncation(const Session& session);

int64_t embedding_width(const Session& session);
EncoderInput embedding_input(const Session& session, std::string_view text, int64_t keep);

/// Makes a reranker's inputs for one query. Of a pair that is too long, the longer text loses its end first.
class RerankQuery {
 public:
  /// The session outlives it.
  RerankQuery(const Session& session, std::string_view query, int64_t keep);

  [[nodiscard]] EncoderInput with(std::string_view document) const;

 private:
  const Session* session_;
  std::vector<int32_t> query_;
  int64_t keep_;
};

}  // namespace bitmill
