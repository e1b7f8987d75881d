#include "backends/cpu/narrowing.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace bitmill::cpu {
namespace {

/// Stops at the first piece that does not come back as it was, which in true f32 is the very first.
bool copy_exactly(const Kernels& kernels, const Matrix& matrix, Row to) {
  constexpr int64_t kPiece = 1024;
  uint32_t given[kPiece];
  uint32_t back[kPiece];
  for (int64_t done = 0, size = matrix.rows * matrix.cols; done < size; done += kPiece) {
    const int64_t count = std::min(kPiece, size - done);
    std::memcpy(given, matrix.streams[0] + done * sizeof(float), count * sizeof(float));
    kernels.convert({given}, to.from(done), count);
    kernels.convert(to.from(done), {back}, count);
    if (std::memcmp(given, back, count * sizeof(float)) != 0) return false;
  }
  return true;
}

}  // namespace

std::optional<NarrowedWeights> narrowed(const Kernels& kernels, const WeightSource& source) {
  shape_of(source);  // which throws for one that cannot be read
  int64_t bytes = 0;
  for (const Matrix& part : source.parts) {
    if (part.format->code.encoding != Encoding::f32) return std::nullopt;
    bytes += part.bytes() / 2;
  }
  NarrowedWeights result{{source.parts, source.experts, source.gated},
                         std::make_unique_for_overwrite<std::byte[]>(bytes)};
  for (const auto& [name, type] : {std::pair{"F16", DType::f16}, {"BF16", DType::bf16}}) {
    std::byte* to = result.storage.get();
    size_t done = 0;
    for (; done < source.parts.size() && copy_exactly(kernels, source.parts[done], {to, type}); ++done) {
      Matrix& part = result.source.parts[done];
      part.format = find_format(name);
      part.streams[0] = to;
      to += part.bytes();
    }
    if (done < source.parts.size()) continue;
    if (source.consumed) std::ranges::for_each(source.parts, source.consumed);
    return result;
  }
  return std::nullopt;
}

}  // namespace bitmill::cpu
