// Limits an answer to a language, such as a grammar's, one token at a time.
#pragma once

#include <cstdint>
#include <span>

namespace bitmill {

/// Follows one request's answer. The engine calls it from its own thread, while the device computes the logits that
/// the mask is for. An exception fails the whole step, so whatever can go wrong must do so before `Engine::submit`.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  /// Clears the bit of each token that may not come next; token t has bit t % 32 of word t / 32. The mask arrives with
  /// every bit set, and covers the ids that may be drawn (see `Engine::limit_vocabulary`).
  virtual void fill_mask(std::span<uint32_t> mask) = 0;
  /// Moves past a token that the mask allowed. It is never one of the request's end tokens.
  virtual void accept(int32_t token) = 0;
  /// Undoes the last `count` calls of `accept`, at most `kMaxDraftTokens`.
  virtual void roll_back(int64_t count) = 0;
};

}  // namespace bitmill
