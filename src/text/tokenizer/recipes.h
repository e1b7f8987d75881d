// What a checkpoint leaves unsaid about its tokenizer, for the reader and for conversion.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace bitmill::text {

/// A byte-level tokenizer's steps. The file's own keys override `nfc` and `add_bos`.
struct Recipe {
  std::vector<std::string_view> names;  // values of tokenizer.ggml.pre
  std::vector<std::string> patterns;    // each cuts the words of the one before
  bool nfc = false;
  bool whole_words = false;
  bool add_bos = false;
};

std::vector<Recipe> all_recipes();
/// Throws `unsupported` for an unknown name.
Recipe find_recipe(std::string_view name);

/// The tokens that end an answer by their name, whatever their type. Checkpoints often list only some of their end
/// tokens, and GGUF has keys for three. llama.cpp knows all of these names too.
std::vector<int32_t> well_known_end_tokens(const Vocabulary& vocabulary);

}  // namespace bitmill::text
