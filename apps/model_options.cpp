// Declares the shared options, and shows a model's loading on standard error.
#include "apps/model_options.h"

#include <memory>

#include "apps/input.h"
#include "apps/output.h"
#include "base/environment.h"
#include "base/strings.h"
#include "session/loaded_model.h"

namespace bitmill::cli {

void ModelArguments::declare(Options& parser) {
  add_model_argument(parser, model);
  declare_loading(parser);
  one_adapter = true;
}

void ModelArguments::declare_loading(Options& parser) {
  device.declare(parser);
  add_gpu_memory_option(parser, options.gpu_memory);
  parser.add("--nodes", options.nodes.count, "Split the model over this many processes, which share $BITMILL_SECRET",
             {1});
  parser.add("--node-rank", options.nodes.rank, "Which of them this is; 0 gives the results", {0});
  parser.add("--master", options.nodes.master, "Where they meet: node 0's HOST:PORT");
  parser.add("-c,--context", options.context, "Tokens in one sequence (default: the model's, if memory allows)", {0});
  parser.choice("--kv-type", options.kv_type, "How the KV cache is stored", {"f16", "int8"});
  parser.add("--quantize", options.quantize,
             "Quantize float weights at load, to a mix or format: Q4_K_M, Q8_0, mlx-4, ...");
  parser.repeated("--lora", options.lora, "An adapter: a PEFT folder or a GGUF file. `serve` takes several");
  parser.flag("--deterministic", options.deterministic, "Give the same bits whatever is batched, cached or guessed");
}

void ModelArguments::declare_speculation(Options& parser, bool by_default) {
  Option& option = parser.add("--speculate", speculate,
                              "Guess up to N tokens ahead, and check them in one step; auto guesses while that pays",
                              {0, kMaxDraftTokens});
  option.type = "auto|off|N";
  option.fallback = by_default ? "auto" : "off";
  option.set = [this, number = option.set](const std::string& text) {
    if (text != "auto") return number(text == "off" ? "0" : text);
    speculate = kAutoDraftTokens;
  };
  if (by_default) speculate = kAutoDraftTokens;
  parser.add("--draft", options.draft,
             "A small model or a draft head that guesses (default: the model's own head, or n-grams)");
}

void ModelArguments::declare_template(Options& parser) {
  parser.add("--template", template_file, "A Jinja file to use instead of the model's chat template");
}

void ModelArguments::declare_projector(Options& parser) {
  parser.add("--mmproj", options.projector, "The file with a GGUF model's vision tower (default: the one beside it)");
}

ModelOptions ModelArguments::complete() const {
  if (one_adapter && options.lora.size() > 1) throw UsageError("only `serve` can choose among several --lora");
  ModelOptions result = options;
  result.device = device.device;
  result.threads = device.threads;
  result.speculate = speculate.value_or(0);
  if (speculate == 0) result.draft.clear();
  result.nodes.secret = trimmed(environment({"BITMILL_SECRET"}));
  result.chat_template = read_source(template_file);
  result.on_note = [](std::string_view text) { note("note: " + std::string(text)); };
  result.on_progress = [bar = std::shared_ptr<ProgressBar>()](std::string_view task, int64_t done,
                                                              int64_t total) mutable {
    if (!bar) bar = std::make_shared<ProgressBar>(std::string(task));
    bar->update(done, total, std::to_string(done >> 20) + " MiB");
    if (done == total) bar.reset();
  };
  return result;
}

bool ModelArguments::follow() const {
  if (options.nodes.rank == 0) return false;
  const ModelOptions all = complete();
  LoadedModel(model, all).follow(all);
  return true;
}

void add_sampling_options(Options& parser, GenerateOptions& options) {
  parser.add("--temp", options.temperature, "Temperature; 0 is greedy", {0, 1e6});
  parser.add("--top-k", options.top_k, "Keep the K likeliest tokens; 0 keeps all", {0});
  parser.add("--top-p", options.top_p, "Keep the likeliest tokens up to this share", {0, 1});
  parser.add("--min-p", options.min_p, "Keep tokens at least this likely, relative to the likeliest", {0, 1});
  parser.add("--seed", options.seed, "Makes sampling repeatable");
}

}  // namespace bitmill::cli
