// A short life of a KV cache as a case: a history is stored, a step attends, and one more token follows.
#pragma once

#include "selftest/cases/cases.h"

namespace bitmill::selftest {

struct SequenceSpec {
  int64_t history = 0;  // tokens already in the cache
  int64_t rows = 1;
};

/// How large the inputs are. Keys and queries are scaled against each other, so that the scores stay ordinary.
enum class Magnitudes {
  ordinary,
  huge_values,
  tiny_values,
  huge_keys,
  huge_queries,
  uneven,  // keys on both sides of the end of f16's range; values of every size, and some that are zero
};

struct AttentionSpec {
  std::vector<SequenceSpec> sequences;
  int64_t kv_heads = 2;
  int64_t group = 2;
  int64_t head_dim = 64;
  KvType kv = KvType::f16;
  DType type = DType::f32;
  bool causal = true;
  int64_t window = 0;
  bool soft_cap = false;
  bool sinks = false;
  bool two_sided = false;
  int64_t bias_reach = 0;  // if not 0, of a relative bias
  bool norms = false;
  int64_t pairs = 0;  // of the rotation
  bool adjacent = false;
  bool rotary_apart = false;  // rows are turned by positions that are not their slots'
  bool rotary_axes = false;   // and by three of them
  bool separate = false;      // one op stores and another attends
  bool hint = true;           // `Batch::single_rows` is set
  Magnitudes magnitudes = Magnitudes::ordinary;
  Placement placement = Placement::plain;
  int64_t latent = 0;      // of the one KV head, whose other elements are the `pairs`
  int64_t block_size = 0;  // of sparse attention, which sees `budget` blocks, drawn at random
  int64_t budget = 0;
};

Case attention_case(const AttentionSpec& spec);

}  // namespace bitmill::selftest
