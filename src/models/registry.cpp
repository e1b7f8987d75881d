// Which family runs which architecture.
#include <array>
#include <string_view>

#include "base/error.h"
#include "models/families.h"

namespace bitmill {
namespace {

struct Family {
  std::string_view gguf;  // general.architecture; empty if GGUF has no name of its own for it
  std::string_view hf;    // model_type
  void (*describe)(Builder&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"llama", "llama", describe_llama},
    {"", "mistral", describe_llama},
    {"", "mixtral", describe_mixtral},
    {"qwen2", "qwen2", describe_qwen2},
    {"qwen3", "qwen3", describe_qwen3},
    {"qwen3moe", "qwen3_moe", describe_qwen3_moe},
});

}  // namespace

Network describe_network(const Checkpoint& checkpoint, const Format* quantize) {
  const Settings settings(checkpoint);
  std::string known;
  for (const Family& family : kFamilies) {
    const std::string_view name = settings.is_gguf() ? family.gguf : family.hf;
    if (name == settings.architecture()) {
      Builder builder(checkpoint, quantize);
      family.describe(builder);
      return std::move(builder.network());
    }
    if (!name.empty()) known += fmt::format("{}{}", known.empty() ? "" : ", ", name);
  }
  fail(ErrorKind::unsupported, "{}: the architecture '{}' is not supported; these are: {}", checkpoint.path().string(),
       settings.architecture(), known);
}

}  // namespace bitmill
