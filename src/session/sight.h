// How a session reads images: from files to a prompt's tokens and spans, or to embeddings.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "session/loaded_tower.h"
#include "session/model_text.h"

namespace bitmill {

constexpr size_t kMaxImages = 100;                     // in a conversation
constexpr int64_t kMaxPixelsInAll = int64_t{1} << 30;  // likewise

/// For any thread, but for `embed` and the values of spans, which are for the one that runs the model.
class Sight {
 public:
  Sight(const LoadedModel& model, std::string_view source, const ModelOptions& options);
  ~Sight();
  Sight(const Sight&) = delete;
  Sight& operator=(const Sight&) = delete;

  LoadedTower& tower() { return tower_; }

  /// Reads only the images' headers.
  Prompt prompt(const Conversation& conversation, const ModelText& text);
  /// For that prompt. It decodes the images, unless their vectors are still kept for this scope, and runs nothing.
  std::vector<EmbeddingSpan> spans(const Conversation& conversation, const Prompt& prompt, const std::string& scope);
  /// Vectors of unit length, from a tower that pools.
  std::vector<std::vector<float>> embed(std::span<const std::string> files);

 private:
  struct Picture;
  class Recent;

  std::vector<float> vectors_of(Picture& picture, size_t view);

  LoadedTower tower_;
  int threads_;
  int64_t step_rows_;
  std::shared_ptr<Recent> recent_;
};

}  // namespace bitmill
