// The only file that sees XGrammar.
#include "grammar/compiler.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <functional>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "grammar/reply_grammar.h"
#include "grammar/token_walk.h"
#include "text/reply/messages.h"
#include "text/unicode.h"

namespace bitmill {

struct Grammar::Impl {
  Tokenizer tokenizer;
  std::vector<int32_t> continuing_tokens;  // those that start within a character
  std::vector<int32_t> end_tokens;
  std::vector<int32_t> unseen_tokens;  // the grammar might allow these, but the reply would not have their text
  // The parts of a `ReplyGrammar`.
  std::optional<xgrammar::CompiledGrammar> whole;
  std::optional<xgrammar::CompiledGrammar> opening;
  std::optional<grammar::ByteGrammar> answer;
  std::shared_ptr<const grammar::SortedTokens> sorted_tokens;
  std::vector<uint32_t> first_mask;  // of the answer
};

namespace {

constexpr int64_t kCacheBytes = int64_t{256} << 20;

/// Whether the bytes may be a part of valid UTF-8. XGrammar also lets overlong forms and surrogates through.
bool may_be_text(std::string_view bytes) {
  while (!bytes.empty() && unicode::is_continuation(bytes[0])) bytes.remove_prefix(1);
  std::string text;
  bytes.remove_suffix(unicode::append_repaired(text, bytes));
  return text == bytes;
}

/// XGrammar's matcher, which here may also be given a token that it does not allow.
class Follower {
 public:
  explicit Follower(const xgrammar::CompiledGrammar& compiled) : matcher_(compiled) {}

  /// Sets the bits of the tokens that may come next.
  void allow(std::span<uint32_t> mask) {
    if (refused_ > 0) return;
    own_.resize(mask.size());
    int64_t words = std::ssize(own_);
    DLTensor tensor{
        .data = own_.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
    matcher_.FillNextTokenBitmask(&tensor);
    std::ranges::transform(mask, own_, mask.begin(), std::bit_or());
  }

  [[nodiscard]] bool may_end() const { return refused_ == 0 && matcher_.IsCompleted(); }

  void accept(int32_t token) {
    if (refused_ > 0 || !matcher_.AcceptToken(token)) ++refused_;
  }

  void roll_back(int64_t count) {
    const int64_t never_accepted = std::min(count, refused_);
    refused_ -= never_accepted;
    if (count > never_accepted) matcher_.Rollback(static_cast<int>(count - never_accepted));
  }

 private:
  xgrammar::GrammarMatcher matcher_;
  std::vector<uint32_t> own_;
  int64_t refused_ = 0;  // tokens, from the first that was not allowed
};

class Matcher : public TokenConstraint {
 public:
  explicit Matcher(std::shared_ptr<const Grammar::Impl> grammar)
      : grammar_(std::move(grammar)), allowed_(xgrammar::GetBitmaskSize(grammar_->tokenizer.vocab_size())) {
    if (grammar_->whole) whole_.emplace(*grammar_->whole);
    if (!grammar_->answer) return;
    opening_.emplace(*grammar_->opening);
    answer_.emplace(*grammar_->answer, *grammar_->sorted_tokens, grammar_->first_mask);
    if (opening_->may_end()) answer_->begin_answer();
  }

  void fill_mask(std::span<uint32_t> mask) override {
    std::ranges::fill(mask, 0);
    std::ranges::fill(allowed_, 0);
    bool may_end = whole_ && whole_->may_end();
    with_answer([&] { may_end |= answer_->allow(allowed_); });
    if (is_lost_) return;
    if (whole_) whole_->allow(allowed_);
    if (opening_) opening_->allow(allowed_);
    for (int32_t token = grammar_->tokenizer.vocab_size(); token % 32 != 0; ++token) allow(token, false);
    // Only a character's first byte narrows the choice of the next.
    if (!last_bytes_.empty() && static_cast<uint8_t>(last_bytes_.back()) >= 0xE0) {
      for (const int32_t token : grammar_->continuing_tokens) {
        if (!may_be_text(std::string{last_bytes_.back(), grammar_->tokenizer.piece(token)[0]})) allow(token, false);
      }
    }
    for (const int32_t token : grammar_->unseen_tokens) allow(token, false);
    for (const int32_t token : grammar_->end_tokens) allow(token, may_end);
    std::copy_n(allowed_.begin(), std::min(allowed_.size(), mask.size()), mask.begin());
  }

  void accept(int32_t token) override {
    const std::string_view piece = grammar_->tokenizer.piece(token);
    last_bytes_ += piece.empty() ? '\0' : piece.back();
    if (whole_) whole_->accept(token);
    with_answer([&] {
      opening_->accept(token);
      answer_->accept(piece);
      if (opening_->may_end()) answer_->begin_answer();
    });
  }

  void roll_back(int64_t count) override {
    last_bytes_.resize(last_bytes_.size() - count);
    if (whole_) whole_->roll_back(count);
    with_answer([&] {
      opening_->roll_back(count);
      answer_->roll_back(count);
    });
  }

 private:
  void allow(int32_t token, bool allowed) {
    uint32_t& word = allowed_[token / 32];
    word = (word & ~(1U << token % 32)) | (allowed ? 1U << token % 32 : 0);
  }

  /// An exception would fail the whole batch.
  void with_answer(const std::function<void()>& use) try {
    if (answer_ && !is_lost_) use();
  } catch (const Error&) {
    is_lost_ = true;
  }

  std::shared_ptr<const Grammar::Impl> grammar_;
  std::optional<Follower> whole_;
  std::optional<Follower> opening_;
  std::optional<grammar::TokenWalk> answer_;
  bool is_lost_ = false;  // the answer has become too ambiguous, and the request fails for want of a token
  std::vector<uint32_t> allowed_;
  std::string last_bytes_;  // of each token
};

/// Most grammars that are too ambiguous show it at once, and can be refused before the model has written anything.
std::vector<uint32_t> find_first_mask(const Grammar::Impl& made) {
  grammar::TokenWalk walk(*made.answer, *made.sorted_tokens);
  std::vector<uint32_t> mask(xgrammar::GetBitmaskSize(made.tokenizer.vocab_size()));
  walk.begin_answer();
  walk.allow(mask);
  return mask;
}

/// Without the time and the place in XGrammar's source that it starts with.
std::string_view reason_of(const std::exception& error) {
  const std::string_view message = error.what();
  const size_t place = message.find(".cc:");
  return trimmed(place == std::string_view::npos ? message : message.substr(message.find(": ", place) + 1));
}

}  // namespace

std::shared_ptr<TokenConstraint> Grammar::start() const { return impl_ ? std::make_shared<Matcher>(impl_) : nullptr; }

struct GrammarCompiler::Impl {
  explicit Impl(Tokenizer given) : tokenizer(std::move(given)) {}

  /// A token with no text is never allowed. Of the control tokens, only the markers of a reply keep theirs.
  void read_vocabulary() {
    std::vector<std::string> pieces;
    for (int32_t id = 0; id < tokenizer.vocab_size(); ++id) {
      const bool is_control = tokenizer.is_control(id);
      const bool is_marker =
          is_control && (is_reply_marker(tokenizer.piece(id)) || reply::is_message_marker(tokenizer.piece(id)));
      if (is_marker) markers.push_back(id);
      const std::string_view piece = tokenizer.piece(id);
      if (!piece.empty() && unicode::is_continuation(piece[0])) continuing.push_back(id);
      pieces.emplace_back((is_control && !is_marker) || !may_be_text(piece) ? "" : piece);
    }
    const std::vector<int32_t> ends(tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
    compiler.emplace(xgrammar::TokenizerInfo(pieces, xgrammar::VocabType::RAW, tokenizer.vocab_size(), ends),
                     /*max_threads=*/1, /*cache_enabled=*/true, kCacheBytes);
    sorted_tokens = std::make_shared<const grammar::SortedTokens>(pieces);
  }

  std::optional<xgrammar::CompiledGrammar> compile(const std::string& rules) try {
    if (rules.empty()) return std::nullopt;
    return compiler->CompileGrammar(rules, std::string(grammar::kRootRule));
  } catch (const std::runtime_error& error) {
    fail(ErrorKind::invalid_argument, "the constraint on the output is malformed: {}", reason_of(error));
  }

  Tokenizer tokenizer;
  std::once_flag once;
  std::vector<int32_t> markers;
  std::vector<int32_t> continuing;
  std::optional<xgrammar::GrammarCompiler> compiler;
  std::shared_ptr<const grammar::SortedTokens> sorted_tokens;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer) : impl_(std::make_shared<Impl>(std::move(tokenizer))) {}

Grammar GrammarCompiler::compile(const OutputConstraint& constraint, const ReplyFormat& format,
                                 std::span<const int32_t> end_tokens) const {
  const Tokenizer& tokenizer = impl_->tokenizer;
  const grammar::ReplyGrammar rules = grammar::reply_grammar(constraint, format, tokenizer);
  if (rules.whole.empty() && rules.opening.empty()) return {};
  std::vector<int32_t> ends(end_tokens.begin(), end_tokens.end());
  std::erase_if(ends, [&](int32_t id) { return id < 0 || id >= tokenizer.vocab_size(); });
  if (ends.empty())
    fail(ErrorKind::invalid_argument, "a constrained answer needs an end token, so they cannot be ignored");

  std::call_once(impl_->once, [&] { impl_->read_vocabulary(); });
  std::vector<int32_t> unseen(tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
  std::ranges::copy_if(impl_->markers, std::back_inserter(unseen),
                       [&](int32_t id) { return !format.has_marker(tokenizer.piece(id)); });
  const auto made =
      std::make_shared<Grammar::Impl>(Grammar::Impl{tokenizer, impl_->continuing, std::move(ends), std::move(unseen)});
  if (!rules.opening.empty()) {
    made->answer.emplace(rules.answer);
    made->sorted_tokens = impl_->sorted_tokens;
    made->first_mask = find_first_mask(*made);
  }
  made->whole = impl_->compile(rules.whole);
  made->opening = impl_->compile(rules.opening);
  Grammar result;
  result.impl_ = made;
  return result;
}

}  // namespace bitmill
