// `bitmill bench`: tokens a second by the wall clock, on the engine that `run` uses.
#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>

#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/error.h"
#include "base/sizes.h"
#include "session/loaded_model.h"

namespace bitmill::cli {
namespace {

constexpr double kMaxTokens = 1 << 28;

struct Test {
  bool decode = false;
  int64_t tokens = 0;
  int64_t batch = 0;
  int64_t depth = 0;

  [[nodiscard]] const char* name() const { return decode ? "decode" : "prefill"; }
  /// A decode test feeds one token and draws `tokens`, so that it is exactly that many steps of single rows.
  [[nodiscard]] int64_t fed() const { return decode ? 1 : tokens; }
  [[nodiscard]] int64_t drawn() const { return decode ? tokens : 1; }
  [[nodiscard]] int64_t context(int64_t asked) const { return asked > 0 ? asked : depth + fed() + drawn(); }
  [[nodiscard]] int64_t cache_tokens(int64_t asked) const {
    return checked_mul(round_up(context(asked), kPageTokens), batch);
  }
};

struct Timing {
  double tokens_per_second = 0;
  int64_t drawn = 0;
  int64_t steps = 0;  // summed over the sequences
  int64_t expert_hits = 0;
  int64_t expert_misses = 0;
};

double median_of(const std::vector<double>& sorted) {
  return std::midpoint(sorted[(sorted.size() - 1) / 2], sorted[sorted.size() / 2]);
}

/// Times one test. Each sequence has random tokens of its own, the first `depth` of them already in the cache.
class Trial {
 public:
  Trial(const LoadedModel& model, const Test& test, int64_t context, Request request, std::optional<double> accept)
      : model_(model),
        engine_(model.make_engine(test.context(context), test.batch, test.cache_tokens(context), accept)),
        test_(test),
        request_(std::move(request)),
        any_token_(0, static_cast<int32_t>(model.network().vocab - 1)),
        prompts_(test.batch) {
    fill_prompts(0, test.depth);
  }

  Timing run() {
    if (test_.depth > 0) {  // each time, since the last run may have used up a window or a recurrent state
      fill_prompts(test_.depth, 0);
      generate(1, true);
    }
    fill_prompts(test_.depth, test_.fed());
    const int64_t accepted_before = engine_->stats().accepted_tokens;
    const ExpertCounts before = model_.expert_counts().value_or(ExpertCounts());
    const auto start = std::chrono::steady_clock::now();
    const int64_t cached = generate(test_.drawn(), false);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (cached < test_.depth * test_.batch) {
      fail(ErrorKind::out_of_memory, "the cache cannot keep {} sequences at depth {}", test_.batch, test_.depth);
    }
    const int64_t drawn = test_.drawn() * test_.batch;
    const ExpertCounts after = model_.expert_counts().value_or(ExpertCounts());
    return {static_cast<double>(test_.tokens * test_.batch) / elapsed.count(), drawn,
            drawn - (engine_->stats().accepted_tokens - accepted_before), after.hits - before.hits,
            after.misses - before.misses};
  }

 private:
  void fill_prompts(int64_t kept, int64_t added) {
    for (std::vector<int32_t>& prompt : prompts_) {
      prompt.resize(kept);
      if (added == 0) continue;
      prompt.push_back(static_cast<int32_t>(branches_++ % (any_token_.max() + 1)));  // so that none of it is cached
      while (std::ssize(prompt) < kept + added) prompt.push_back(any_token_(random_));
    }
  }

  /// Returns how many tokens came from the cache.
  int64_t generate(int64_t tokens, bool keeps_state) {
    request_.max_tokens = tokens;
    request_.stable_tokens = keeps_state ? test_.depth : 0;
    const int64_t cached_before = engine_->stats().cached_tokens;
    for (const std::vector<int32_t>& prompt : prompts_) {
      ++request_.sampling.seed;
      request_.prompt = prompt;
      engine_->submit(request_);
    }
    int64_t drawn = 0;
    while (engine_->busy()) {
      for (const Drawn& token : engine_->step()) {
        token.throw_if_failed();
        ++drawn;
      }
    }
    if (drawn != tokens * test_.batch) {
      fail(ErrorKind::invalid_argument, "a context of {} tokens is too short for {} at depth {}", engine_->context(),
           tokens, test_.depth);
    }
    return engine_->stats().cached_tokens - cached_before;
  }

  const LoadedModel& model_;
  std::unique_ptr<Engine> engine_;
  Test test_;
  Request request_;
  std::mt19937 random_;
  int64_t branches_ = 0;
  std::uniform_int_distribution<int32_t> any_token_;
  std::vector<std::vector<int32_t>> prompts_;
};

class Bench final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("-p,--prompt-tokens", prompts_, "Prompt lengths to time; 0 skips prefill", {0, kMaxTokens});
    options.add("-n,--new-tokens", answers_, "Answer lengths to time; 0 skips decode", {0, kMaxTokens});
    options.add("-d,--depth", depths_, "Tokens already in each sequence's cache", {0, kMaxTokens});
    options.add("-b,--batch", batches_, "Sequences at once", {1, 4096});
    options.add("-r,--repetitions", repetitions_, "Timed runs of each test, after warming up", {1, 1e6});
    options.flag("--json", json_, "Print a JSON array instead of a table");
    model_.declare_speculation(options, /*by_default=*/false);
    options.add("--accept", accept_, "Guess for real, but take each guess as right with this probability", {0, 1});
    options.flag("--compare", compares_, "Time each test with --speculate off too, and give the ratio");
    add_sampling_options(options, sampling_);
    options.add("--repetition-penalty", penalty_, "To time draws that depend on the last token; 1 is none",
                {1e-3, 1e3});
  }

  void run() override {
    if (model_.follow()) return;
    if (accept_ && model_.speculate == 0) throw UsageError("--accept needs guesses, and --speculate turns them off");
    if (accept_ && !model_.speculate) model_.speculate = kAutoDraftTokens;
    const ModelOptions options = model_.complete();
    const bool speculates = options.speculate != 0 || !options.draft.empty();
    if (compares_ && (!speculates || options.nodes.count > 1)) {
      throw UsageError("--compare needs --speculate, --draft or --accept, and one node");
    }
    const std::vector<double> plain = compares_ ? plain_rates(options) : std::vector<double>();
    LoadedModel model(model_.model, options);
    load(model, options);
    const bool caches = model.expert_counts().has_value();
    const std::string device = model.device().name();
    note(fmt::format("{}: {}; {} of weights", device, model.device().description(),
                     memory_text(model.network().weights.bytes())));
    if (accept_) {
      note(fmt::format(
          "not a real acceptance: guesses {} are made and checked, but each counts as right with probability {}",
          model.network().draft_head ? "of the draft head"
          : options.draft.empty()    ? "from n-grams"
                                     : "of the draft model",
          *accept_));
    }
    if (!json_) {
      print(fmt::format("test      tokens  batch   depth    tokens/s     slowest     fastest{}{}{}\n",
                        speculates ? " tokens/step" : "", compares_ ? "       plain   ratio" : "",
                        caches ? " expert hits" : ""));
    }
    std::string entries;
    for (size_t index = 0; const Test& test : tests()) {
      const auto [rates, total] = measure(model, test, accept_);
      const double baseline = compares_ ? plain[index++] : 0;
      const double per_step = static_cast<double>(total.drawn) / static_cast<double>(total.steps);
      const double hit_rate =
          static_cast<double>(total.expert_hits) / std::max<int64_t>(total.expert_hits + total.expert_misses, 1);
      const double median = median_of(rates);
      std::string extra = speculates ? fmt::format(R"(, "tokens_per_step": {:.4g})", per_step) : "";
      if (accept_) extra += fmt::format(R"(, "assumed_acceptance": {})", *accept_);
      if (compares_) extra += fmt::format(R"(, "plain_tok_per_s": {:.7g})", baseline);
      if (caches) extra += fmt::format(R"(, "expert_hit_rate": {:.4g})", hit_rate);
      entries += fmt::format(
          R"({}  {{"test": "{}", "tokens": {}, "batch": {}, "depth": {}, "tok_per_s": {:.7g}, "device": "{}"{}}})",
          entries.empty() ? "" : ",\n", test.name(), test.tokens, test.batch, test.depth, median, device, extra);
      if (json_) continue;
      print(fmt::format("{:8}{:8}{:7}{:8}{:12.1f}{:12.1f}{:12.1f}{}{}{}\n", test.name(), test.tokens, test.batch,
                        test.depth, median, rates.front(), rates.back(),
                        speculates ? fmt::format("{:12.2f}", per_step) : "",
                        compares_ ? fmt::format("{:12.1f}{:8.3f}", baseline, median / baseline) : "",
                        caches ? fmt::format("{:12.2f}", hit_rate) : ""));
    }
    if (json_) print(fmt::format("[\n{}\n]\n", entries));
  }

 private:
  [[nodiscard]] std::vector<Test> tests() const {
    std::vector<Test> all;
    for (const bool decode : {false, true}) {
      for (const int64_t tokens : decode ? answers_ : prompts_) {
        for (const int64_t batch : batches_) {
          for (const int64_t depth : depths_) all.push_back({decode, tokens, batch, depth});
        }
      }
    }
    std::erase_if(all, [](const Test& test) { return test.tokens == 0; });
    return all;
  }

  /// With room for the largest of the tests.
  void load(LoadedModel& model, ModelOptions options) const {
    const int64_t asked = options.context;
    Capacity capacity;
    for (const Test& test : tests()) {
      options.context = std::max(options.context, test.context(asked));
      capacity = {std::max(capacity.slots, test.batch), std::max(capacity.cache_tokens, test.cache_tokens(asked))};
    }
    model.load(options, capacity);
  }

  /// From a model of its own, which has no head, and is gone before the other is loaded.
  [[nodiscard]] std::vector<double> plain_rates(ModelOptions options) const {
    options.speculate = 0;
    options.draft.clear();
    LoadedModel model(model_.model, options);
    load(model, options);
    std::vector<double> rates;
    for (const Test& test : tests()) rates.push_back(median_of(measure(model, test, {}).first));
    return rates;
  }

  /// The runs' rates, sorted, and the sums of their counts.
  [[nodiscard]] std::pair<std::vector<double>, Timing> measure(const LoadedModel& model, const Test& test,
                                                               std::optional<double> accept) const {
    const Sampling sampling{sampling_.temperature.value_or(0), sampling_.top_k.value_or(0), sampling_.top_p.value_or(1),
                            sampling_.min_p.value_or(0), sampling_.seed.value_or(0)};
    ProgressBar bar(fmt::format("{} {}", test.name(), test.tokens));
    Trial trial(model, test, model_.options.context, {.sampling = sampling, .penalties = {penalty_}}, accept);
    trial.run();                                                        // compiles the kernels and touches the memory
    if (model.device().is_asynchronous() && !test.decode) trial.run();  // a recurring step gets a graph
    std::vector<double> rates;
    Timing total;
    for (int64_t i = 0; i < repetitions_; ++i) {
      bar.update(i, repetitions_);
      const Timing timing = trial.run();
      rates.push_back(timing.tokens_per_second);
      total.drawn += timing.drawn;
      total.steps += timing.steps;
      total.expert_hits += timing.expert_hits;
      total.expert_misses += timing.expert_misses;
    }
    std::ranges::sort(rates);
    return {rates, total};
  }

  ModelArguments model_;
  GenerateOptions sampling_;
  std::vector<int64_t> prompts_{512};
  std::vector<int64_t> answers_{128};
  std::vector<int64_t> depths_{0};
  std::vector<int64_t> batches_{1};
  int64_t repetitions_ = 5;
  std::optional<float> accept_;
  float penalty_ = 1;
  bool compares_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_bench() { return std::make_unique<Bench>(); }

}  // namespace bitmill::cli
