// The values of tokenizer.ggml.pre, and what each stands for.
#include "text/tokenizer/recipes.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/steps.h"

namespace bitmill::text {
namespace {

std::string llama3_words(std::string_view letters, std::string_view digits) {
  return fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{0}]+|{1}|)"
                     R"( ?[^\s{0}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     letters, digits);
}

/// Cuts where lower case turns to upper.
std::string cased_words(std::string_view ending, std::string_view digits) {
  return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     R"([^\r\n\p{L}\p{N}]?)", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
                     ending, digits);
}

/// Like those, but Chinese characters make words of their own. PCRE2's versions disagree on what \p{Han} holds.
std::string kimi_words() {
  constexpr std::string_view kHan =
      R"([\u2E80-\u2E99\u2E9B-\u2EF3\u2F00-\u2FD5\u3005\u3007\u3021-\u3029\u3038-\u303B\u3400-\u4DBF\u4E00-\u9FFF)"
      R"(\uF900-\uFA6D\uFA70-\uFAD9\x{16FE2}\x{16FE3}\x{16FF0}\x{16FF1}\x{20000}-\x{2FA1D}\x{30000}-\x{323AF}])";
  const auto cased = [&](std::string_view cases) {
    return fmt::format(R"((?:(?!{})[{}\p{{Lm}}\p{{Lo}}\p{{M}}]))", kHan, cases);
  };
  return fmt::format(R"({0}+|{1}{2}*{3}+{4}|{1}{2}+{3}*{4}|\p{{N}}{{1,3}}|)"
                     R"( ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     kHan, R"([^\r\n\p{L}\p{N}]?)", cased(R"(\p{Lu}\p{Lt})"), cased(R"(\p{Ll})"),
                     "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
}

}  // namespace

std::vector<Recipe> all_recipes() {
  constexpr std::string_view kLetter = R"(\p{L})";
  constexpr std::string_view kDigit = R"(\p{N})";
  constexpr std::string_view kThreeDigits = R"(\p{N}{1,3})";
  const std::string gpt2(kGpt2Words);
  const std::string llama3 = llama3_words(kLetter, kThreeDigits);
  const std::string qwen2 = llama3_words(kLetter, kDigit);
  const std::string unpunctuated = R"( ?[^(\s|.,!?…。，、।۔،)]+)";
  // Letters that have a case, but for some scripts and blocks.
  const std::string cased = R"([^\P{L&}\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C8F\u2D00-\u2D2F\uA790-\uA7FF\uAB30-\uAB6F)"
                            R"(\x{10570}-\x{105BF}\x{10D40}-\x{10D8F}\x{16E40}-\x{1DFFF}])";
  const std::string east_asian = R"([\u0800-\u9FA5\uAC00-\uD7FF]+)";
  // A run of line breaks, with all that comes before the next. llama.cpp cuts CR LF in two instead.
  const std::string from_line_breaks = R"(\r?\n[\s\S]*?(?:(?<!\n)(?=\r\n)|(?<![\r\n])(?=\n)|\z))";
  return {
      {{"gpt-2", "phi-2", "roberta-bpe", "exaone4", "a.x-4.0", "gigachat", "mellum", "trillion"}, {gpt2}},
      {{"mpt", "olmo"}, {gpt2}, /*nfc=*/true},
      {{"smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"}, {std::string(kDigit), gpt2}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "midm-2.0"},
       .patterns = {llama3},
       .whole_words = true,
       .add_bos = true},
      {{"smaug-bpe", "dbrx"}, {llama3}},
      {{"qwen2", "deepseek-r1-qwen", "f2llmv2"}, {qwen2}, /*nfc=*/true},
      {{"stablelm2", "megrez", "kormo"}, {qwen2}},
      {{"laguna"}, {from_line_breaks, qwen2}},
      {{"qwen35"}, {llama3_words(R"(\p{L}\p{M})", kDigit)}, /*nfc=*/true},
      {.names = {"tekken", "pixtral"}, .patterns = {cased_words("", kDigit)}, .whole_words = true, .add_bos = true},
      {{"gpt-4o", "llama4", "kanana2"}, {cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", kThreeDigits)}},
      {{"deepseek-coder"}, {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", east_asian, std::string(kDigit)}},
      {{"deepseek-llm"},
       {R"([\r\n])", R"(\s?)" + cased + "+", R"(\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+)",
        R"((?<!\s)\s+$)", east_asian, R"(\p{N}+)"}},
      {{"deepseek-v3"},
       {std::string(kThreeDigits), R"([\u4E00-\u9FA5\u3040-\u30FF]+)",
        R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"}},
      {.names = {"glm4"}, .patterns = {llama3}, .whole_words = true},
      {.names = {"kimi-k2"}, .patterns = {kimi_words()}, .whole_words = true},
      {{"falcon"}, {std::string(kPunctuation) + "+", gpt2, "[0-9]{3}"}},
      {{"bloom", "poro-chat", "gpt3-finnish"}, {unpunctuated}},
      {{"viking"}, {unpunctuated, std::string(kDigit)}},
  };
}

Recipe find_recipe(std::string_view name) {
  for (const Recipe& recipe : all_recipes()) {
    if (std::ranges::count(recipe.names, name) > 0) return recipe;
  }
  fail(ErrorKind::unsupported, "the pre-tokenizer \"{}\" (tokenizer.ggml.pre) is not supported", name);
}

std::vector<int32_t> well_known_end_tokens(const Vocabulary& vocabulary) {
  std::vector<int32_t> ids;
  // In Harmony, which has `<|return|>`, `<|end|>` only ends one channel's message.
  const char* end = vocabulary.find("<|return|>") == kNoToken ? "<|end|>" : "<|return|>";
  for (const char* name : {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
                           "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", end, "<|call|>", "<|eot|>", "<EOT>",
                           "<end_of_utterance>", "<｜end▁of▁sentence｜>"}) {
    const int32_t id = vocabulary.find(name);
    if (id != kNoToken && vocabulary.kind(id) != TokenKind::unused) ids.push_back(id);
  }
  return ids;
}

}  // namespace bitmill::text
