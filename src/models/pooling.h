// How an encoder's rows become one vector: they are pooled, pass any dense layers, and are normalised and cut.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "models/family.h"
#include "models/weight_store.h"

namespace bitmill {

struct Pooling {
  enum class Kind { mean, first_token, last_token };
  struct Dense {
    WeightId weight;
    VectorId bias;
    int64_t outputs = 0;
    bool tanh = false;
  };

  Kind kind = Kind::mean;
  bool normalize = false;  // to unit length
  int64_t dimensions = 0;  // if not 0, the vector is then cut to this many
  /// Whoever tokenizes a text must put `prompt` before it and, with `lower_case`, lower both.
  std::string prompt;
  bool lower_case = false;
  int64_t longest = 0;  // if not 0, the tokens that the model's own library cuts a text to
  std::vector<Dense> dense;
  std::string pad_token;  // if there is one, it fills each text up to the model's whole context

  /// Of a finished vector, from rows of `hidden`.
  [[nodiscard]] int64_t width(int64_t hidden) const;
  /// What follows the dense layers. `fewer`, unless it is 0, cuts the result again and keeps it at unit length if it
  /// was.
  void finish(std::vector<float>& vector, int64_t fewer = 0) const;
};

/// The family with the rows that the functions below ask for, but for `pooling_type`, whose fallback differs.
Family with_pooling(Family family);
/// Whether the checkpoint of a family that otherwise writes text says how to pool.
bool has_pooling(const Builder& model);
/// Makes the network an embedder, from GGUF's `pooling_type` or from the files of sentence-transformers.
void read_pooling(Builder& model);
/// `Pooling::longest`.
int64_t read_longest_text(Builder& model);

}  // namespace bitmill
