// Turns a request's constraint into masks over the model's tokens, with XGrammar and token_walk.h.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/token_constraint.h"
#include "grammar/constraint.h"
#include "text/reply/format.h"
#include "text/tokenizer.h"

namespace bitmill {

/// Immutable, and cheap to copy. The default one constrains nothing.
class Grammar {
 public:
  /// For one choice's `Request::constraint`. Null if nothing is constrained.
  [[nodiscard]] std::shared_ptr<TokenConstraint> start() const;

  struct Impl;

 private:
  friend class GrammarCompiler;
  std::shared_ptr<const Impl> impl_;
};

/// One for each model, and safe to share between threads. It costs nothing until a request is constrained, and it keeps
/// the grammars that were used last.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(Tokenizer tokenizer);

  /// Takes up to seconds, so not on the engine's thread. `end_tokens` are the request's: they are allowed only once the
  /// reply is complete. Throws `invalid_argument` for a constraint that is malformed, too large or cannot be enforced.
  [[nodiscard]] Grammar compile(const OutputConstraint& constraint, const ReplyFormat& format,
                                std::span<const int32_t> end_tokens) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace bitmill
