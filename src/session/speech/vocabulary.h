// Whisper's control tokens. Their ids move between its versions, so they are found by their text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/speech_rules.h"
#include "session/model_text.h"

namespace bitmill {

struct SpeechVocabulary {
  /// `width` is that of the logits. Throws `bad_file` unless the tokenizer is Whisper's.
  SpeechVocabulary(const ModelText& text, int64_t width);

  /// For "de", "DE" or "de-CH". Throws `invalid_argument`, with the codes that there are.
  [[nodiscard]] int32_t language(std::string_view code) const;
  [[nodiscard]] std::string code_of(int32_t language_token) const;

  Tokenizer tokenizer;
  bool multilingual;
  int32_t start;  // the languages lie between this and the next
  int32_t translate;
  int32_t transcribe;
  int32_t previous;
  int32_t no_timestamps;
  int32_t no_speech;
  SpeechRules rules;
};

}  // namespace bitmill
