// What a GGUF file leaves unsaid about its tokenizer, for the reader and for conversion.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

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

/// A conversion keeps one end token and loses the others of generation_config.json, so they are known by their text.
inline constexpr std::array kEndTokens = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>",
                                          "<|eot_id|>",    "<|eom_id|>", "<end_of_turn>",
                                          "<eos>",         "<turn|>",    "<|tool_response>"};

}  // namespace bitmill::text
