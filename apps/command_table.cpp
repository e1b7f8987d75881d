// Every command, in the order of the help.
#include <vector>

#include "apps/command.h"

namespace bitmill::cli {

// Each is defined in commands/NAME.cpp.
std::unique_ptr<Command> make_bench();
std::unique_ptr<Command> make_embed();
std::unique_ptr<Command> make_imatrix();
std::unique_ptr<Command> make_inspect();
std::unique_ptr<Command> make_kernels();
std::unique_ptr<Command> make_list();
std::unique_ptr<Command> make_logits();
std::unique_ptr<Command> make_perplexity();
std::unique_ptr<Command> make_pull();
std::unique_ptr<Command> make_quantize();
std::unique_ptr<Command> make_rerank();
std::unique_ptr<Command> make_rm();
std::unique_ptr<Command> make_run();
std::unique_ptr<Command> make_selftest();
std::unique_ptr<Command> make_serve();
std::unique_ptr<Command> make_template();
std::unique_ptr<Command> make_tokenize();
std::unique_ptr<Command> make_transcribe();

std::span<const CommandEntry> command_table() {
  static const std::vector<CommandEntry> table = {
      {"run",
       "Answer a prompt, or chat",
       make_run,
       {{"Chat with a model from the hub", "HuggingFaceTB/SmolLM2-135M-Instruct"},
        {"One answer, the same every time", "model.gguf -p 'Why is the sky blue?' --temp 0"}}},
      {"serve",
       "Serve models through the OpenAI, Anthropic and Ollama APIs, with a chat page",
       make_serve,
       {{"On http://127.0.0.1:8080/v1", "HuggingFaceTB/SmolLM2-135M-Instruct"},
        {"Each loaded when a request names it", "chat.gguf coder.gguf sentence-transformers/all-MiniLM-L6-v2"},
        {"To other machines, with a key", "model.gguf --host 0.0.0.0 --api-key SECRET --parallel 64"}}},
      {"embed",
       "Print a vector for each line of a text",
       make_embed,
       {{"One JSON array a line", "sentence-transformers/all-MiniLM-L6-v2 --file lines.txt"}}},
      {"rerank",
       "Print how well each line of a text answers a query",
       make_rerank,
       {{"One score a line", "cross-encoder/ms-marco-MiniLM-L6-v2 --query 'Why is the sky blue?' --file lines.txt"}}},
      {"transcribe",
       "Print the speech in an audio file",
       make_transcribe,
       {{"As text", "openai/whisper-small talk.mp3"},
        {"English subtitles for German speech",
         "openai/whisper-small talk.flac --language de --translate --format srt"}}},
      {"quantize",
       "Write a float model as a quantized GGUF file or MLX folder",
       make_quantize,
       {{"A GGUF file for llama.cpp", "HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --format Q4_K_M"},
        {"A folder for mlx-lm", "model-f16.gguf model-mlx --format mlx-4 --group 32"}}},
      {"imatrix",
       "Measure which weights matter most, for quantize",
       make_imatrix,
       {{"Then give it to quantize --imatrix", "model-f16.gguf --file book.txt -o imatrix.gguf"}}},
      {"pull",
       "Download a model, or bring it up to date",
       make_pull,
       {{"Print where it lies", "HuggingFaceTB/SmolLM2-135M-Instruct"},
        {"One GGUF model of a repository", "hf.co/owner/repo:Q4_K_M"}}},
      {"list", "List the models in the Hugging Face cache", make_list, {{"Names and sizes", ""}}},
      {"rm",
       "Remove a model from the Hugging Face cache",
       make_rm,
       {{"All of a repository", "owner/repo"}, {"One GGUF model of it", "owner/repo:Q4_K_M"}}},
      {"bench",
       "Measure prefill and decode speed",
       make_bench,
       {{"Two prompt lengths, and 128 decoded tokens", "model.gguf -p 512,4096 -n 128"},
        {"Decode 32 sequences at once", "model.gguf -p 0 -b 32 --json"}}},
      {"perplexity",
       "Measure how well the model predicts a text",
       make_perplexity,
       {{"In windows of 2,048 tokens", "model.gguf --file book.txt -c 2048"}}},
      {"logits",
       "Write the logits for a list of token ids",
       make_logits,
       {{"A float32 array of [3, vocabulary]", "model.gguf --ids 1,2,3 -o logits.npy"}}},
      {"inspect",
       "Show a checkpoint's formats and memory needs, or decode a tensor",
       make_inspect,
       {{"What the file holds, and the memory that it needs", "model.gguf"},
        {"One tensor as float32", "model.gguf --tensor token_embd.weight -o table.npy"}}},
      {"tokenize",
       "Print the token ids of a text",
       make_tokenize,
       {{"With no BOS or EOS added", "model.gguf --file notes.txt --no-special"}}},
      {"template",
       "Print the prompt that a chat request becomes",
       make_template,
       {{"Try a template of your own", "model.gguf --request chat.json --template mine.jinja"}}},
      {"kernels",
       "Write the generated GPU kernels as text",
       make_kernels,
       {{"The PTX that an H100 would get for this model", "model.gguf --target sm_90a -o ptx"}}},
      {"selftest",
       "Run every op and format on a device against the reference",
       make_selftest,
       {{"Check the first NVIDIA GPU", "--device cuda"}, {"One format on the CPU", "--device cpu --filter /Q4_K/"}}},
  };
  return table;
}

}  // namespace bitmill::cli
