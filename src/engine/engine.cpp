// Sizes the engine, and checks what callers give it.
#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/scheduler.h"

namespace bitmill {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;
constexpr float kLargestBias = 1e30F;
constexpr int64_t kLongestNgram = 1024;  // each draw compares up to this many tokens for each of the text's

std::unique_ptr<Drafter> make_drafter(Device& device, const EngineOptions& options, const MemoryPlan& plan) {
  if (options.draft_tokens == 0 || plan.model.limits.drafts) return nullptr;
  if (options.draft == nullptr) return make_ngram_drafter();
  if (options.draft->host_inputs.width > 0) {
    fail(ErrorKind::unsupported, "a model with an n-gram table cannot be a draft");
  }
  return make_model_drafter(device, *options.draft, plan.draft, options.kv_type);
}

}  // namespace

void Drawn::throw_if_failed() const {
  if (finish == Finish::not_finite) fail_not_finite();
  if (!failed()) return;
  fail(kInvalid, "no token can come next: the request's grammar or bans leave none, or its grammar is too ambiguous");
}

struct Engine::Impl {
  Impl(Device& device, const Network& network, const EngineOptions& options, const MemoryPlan& memory)
      : vocab(network.vocab),
        input_width(network.input_width()),
        joint_spans(network.joint_spans),
        tokens_only(network.tokens_only),
        plan(memory.model),
        scheduler(device, network, plan, options, make_drafter(device, options, memory)) {}

  void check_id(int32_t id) const {
    if (id < 0 || id >= vocab) fail(kInvalid, "the token id {} is out of range: the model has {} ids", id, vocab);
  }

  void check_tokens(std::span<const int32_t> tokens, int64_t room) const {
    if (tokens.empty()) fail(kInvalid, "the prompt has no tokens");
    if (std::ssize(tokens) + room > plan.context) {
      fail(kInvalid, "the prompt has {} tokens, but the context holds {}{}; shorten it or ask for a longer context",
           tokens.size(), plan.context, room > 0 ? ", the answer included" : "");
    }
    for (const int32_t id : tokens) check_id(id);
  }

  void check_bias(int32_t token, float bias) const {
    check_id(token);
    if (!(std::abs(bias) < kLargestBias)) fail(kInvalid, "the logit bias of token {} is out of range: {}", token, bias);
  }

  void check_sequence(std::span<const int32_t> tokens, float bias) const {
    if (tokens.empty()) fail(kInvalid, "a bad word or a biased sequence has no tokens");
    for (const int32_t id : tokens) check_id(id);
    check_bias(tokens.back(), std::isinf(bias) && bias < 0 ? 0 : bias);
  }

  void check_rules(const TokenRules& rules) const {
    if (rules.min_tokens < 0 || rules.no_repeat_ngram_size < 0 || rules.no_repeat_ngram_size > kLongestNgram) {
      fail(kInvalid, "min_tokens ({}) must be 0 or more, and no_repeat_ngram_size ({}) from 0 to {}", rules.min_tokens,
           rules.no_repeat_ngram_size, kLongestNgram);
    }
    for (const std::vector<int32_t>& word : rules.bad_words) check_sequence(word, 0);
    for (const auto& [tokens, bias] : rules.sequence_bias) check_sequence(tokens, bias);
  }

  void check_embeddings(const Request& request) const {
    if (tokens_only && !request.embeddings.empty()) {
      fail(ErrorKind::unsupported, "this model takes only tokens, and no images or other embeddings");
    }
    int64_t end = 0;
    for (const EmbeddingSpan& span : request.embeddings) {
      const int64_t first = span.first;
      const int64_t rows = span.rows(input_width);
      if (rows == 0 || std::ssize(span.values) % input_width != 0 || first < end ||
          first > std::ssize(request.prompt) - rows) {
        fail(kInvalid, "the embeddings at {} must be whole rows of {} values, in order, within the prompt's {} tokens",
             first, input_width, request.prompt.size());
      }
      const int64_t positions = std::ssize(span.positions);
      const auto is_inside = [rows](int32_t position) { return position >= 0 && position < rows; };
      if ((positions != 0 && positions != rows && positions != kPositionAxes * rows) ||
          !std::ranges::all_of(span.positions, is_inside)) {
        fail(kInvalid, "the embeddings at {} need a position from 0 to {} for each row, or none", first, rows - 1);
      }
      if (joint_spans && (rows > plan.limits.rows - plan.limits.sequences || request.prompt_logprobs)) {
        fail(kInvalid, "the {} embeddings at {} must run in one step, which has no room for them", rows, first);
      }
      end = first + rows;
    }
  }

  int64_t vocab;
  int64_t input_width;
  bool joint_spans;
  bool tokens_only;
  NetworkPlan plan;
  Scheduler scheduler;
};

Engine::Engine(Device& device, const Network& network, const EngineOptions& options)
    : impl_(std::make_unique<Impl>(device, network, options, plan_memory(device, network, options))) {}
Engine::~Engine() = default;

int64_t Engine::context() const { return impl_->plan.context; }
int64_t Engine::slots() const { return impl_->plan.limits.sequences; }
int64_t Engine::cache_tokens() const { return impl_->plan.pool.pages * kPageTokens; }

void Engine::check(const Request& request) const {
  impl_->check_tokens(request.prompt, 1);
  request.sampling.check();
  request.penalties.check();
  if (request.max_tokens < 1) fail(kInvalid, "cannot generate {} tokens", request.max_tokens);
  if (const int64_t top = request.logprobs.value_or(0); top < 0 || top > kMaxTopLogprobs) {
    fail(kInvalid, "cannot give the logprobs of the {} likeliest tokens; the limit is {}", top, kMaxTopLogprobs);
  }
  if (std::ssize(request.logit_bias) > kMaxBiases) {
    fail(kInvalid, "the logit bias has {} tokens; the limit is {}", request.logit_bias.size(), kMaxBiases);
  }
  if (request.prompt_logprobs && !request.logprobs) fail(kInvalid, "the prompt's logprobs need `logprobs` too");
  for (const auto& [token, bias] : request.logit_bias) impl_->check_bias(token, bias);
  impl_->check_rules(request.rules);
  impl_->check_embeddings(request);
}

void Engine::limit_vocabulary(int64_t size) { impl_->scheduler.limit_vocabulary(size); }

void Engine::warm_up() {
  invariant(!busy(), "warming up has the engine to itself");
  impl_->scheduler.warm_up();
}

RequestId Engine::submit(Request request) {
  check(request);
  return impl_->scheduler.submit(std::move(request));
}

void Engine::cancel(RequestId request) { impl_->scheduler.cancel(request); }
bool Engine::busy() const { return impl_->scheduler.busy(); }
std::span<const Drawn> Engine::step() { return impl_->scheduler.step(); }
EngineStats Engine::stats() const { return impl_->scheduler.stats(); }

int64_t Engine::cached_tokens(Request request) const { return impl_->scheduler.cached_tokens(std::move(request)); }

void Engine::score(std::span<const int32_t> tokens, int64_t chunk, const LogitSink& sink, bool of_head) {
  if (of_head && !impl_->plan.limits.drafts) fail(kInvalid, "the model has no draft head");
  invariant(!busy(), "scoring has the engine to itself");
  impl_->check_tokens(tokens, 0);
  if (chunk < 1) fail(kInvalid, "a step must feed at least one token, not {}", chunk);
  impl_->scheduler.score(tokens, chunk, sink, of_head);
}

}  // namespace bitmill
