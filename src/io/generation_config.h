// How a checkpoint's publisher wants text to be generated: generation_config.json, or the same settings in GGUF.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "io/json.h"

namespace bitmill {

class Checkpoint;

/// The fields have the names and the meaning that `transformers` gives them. Numbers are within their range. Token
/// ids are not negative, but may lie beyond the vocabulary.
struct GenerationConfig {
  struct SequenceBias {
    std::vector<int32_t> tokens;  // the last gets the bias when the others have just been seen
    float bias = 0;
  };

  /// A setting that would change the text, and that bitmill does not have.
  struct Unapplied {
    enum Kind {
      search,   // takes the place of drawing a token
      sampler,  // matters only if tokens are drawn at random
      rule,     // holds however they are chosen
    };
    const char* name;
    Kind kind;
  };

  std::optional<bool> do_sample;
  std::optional<float> temperature;
  std::optional<int32_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int32_t> penalty_last_n;  // llama.cpp's: the three penalties see only this many tokens
  std::vector<int32_t> suppress_tokens;
  std::vector<int32_t> begin_suppress_tokens;
  std::vector<std::vector<int32_t>> bad_words_ids;
  std::vector<SequenceBias> sequence_bias;
  std::optional<int32_t> no_repeat_ngram_size;
  std::optional<int32_t> min_length;  // counts the prompt too
  std::optional<int32_t> min_new_tokens;
  std::optional<int32_t> max_new_tokens;
  std::vector<std::string> stop_strings;
  std::vector<int32_t> end_tokens;  // those of config.json too. `Tokenizer::end_tokens` adds the tokenizer's own
  std::vector<Unapplied> unapplied;
};

/// Throws `bad_file`, naming the setting, for a value of the wrong type.
GenerationConfig read_generation_config(const Checkpoint& checkpoint);

/// The settings as generation_config.json holds them, whatever the kind of checkpoint. The unapplied ones too.
Json generation_settings(const Checkpoint& checkpoint);

using GenerationKey = std::pair<std::string, std::variant<int32_t, float, std::string, std::vector<int32_t>>>;
/// The same as GGUF keys: llama.cpp's where it has one, and the rest as JSON under `bitmill.generation_config`.
std::vector<GenerationKey> generation_gguf_keys(const Checkpoint& checkpoint);

}  // namespace bitmill
