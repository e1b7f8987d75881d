// Quantizes weights into any format, going by its description.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "base/parallel.h"
#include "quant/matrix.h"

namespace bitmill {

/// A matrix with its bytes. Moving it leaves views valid.
struct OwnedMatrix {
  Matrix matrix;
  std::unique_ptr<std::byte[]> storage;
};

/// What `--quantize` names: any format of the table, a mix such as "Q4_K_M" (its main type), or "mlx-4" (groups of 64,
/// f16 scales). Throws `invalid_argument` with the list of names.
const Format& parse_format(std::string_view name);

/// `wanted` if rows of `cols` weights hold whole blocks of it, else a similar format with smaller blocks and no fewer
/// bits. Null if none fits: keep such a matrix as it is.
const Format* fitting_format(const Format& wanted, int64_t cols);

/// `source` may be in any format. The result does not depend on `threads`. Throws `invalid_argument` if K does not fit
/// `format`, or if a weight is not finite or too large. A matrix too small for the format's scales gets a tensor scale.
/// Into the format that `source` runs as, nothing is rounded, and the result may go on using its codes.
OwnedMatrix quantize(const Matrix& source, const Format& format, int threads = usable_cores());

}  // namespace bitmill
