// What a checkpoint says about text besides its tokenizer: the tokens that have a role, and the chat templates.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>

namespace bitmill {
class Checkpoint;
}

namespace bitmill::text {

using NamedTexts = std::map<std::string, std::string, std::less<>>;

struct TokenRole {
  const char* name;
  const char* gguf_name;
};
inline constexpr std::array<TokenRole, 7> kTokenRoles{{{"bos_token", "bos"},
                                                       {"eos_token", "eos"},
                                                       {"unk_token", "unknown"},
                                                       {"sep_token", "seperator"},
                                                       {"pad_token", "padding"},
                                                       {"cls_token", "cls"},
                                                       {"mask_token", "mask"}}};

/// The text of "bos_token", "eos_token" and their like, for those that the model has.
NamedTexts read_named_tokens(const Checkpoint& checkpoint);

/// Jinja sources by name: "default", and for some models "tool_use".
NamedTexts read_chat_templates(const Checkpoint& checkpoint);

}  // namespace bitmill::text
