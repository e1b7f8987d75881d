// Loads a language model and generates or embeds text with it. Every failure throws `bitmill::Error`.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/conversation.h"
#include "bitmill/error.h"
#include "bitmill/transcription.h"

namespace bitmill {

/// A model that is split over several processes, on one machine or more. Node 0 opens the `Model`, and each other node
/// runs the program `bitmill` with `--node-rank`.
struct Nodes {
  int count = 1;
  int rank = 0;
  std::string master;  // node 0's HOST:PORT
  std::string secret;  // the same on every node, and not empty
};

struct ModelOptions {
  std::string device = "auto";  // auto, cuda[:N], metal, cpu, ref or sim; or several GPUs, as "cuda:0,cuda:1"
  int threads = 0;              // 0: all cores
  int64_t context = 0;          // tokens; 0: the model's own, cut to what memory allows
  std::string kv_type = "f16";  // or "int8"
  std::string quantize;         // a format for float weights, such as "Q4_K"; empty: keep them
  std::string chat_template;    // Jinja source; empty: the model's own
  /// Both are optional, and are called only during construction, by one thread at a time. Progress is in bytes.
  std::function<void(std::string_view task, int64_t done, int64_t total)> on_progress;
  std::function<void(std::string_view note)> on_note;
  bool deterministic = false;  // results are the same to the bit, whatever is cached, guessed or batched with them
  int speculate = 0;           // guess up to this many tokens ahead, at most 15; -1: as many as pay
  std::string draft;  // a small model or a head that guesses, 4 by default; empty: its own head, or the context
  /// LoRA adapters: PEFT folders, GGUF files or hub names. Each is known by its file's name, or given as "NAME=PATH".
  std::vector<std::string> lora{};
  std::string projector{};  // the file with a GGUF model's vision tower; empty: the one beside the model
  /// Fetches a hub model's projector at once, and keeps room for the tower on a GPU. Without it images still work: the
  /// first one fetches the projector, and the tower runs on the CPU if the cache has taken the GPU's memory.
  bool expect_images = false;
  /// The most bytes to take of each GPU; 0: what is free. The rest of the model lies on the host.
  int64_t gpu_memory = 0;
  Nodes nodes{};
};

/// Settings that are left empty come from the checkpoint.
struct GenerateOptions {
  std::optional<int64_t> max_tokens;  // empty: until an end token or the end of the context
  std::optional<float> temperature;   // 0 is greedy
  std::optional<int> top_k;           // 0 keeps all
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<uint64_t> seed;  // empty: a random one
  bool ignore_end_tokens = false;
  std::optional<float> repetition_penalty{};  // on the tokens of the prompt and the answer; 1 is none
  std::optional<float> frequency_penalty{};   // on those of the answer; 0 is none
  std::optional<float> presence_penalty{};
  std::optional<int64_t> min_tokens{};  // no end token comes before this many
  std::vector<std::string> stop{};      // the answer ends before the first of these; reasoning and calls do not
  /// At most one of these three, which the answer is held to. Reasoning stays free.
  std::string json_schema{};
  std::string regex{};
  std::string grammar{};              // GBNF
  std::optional<std::string> lora{};  // an adapter's name, or "" for none; empty: the first, which `logits` also uses
};

enum class StopReason { end_token, max_tokens, context_full, cancelled, stop_string, tool_calls };

struct Generation {
  std::string text;
  std::vector<int32_t> tokens;  // with the end token, if one came
  StopReason stop = StopReason::max_tokens;
  int64_t cached_tokens = 0;  // of the prompt, that an earlier call had left in the cache
  double prompt_seconds = 0;  // until the first token
  double decode_seconds = 0;  // from then on
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // of those
  int64_t prompt_tokens = 0;
  std::string reasoning{};  // only `Model::chat` takes these two out of the text
  std::vector<ToolCall> tool_calls{};

  /// To go on with the conversation.
  [[nodiscard]] Message message() const { return {"assistant", text, reasoning, tool_calls}; }
};

struct EmbedOptions {
  bool truncate = false;   // cut a long text where the model's own library does
  int64_t dimensions = 0;  // if not 0, keep this many, at unit length again if the model normalises
};

struct RerankOptions {
  bool truncate = false;  // as for `embed`; the longer of the two texts is cut first
};

/// Safe to use from several threads; calls that run the model take turns. Their callbacks must not run it again.
class BITMILL_API Model {
 public:
  /// Gets the text of each step: whole UTF-8 characters, often none. Returning false cancels.
  using TextCallback = std::function<bool(std::string_view text)>;
  /// The same for a chat. A call comes whole.
  using ReplyCallback = std::function<bool(const Reply& part)>;
  /// Gets `[rows, vocab_size()]` floats for the tokens from `position` on.
  using LogitsCallback = std::function<void(int64_t position, std::span<const float> logits)>;

  /// `model` is a GGUF file, a folder of MLX or Hugging Face safetensors, or a hub name: `owner/repo[:Q4_K_M]`.
  /// A missing or bad tokenizer or chat template is an error only for the calls that need it.
  explicit Model(std::string_view model, const ModelOptions& options = {});
  ~Model();
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;

  /// As `ModelOptions::device` spells it; never "auto".
  [[nodiscard]] std::string device() const;
  [[nodiscard]] int64_t context() const;
  /// The width of the logits, which may be more than the tokenizer has tokens.
  [[nodiscard]] int64_t vocab_size() const;

  /// With `special`, adds the model's BOS or EOS and reads the text of a control token as that token.
  [[nodiscard]] std::vector<int32_t> tokenize(std::string_view text, bool special = true) const;
  /// Leaves out control tokens.
  [[nodiscard]] std::string detokenize(std::span<const int32_t> tokens) const;
  [[nodiscard]] bool has_chat_template() const;
  /// The prompt that asks for the assistant's next message. Text in the messages never becomes a control token.
  /// An image is only a run of placeholders in it, which `generate` cannot fill: use `chat`.
  [[nodiscard]] std::vector<int32_t> chat_prompt(std::span<const Message> messages) const;
  [[nodiscard]] std::vector<int32_t> chat_prompt(const Conversation& conversation) const;

  /// The assistant's next message. Whatever the prompt shares with the start of the last call's prompt and answer is
  /// not computed again.
  Generation chat(const Conversation& conversation, const GenerateOptions& options = {},
                  const ReplyCallback& on_reply = {});
  /// The same for any prompt. All that the model writes counts as text.
  Generation generate(std::span<const int32_t> prompt, const GenerateOptions& options = {},
                      const TextCallback& on_text = {});

  /// The logits after each token, in order. A step feeds at most `chunk` tokens; 0 is as many as is fastest.
  /// Needs no tokenizer.
  void logits(std::span<const int32_t> tokens, const LogitsCallback& on_logits, int64_t chunk = 0);

  /// A vector for each text, pooled and normalised as the checkpoint says. A text longer than the context is an error.
  /// Only an encoder, such as BERT, can embed, and it has neither `generate` nor `logits`.
  std::vector<std::vector<float>> embed(std::span<const std::string> texts, const EmbedOptions& options = {});
  /// For a cross-encoder: its logit for each document, in their order. Higher is more relevant.
  std::vector<float> rerank(std::string_view query, std::span<const std::string> documents,
                            const RerankOptions& options = {});
  /// CLIP's or SigLIP's vector, of unit length, for each image: the bytes of a JPEG, PNG or WebP file.
  std::vector<std::vector<float>> embed_images(std::span<const std::string> files);

  /// For Whisper. `file` is the contents of a WAV, FLAC, MP3 or Ogg file. Calls from several threads share their steps.
  Transcription transcribe(std::string_view file, const TranscribeOptions& options = {});
  /// The same for one channel, from -1 to 1, with `rate` samples a second.
  Transcription transcribe(std::span<const float> samples, int64_t rate, const TranscribeOptions& options = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace bitmill
