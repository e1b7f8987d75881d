#include "session/fill_in.h"

#include <array>

#include "session/field.h"

namespace bitmill {
namespace {

/// The markers before the first text, between the two, and after the second.
struct GapForm {
  std::string_view first, between, last;
  bool suffix_first = false;
};

constexpr std::array kForms{
    GapForm{"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},  // Qwen, CodeGemma
    GapForm{"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},        // StarCoder, Granite
    GapForm{"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},  // DeepSeek
    GapForm{"[SUFFIX]", "[PREFIX]", "", /*suffix_first=*/true},     // Codestral
};

}  // namespace

Prompt fill_in_prompt(const Gap& gap, const ModelText& text) {
  for (const GapForm& form : kForms) {
    if (!text.token_of(form.first) || !text.token_of(form.between)) continue;
    MarkedText prompt{std::string(form.first)};
    prompt.append(form.suffix_first ? gap.suffix : gap.prefix, /*marked=*/true);
    prompt.append(form.between);
    prompt.append(form.suffix_first ? gap.prefix : gap.suffix, /*marked=*/true);
    prompt.append(form.last);
    return {text.tokenizer().encode_prompt(prompt)};
  }
  throw FieldError("`suffix` needs a model that has tokens for filling in the middle, and this one has none", "suffix",
                   "unsupported_parameter");
}

std::vector<int32_t> fill_in_end_tokens(const ModelText& text) {
  std::vector<int32_t> tokens;
  for (const char* end : {"<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>"}) {
    if (const std::optional<int32_t> token = text.token_of(end)) tokens.push_back(*token);
  }
  return tokens;
}

}  // namespace bitmill
