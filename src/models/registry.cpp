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
  Dialect dialect;
};

constexpr Dialect kQwenNext{.default_context = 32768};
constexpr Dialect kGemma{.default_context = 131072};
constexpr Dialect kGpt2{.embedding = "wte",
                        .layers = "h",
                        .layer_count = "n_layer",
                        .hidden = "n_embd",
                        .heads = "n_head",
                        .context = "n_positions",
                        .default_context = 1024};
constexpr Dialect kBert{.embedding = "embeddings.word_embeddings", .layers = "encoder.layer", .default_context = 512};

constexpr auto kFamilies = std::to_array<Family>({
    {"llama", "llama", describe_llama},
    {"", "mistral", describe_llama},
    {"", "mixtral", describe_mixtral},
    {"qwen2", "qwen2", describe_qwen2},
    {"qwen3", "qwen3", describe_qwen3},
    {"qwen3moe", "qwen3_moe", describe_qwen3_moe},
    {"qwen3next", "qwen3_next", describe_qwen3_next, kQwenNext},
    {"qwen35", "qwen3_5_text", describe_qwen3_5, kQwenNext},
    {"", "qwen3_5", describe_qwen3_5, kQwenNext},
    {"qwen35moe", "qwen3_5_moe_text", describe_qwen3_5_moe, kQwenNext},
    {"", "qwen3_5_moe", describe_qwen3_5_moe, kQwenNext},
    {"gemma3", "gemma3_text", describe_gemma3, kGemma},
    {"", "gemma3", describe_gemma3, kGemma},
    {"gemma4", "gemma4_text", describe_gemma4, kGemma},
    {"", "gemma4", describe_gemma4, kGemma},
    {"", "gemma4_unified_text", describe_gemma4, kGemma},
    {"", "gemma4_unified", describe_gemma4, kGemma},
    {"gpt2", "gpt2", describe_gpt2, kGpt2},
    {"bert", "bert", describe_bert, kBert},
});

}  // namespace

Network describe_network(const Checkpoint& checkpoint, const Format* quantize) {
  const Settings settings(checkpoint);
  // Such weights have the usual names and shapes, but expect each input to be rotated first.
  if (checkpoint.metadata().contains("prism.hadamard.version")) {
    fail(ErrorKind::unsupported, "{}: weights with a Hadamard rotation folded in (prism.hadamard) are not supported",
         checkpoint.path().string());
  }
  std::string known;
  for (const Family& family : kFamilies) {
    const std::string_view name = settings.is_gguf() ? family.gguf : family.hf;
    if (name == settings.architecture()) {
      Builder builder(checkpoint, quantize, family.dialect);
      family.describe(builder);
      return std::move(builder.network());
    }
    if (!name.empty()) known += fmt::format("{}{}", known.empty() ? "" : ", ", name);
  }
  fail(ErrorKind::unsupported, "{}: the architecture '{}' is not supported; these are: {}", checkpoint.path().string(),
       settings.architecture(), known);
}

}  // namespace bitmill
