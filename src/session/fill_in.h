// Fill in the middle: the prompt that asks a code model for what lies between two texts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "session/model_text.h"

namespace bitmill {

struct Gap {
  std::string prefix;
  std::string suffix;
};

/// Both texts stay text. Throws for a model that has no markers for this.
Prompt fill_in_prompt(const Gap& gap, const ModelText& text);
/// What such models write when the gap is filled, beside their usual end tokens.
std::vector<int32_t> fill_in_end_tokens(const ModelText& text);

}  // namespace bitmill
