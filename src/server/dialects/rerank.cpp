#include "server/dialects/rerank.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "server/dialects/json_text.h"
#include "session/retrieval.h"

namespace bitmill::server {
namespace {

/// `texts` is empty unless the client wants them back.
std::string results_json(const Vectors& logits, size_t count, const std::vector<std::string>& texts) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::pair(-logits[i][0], i); });
  std::string results;
  for (const size_t i : std::span(order).first(std::min(count, order.size()))) {
    const double score = 1 / (1 + std::exp(-static_cast<double>(logits[i][0])));
    const std::string document =
        texts.empty() ? "" : fmt::format(R"(,"document":{{"text":{}}})", json_string(texts[i]));
    append_item(results, fmt::format(R"({{"index":{},"relevance_score":{}{}}})", i, score, document));
  }
  return results;
}

}  // namespace

Work read_rerank(RequestBody& body, const Target& target) {
  target.session.model().network().require(Output::score);
  const std::string& query = body["query"].text();
  const JsonField documents = body["documents"];
  if (documents.is_empty()) documents.refuse("must be a list of texts that is not empty");
  const int64_t top_n = body["top_n"].integer(0, INT32_MAX).value_or(0);
  const bool returns_texts = body["return_documents"].boolean(false);
  const int64_t keep = read_truncation(body["truncate_prompt_tokens"], target);
  body.ignore({"model", "user"});
  body.refuse_unread();

  const RerankQuery pairs(target.session, query, keep);
  Embedding work;
  std::vector<std::string> texts;
  for (const JsonField& item : documents.items(kMaxInputs)) {
    const JsonField document = item.is_object() ? item["text"] : item;
    work.add(pairs.with(document.text()), document, target.session);
    if (returns_texts) work.held_bytes += std::ssize(texts.emplace_back(document.text()));
  }
  work.respond = [count = top_n > 0 ? top_n : kMaxInputs, texts = std::move(texts), model = target.model,
                  tokens = work.tokens](const Vectors& logits) {
    return fmt::format(R"({{"model":{0},"results":[{1}],"usage":{{"prompt_tokens":{2},"total_tokens":{2}}}}})",
                       json_string(model), results_json(logits, count, texts), tokens);
  };
  return work;
}

}  // namespace bitmill::server
