#include "session/retrieval.h"

#include <algorithm>

#include "base/error.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

constexpr EncodeOptions kPlain{.add_special = false, .parse_special = false};

/// As Python does it, since sentence-transformers does: a sigma that ends a word has a form of its own.
std::string lowered(std::string_view text) {
  const auto is_letter = [](char32_t code) { return unicode::category(code).starts_with('L'); };
  std::string lower;
  char32_t previous = ' ';
  for (size_t at = 0; at < text.size();) {
    const char32_t code = unicode::next(text, at);
    const bool ends_word = code == U'Σ' && is_letter(previous) && unicode::skip(text, at, is_letter) == at;
    unicode::append_lower(lower, ends_word ? U'ς' : code);
    previous = code;
  }
  return lower;
}

void append(std::vector<int32_t>& to, const std::vector<int32_t>& from, int64_t most = INT64_MAX) {
  to.insert(to.end(), from.begin(), from.begin() + std::min<int64_t>(most, std::ssize(from)));
}

}  // namespace

int64_t usual_truncation(const Session& session) {
  const int64_t context = session.encoder().context();
  const int64_t longest = session.model().network().pooling->longest;
  return longest > 0 ? std::min(longest, context) : context;
}

int64_t embedding_width(const Session& session) {
  const Network& network = session.model().network();
  network.require(Output::embedding);
  return network.pooling->width(network.hidden);
}

EncoderInput embedding_input(const Session& session, std::string_view text, int64_t keep) {
  session.model().network().require(Output::embedding);
  session.model().require_intact();
  const Pooling& pooling = *session.model().network().pooling;
  require_utf8(text, "a text to embed");
  const std::string whole = pooling.prompt + std::string(text);
  const TextFrame frame = session.text().tokenizer().frame();
  EncoderInput input{frame.before};
  append(input.tokens, session.text().encode(pooling.lower_case ? lowered(whole) : whole, kPlain),
         std::max<int64_t>(keep - frame.size(), 0));
  append(input.tokens, frame.after);
  if (const int64_t context = session.model().network().context;
      !pooling.pad_token.empty() && std::ssize(input.tokens) < context) {
    const std::optional<int32_t> pad = session.text().token_of(pooling.pad_token);
    if (!pad) fail(ErrorKind::bad_file, "the tokenizer lacks its own pad_token, {}", pooling.pad_token);
    input.tokens.resize(context, *pad);
  }
  return input;
}

RerankQuery::RerankQuery(const Session& session, std::string_view query, int64_t keep)
    : session_(&session), keep_(keep) {
  const Network& network = session.model().network();
  network.require(Output::score);
  session.model().require_intact();
  if (network.labels != 1)
    fail(ErrorKind::unsupported, "the model is a classifier with {} labels; a reranker gives one score",
         network.labels);
  if (!session.text().tokenizer().pair_frame())
    fail(ErrorKind::unsupported, "the model's tokenizer does not say how to join two texts");
  query_ = session.text().encode(query, kPlain);
  if (keep == kKeepAll && std::ssize(query_) > session.context()) {  // before it is copied for each document
    fail(ErrorKind::invalid_argument,
         "the query has {} tokens, but the model takes {} with a document; shorten it, or ask to truncate",
         query_.size(), session.context());
  }
}

EncoderInput RerankQuery::with(std::string_view document) const {
  const TextFrame& frame = *session_->text().tokenizer().pair_frame();
  const std::vector<int32_t> second = session_->text().encode(document, kPlain);
  // As in `tokenizers`: the shorter text keeps up to half of the room, and of two equal ones that is the query.
  const int64_t room = std::max<int64_t>(keep_ - frame.size(), 0);
  const int64_t shorter = std::min<int64_t>({std::ssize(query_), std::ssize(second), room / 2});
  const int64_t for_query = query_.size() <= second.size() ? shorter : room - shorter;

  EncoderInput input{frame.before};
  append(input.tokens, query_, for_query);
  if (frame.second_type) input.second_text = static_cast<int64_t>(input.tokens.size() + *frame.second_type);
  append(input.tokens, frame.between);
  append(input.tokens, second, room - for_query);
  append(input.tokens, frame.after);
  return input;
}

}  // namespace bitmill
