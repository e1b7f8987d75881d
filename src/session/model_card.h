// What a server can say of a model without loading it.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "session/session.h"

namespace bitmill {

struct ModelCard {
  std::string name;    // in requests
  std::string source;  // as `Session` takes it
  std::string family;  // as the checkpoint names it
  bool is_gguf = false;
  int64_t bytes = 0;  // of its files
  std::time_t modified = 0;
  int64_t context = 0;  // as trained, until it has been loaded
  bool embeds = false;
  bool chats = false;
  bool reasons = false;
  bool sees = false;
  bool loaded = false;
  std::shared_ptr<const std::string>
      tokenizer_json;                 // its special tokens and chat template, as transformers names them
  std::vector<std::string> adapters;  // their names

  /// Ollama's clients add a tag to a name that has none.
  [[nodiscard]] bool answers_to(std::string_view asked) const {
    return asked == name || asked == source || asked == name + ":latest";
  }
};

/// As clients see them: each adapter is a model of its own, and comes before its base.
std::vector<ModelCard> with_adapters(const std::vector<ModelCard>& models);

/// The card has its name and source. Throws if the model's tokenizer or template is bad.
ModelCard filled_in(ModelCard card, const Session& session);

}  // namespace bitmill
