#include "convert/importance.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "text/unicode.h"

namespace bitmill::convert {
namespace {

/// Matrices with one input. Converters differ in whether they fuse them.
constexpr std::pair<std::string_view, std::string_view> kSameInput[] = {
    {"attn_q", "attn_qkv"},
    {"attn_k", "attn_qkv"},
    {"attn_v", "attn_qkv"},
    {"attn_qkv", "attn_q"},
    {"ffn_gate_exps", "ffn_gate_up_exps"},
    {"ffn_up_exps", "ffn_gate_up_exps"},
    {"ffn_gate_up_exps", "ffn_up_exps"},
};

const ImportanceMatrix::Entry* find_entry(const ImportanceMatrix& matrix, const std::string& name) {
  if (matrix.entries.contains(name)) return &matrix.entries.at(name);
  const int64_t layer = layer_of(name);
  for (const auto& [own, other] : kSameInput) {
    if (name != fmt::format("blk.{}.{}.weight", layer, own)) continue;
    const auto found = matrix.entries.find(fmt::format("blk.{}.{}.weight", layer, other));
    if (found != matrix.entries.end()) return &found->second;
  }
  return nullptr;
}

/// Only the ratios within a row matter, so the largest becomes 1. An expert that no token chose favours no column.
std::vector<float> shares_of(std::vector<float> sums, int64_t cols) {
  for (int64_t first = 0; first < std::ssize(sums); first += cols) {
    const std::span row = std::span(sums).subspan(first, cols);
    const float largest = std::ranges::max(row);
    for (float& sum : row) sum = largest > 0 ? sum / largest : 1;
  }
  return sums;
}

void refuse_other_gguf(const std::filesystem::path& path) {
  if (std::error_code ignored; !is_regular_file(path, ignored) || file_size(path, ignored) == 0) return;
  const MappedFile file(path);
  if (read_gguf(file).metadata.string("general.type") == "imatrix") return;
  fail(ErrorKind::bad_file, "{} is not an importance matrix; remove it or name another file", path.string());
}

}  // namespace

ImatrixOutput::ImatrixOutput(const std::filesystem::path& path) : file_(path, {"a GGUF file", "GGUF"}) {
  refuse_other_gguf(path);
}

void ImatrixOutput::write(const ImportanceMatrix& matrix) {
  GgufKeys keys;
  keys.set("general.type", "imatrix");
  keys.set("imatrix.datasets", matrix.datasets);
  keys.set("imatrix.chunk_count", static_cast<uint32_t>(matrix.chunks));
  keys.set("imatrix.chunk_size", static_cast<uint32_t>(matrix.chunk_tokens));
  std::vector<PlannedTensor> tensors;
  const auto add = [&](std::string name, const std::vector<float>& values, int64_t rows) {
    const Matrix part{find_format("F32"), rows, std::ssize(values) / rows, {std::as_bytes(std::span(values)).data()}};
    tensors.push_back({.name = std::move(name),
                       .shape = rows > 1 ? std::vector{rows, part.cols} : std::vector{part.cols},
                       .format = part.format,
                       .parts = {part}});
  };
  for (const auto& [name, entry] : matrix.entries) {
    add(name + ".in_sum2", entry.sums, std::ssize(entry.counts));
    add(name + ".counts", entry.counts, std::ssize(entry.counts));
  }
  int64_t size = 0;
  file_.write(0, keys.header(tensors, size));
  file_.resize(size);
  for (const PlannedTensor& tensor : tensors) {
    file_.write(tensor.offsets[0],
                {reinterpret_cast<const char*>(tensor.parts[0].streams[0]), static_cast<size_t>(tensor.bytes(0))});
  }
  file_.publish();
}

void apply_importance(const Job& job, std::vector<PlannedTensor>& tensors, GgufKeys& keys) {
  const ImportanceMatrix& matrix = *job.importance;
  uint32_t covered = 0;
  std::vector<std::string_view> missing;
  for (PlannedTensor& tensor : tensors) {
    const ImportanceMatrix::Entry* entry = find_entry(matrix, tensor.name);
    const bool is_quantized = !tensor.format->is_dense();
    if (entry == nullptr) {
      if (is_quantized && layer_of(tensor.name) >= 0) missing.push_back(tensor.name);
      continue;
    }
    ++covered;
    if (!is_quantized || tensor.rows() * tensor.cols() == 0) continue;
    const int64_t experts = tensor.shape.size() == 3 ? tensor.shape[0] : 1;
    if (std::ssize(entry->sums) != experts * tensor.cols()) {
      fail(ErrorKind::bad_file, "the importance matrix is of another model: it has {} values for {}, which needs {}",
           entry->sums.size(), tensor.name, experts * tensor.cols());
    }
    tensor.importance = shares_of(entry->sums, tensor.cols());
  }
  if (covered == 0) {
    fail(ErrorKind::bad_file, "the importance matrix is of another model: this one has no {}",
         matrix.entries.begin()->first);
  }
  if (!missing.empty()) {
    job.note(fmt::format("the importance matrix has nothing for {}{}", missing[0],
                         missing.size() > 1 ? fmt::format(" and {} more", missing.size() - 1) : ""));
  }
  if (!matrix.datasets.empty()) keys.set("quantize.imatrix.dataset", unicode::repaired(matrix.datasets[0]));
  keys.set("quantize.imatrix.entries_count", static_cast<uint32_t>(matrix.entries.size()));
  keys.set("quantize.imatrix.chunks_count", static_cast<uint32_t>(matrix.chunks));
}

}  // namespace bitmill::convert
