// One linear layer of GPTQ, AWQ, compressed-tensors, FP8 or NVFP4, and how it becomes a format of the table.
//
// No weight is rounded. Columns in activation order are sorted by their group, which the matrix then says.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "io/packed/scheme.h"
#include "io/stored_tensor.h"
#include "quant/encode.h"

namespace bitmill::packed {

enum class Codes {
  ready,  // and so are the scales: the matrix is a view of the file
  rows,   // as the format has them
  int8,   // two's complement
  gptq,   // [K x bits / 32, N] words
  awq,    // [K, N / 8] words, with their outputs interleaved
};

/// Weight (n, k) of an expert has element `expert * expert_stride + n / rows * row_stride + k / cols * col_stride`.
struct Scales {
  const std::byte* data = nullptr;
  Encoding encoding = Encoding::none;
  int64_t rows = 1;
  int64_t cols = 1;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  int64_t expert_stride = 0;
};

/// For each group of columns, the zeros of all rows are packed into words. With no data, each is the middle code.
struct Zeros {
  const std::byte* data = nullptr;
  int64_t word_stride = 0;
  int64_t group_stride = 0;
  bool less_one = false;
};

struct Layer {
  std::string name;
  Matrix matrix;  // its first stream is the file's codes
  Codes codes = Codes::ready;
  Scales scales;
  Zeros zeros;
  int64_t experts = 1;                                       // stacked in its rows
  std::shared_ptr<const std::vector<int32_t>> column_order;  // what the matrix points at
};

/// The layer's array with that last name, such as "qzeros", or null.
using Arrays = std::function<const StoredTensor*(const char*)>;

/// Checks the arrays against each other. The message of its error follows the tensor's name, as in "has no scales".
Layer describe_layer(const Arrays& arrays, const Scheme& scheme);

int32_t zero_of(const Layer& layer, int64_t row, int64_t group);
OwnedMatrix unpack_rows(const Layer& layer, int64_t first, int64_t count, int threads);

}  // namespace bitmill::packed
