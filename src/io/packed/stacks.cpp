#include "io/packed/stacks.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "io/limits.h"

namespace bitmill::packed {
namespace {

constexpr std::string_view kCodes = "_packed";
constexpr std::string_view kFused = "gate_up_proj";
constexpr std::array kSuffixes{"_packed", "_scale", "_zero_point", "_global_scale"};
constexpr size_t kLongestName = 256;  // since each piece gets a copy

/// Piece `index` of `count`. An array with one element serves all, and one with an element for each expert its halves.
StoredTensor piece_of(const StoredTensor& array, int64_t experts, int64_t count, int64_t index) {
  const int64_t elements = array.matrix.rows * array.matrix.cols;
  const bool is_scalar = elements == 1 || elements == experts || elements == count;
  const int64_t pieces = is_scalar ? elements : count;
  if (!is_scalar && (elements == 0 || array.bytes == 0 || array.shape.size() != 3 || array.shape[0] != experts ||
                     array.matrix.rows % count != 0)) {
    fail(ErrorKind::bad_file, "tensor {} is {} {}, which does not fit its stack of {} experts", array.name, array.type,
         array.shape_text(), experts);
  }
  StoredTensor piece = array;
  piece.matrix.rows = is_scalar ? 1 : array.matrix.rows / count;
  piece.matrix.cols = is_scalar ? 1 : array.matrix.cols;
  piece.shape = {piece.matrix.rows, piece.matrix.cols};
  piece.bytes /= pieces;
  piece.matrix.streams[0] += index * pieces / count * piece.bytes;
  return piece;
}

}  // namespace

void split_stacks(std::vector<StoredTensor>& tensors, std::vector<StoredTensor>& parts) {
  std::map<std::string, int64_t, std::less<>> experts_of;  // by the name up to "_proj"
  for (const StoredTensor& codes : tensors) {
    if (!codes.name.ends_with("_proj_packed") || codes.shape.size() != 3 || codes.bytes == 0) continue;
    if (codes.name.size() > kLongestName) continue;
    experts_of[codes.name.substr(0, codes.name.size() - kCodes.size())] = codes.shape[0];
  }
  if (experts_of.empty()) return;
  std::vector<StoredTensor> kept;
  for (StoredTensor& array : tensors) {
    const size_t mark = array.name.rfind("_proj_");
    const auto stack = mark == std::string::npos ? experts_of.end() : experts_of.find(array.name.substr(0, mark + 5));
    const std::string suffix = stack == experts_of.end() ? "" : array.name.substr(mark + 5);
    const bool is_unused = suffix == "_shape" || suffix.starts_with("_input_");
    if (!is_unused && std::ranges::count(kSuffixes, suffix) == 0) {
      kept.push_back(std::move(array));
      continue;
    }
    const auto& [stem, experts] = *stack;
    const std::string_view module = std::string_view(stem).substr(0, stem.rfind('.') + 1);
    const std::string_view role = std::string_view(stem).substr(module.size());
    const int64_t halves = role == kFused ? 2 : 1;
    const int64_t count = is_unused ? 0 : experts * halves;
    if (std::ssize(kept) + count > limits::kTensors) {
      fail(ErrorKind::bad_file, "the experts of tensor {} exceed the limit of {} tensors", array.name,
           limits::kTensors);
    }
    for (int64_t i = 0; i < count; ++i) {
      const std::string_view own = halves == 1 ? role : i % 2 == 0 ? "gate_proj" : "up_proj";
      kept.emplace_back(piece_of(array, experts, count, i)).name =
          fmt::format("{}{}.{}.weight{}", module, i / halves, own, suffix);
    }
    parts.push_back(std::move(array));
  }
  tensors = std::move(kept);
}

}  // namespace bitmill::packed
