// What a request may ask for around its draw: changes to the logits, and logprobs.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/cpu_ops.h"

namespace bitmill::cpu {
namespace {

struct LogprobScratch {
  float* logits;
  float* shares;

  LogprobScratch(Carver& carver, const Logprobs& op)
      : logits(carver.take<float>(op.logits.cols)), shares(carver.take<float>(op.logits.cols)) {}
};

void find_logprobs(const Logprobs& op, int64_t row, Context& context, const LogprobScratch& scratch) {
  const int64_t vocab = op.logits.cols;
  const float* given = &element<float>(op.logits, row, 0);
  float* logits = scratch.logits;
  std::replace_copy_if(
      given, given + vocab, logits, [](float v) { return std::isnan(v); }, -std::numeric_limits<float>::infinity());
  const int64_t likeliest = context.kernels.argmax({logits}, vocab);
  const Softmax softmax{{logits, DType::f32, 1, vocab}, {scratch.shares, DType::f32, 1, vocab}};
  context.kernels.softmax(softmax, 0, scratch.shares);
  const float offset = std::log(scratch.shares[likeliest]);
  const auto logprob = [&](int64_t token) { return logits[token] - logits[likeliest] + offset; };

  float* out = &element<float>(op.logprobs, row, 0);
  if (const int32_t token = element<int32_t>(op.tokens, 0, row); context.check(token, vocab)) out[0] = logprob(token);
  if (!op.top) return;
  // An insertion sort that keeps the best; a later token must be strictly better to pass an earlier one.
  int32_t* ids = &element<int32_t>(op.top, row, 0);
  for (int64_t token = 0; token < vocab; ++token) {
    int64_t place = std::min(token, op.top.cols);
    for (; place > 0 && logits[token] > logits[ids[place - 1]]; --place) {
      if (place < op.top.cols) ids[place] = ids[place - 1];
    }
    if (place < op.top.cols) ids[place] = static_cast<int32_t>(token);
  }
  std::transform(ids, ids + op.top.cols, out + 1, logprob);
}

}  // namespace

void execute(const ChangeLogits& op, Context& context) {
  const auto start = [&](int64_t row) {
    return std::min<int64_t>(element<uint32_t>(op.starts, 0, row), op.changes.rows);
  };
  for (int64_t row = 0; row < op.logits.rows; ++row) {
    for (int64_t i = start(row); i < start(row + 1); ++i) {
      LogitChange change;
      std::memcpy(static_cast<void*>(&change), &element<int32_t>(op.changes, i, 0), sizeof change);
      if (!context.check(change.token, op.logits.cols)) continue;
      auto& logit = element<float>(op.logits, row, change.token);
      logit += change.bias;
      logit = (logit > 0 ? logit / change.penalty : logit * change.penalty) + change.addend;
    }
  }
}

ScratchSize scratch_size(const Logprobs& op) { return {.each_thread = measure<LogprobScratch>(op)}; }

void execute(const Logprobs& op, Context& context) {
  context.for_each_row(op.logits.rows, op.logits.cols, [&](int64_t row, int thread) {
    find_logprobs(op, row, context, context.carve_for_thread<LogprobScratch>(thread, op));
  });
}

}  // namespace bitmill::cpu
