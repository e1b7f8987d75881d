#include "server/metrics.h"

#include <fmt/core.h>

namespace bitmill::server {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP bitmill_{0} {2}\n# TYPE bitmill_{0} {1}\n", name, type, help);
}

std::string single(std::string_view name, int64_t value, std::string_view help) {
  return heading(name, name.ends_with("_total") ? "counter" : "gauge", help) +
         fmt::format("bitmill_{} {}\n", name, value);
}

}  // namespace

void Histogram::add(double seconds) {
  for (size_t i = 0; i < kBounds.size(); ++i) within_[i] += seconds <= kBounds[i] ? 1 : 0;
  ++count_;
  sum_ += seconds;
}

std::string Histogram::text(std::string_view name, std::string_view help) const {
  std::string lines = heading(name, "histogram", help);
  for (size_t i = 0; i < kBounds.size(); ++i) {
    lines += fmt::format("bitmill_{}_bucket{{le=\"{}\"}} {}\n", name, kBounds[i], within_[i]);
  }
  return lines + fmt::format("bitmill_{0}_bucket{{le=\"+Inf\"}} {1}\nbitmill_{0}_sum {2}\nbitmill_{0}_count {1}\n",
                             name, count_, sum_);
}

void Metrics::update(const EngineStats& before, const EngineStats& now) {
  using S = EngineStats;
  for (const auto field :
       {&S::waiting, &S::running, &S::pages_free, &S::pages_in_use, &S::pages_cached, &S::steps, &S::preemptions,
        &S::prompt_tokens, &S::cached_tokens, &S::generated_tokens, &S::drafted_tokens, &S::accepted_tokens}) {
    engine.*field += now.*field - before.*field;
  }
}

std::string Metrics::text() const {
  std::string lines = heading("responses_total", "counter", "Requests by how they ended; 499 is a client that left.");
  for (const auto& [key, count] : responses) {
    lines += fmt::format("bitmill_responses_total{{route=\"{}\",status=\"{}\"}} {}\n", key.first, key.second, count);
  }
  lines += single("connections", connections, "Open connections.");
  lines += single("body_bytes", body_bytes, "Of the requests that are arriving or wait to be read.");
  lines += single("sequences_held", held, "Sequences that count towards --parallel plus --max-queue.");
  lines += single("sequences_running", engine.running, "Sequences in the batch.");
  lines += single("sequences_waiting", engine.waiting, "Sequences that wait for a slot or for pages.");
  lines += heading("cache_pages", "gauge", "Pages of the KV cache.");
  for (const auto& [state, count] :
       {std::pair{"free", engine.pages_free}, {"in_use", engine.pages_in_use}, {"cached", engine.pages_cached}}) {
    lines += fmt::format("bitmill_cache_pages{{state=\"{}\"}} {}\n", state, count);
  }
  lines += single("steps_total", engine.steps, "Steps of the engine.");
  lines += single("preemptions_total", engine.preemptions, "Sequences that were set aside for want of pages.");
  lines += single("prompt_tokens_total", engine.prompt_tokens, "Prompt tokens of sequences that have begun.");
  lines += single("cached_tokens_total", engine.cached_tokens, "Prompt tokens that were found in the cache.");
  lines += single("generated_tokens_total", engine.generated_tokens, "Tokens drawn.");
  lines += single("drafted_tokens_total", engine.drafted_tokens, "Tokens guessed by speculation.");
  lines += single("accepted_tokens_total", engine.accepted_tokens, "Guesses that were right.");
  lines += first_token.text("time_to_first_token_seconds", "From a whole request to its first token.");
  lines += per_token.text("time_per_token_seconds", "The mean of each answer, after the request's first token.");
  return lines + duration.text("request_seconds", "From a whole request to the end of its answer.");
}

}  // namespace bitmill::server
