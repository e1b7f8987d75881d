#include "io/imatrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "io/diagnose.h"
#include "io/gguf.h"
#include "io/limits.h"

namespace bitmill {
namespace {

ImportanceMatrix read_gguf_imatrix(const MappedFile& file) {
  const Gguf gguf = read_gguf(file);
  const std::string source = file.path().string();
  ImportanceMatrix matrix;
  for (const std::string_view name : gguf.metadata.strings("imatrix.datasets")) matrix.datasets.emplace_back(name);
  matrix.chunks = gguf.metadata.integer("imatrix.chunk_count").value_or(0);
  matrix.chunk_tokens = gguf.metadata.integer("imatrix.chunk_size").value_or(0);
  int64_t bytes = 0;
  for (const StoredTensor& tensor : gguf.tensors) {
    const bool is_sums = tensor.name.ends_with(".in_sum2");
    if (!is_sums && !tensor.name.ends_with(".counts")) continue;
    if (tensor.type != "F32")
      fail(ErrorKind::bad_file, "{}: {} is {}, and must be F32", source, tensor.name, tensor.type);
    bytes += tensor.bytes;
    if (bytes > std::ssize(file.bytes())) fail(ErrorKind::bad_file, "{} is corrupt: its tensors overlap", source);
    ImportanceMatrix::Entry& entry = matrix.entries[tensor.name.substr(0, tensor.name.rfind('.'))];
    (is_sums ? entry.sums : entry.counts) = tensor.to_floats();
  }
  return matrix;
}

/// A count of entries, each with its name, its calls and its values; then perhaps the chunks and the text's name. All
/// counts and lengths are i32.
class DatReader {
 public:
  explicit DatReader(const MappedFile& file) : whole_(file.text()), rest_(whole_), source_(file.path().string()) {}

  ImportanceMatrix read() {
    refuse_impostor(whole_, source_);
    ImportanceMatrix matrix;
    for (int64_t left = count(limits::kTensors); left > 0; --left) {
      ImportanceMatrix::Entry& entry = matrix.entries[std::string(take(count(limits::kNameBytes)))];
      entry.counts = {static_cast<float>(std::max<int64_t>(count(INT32_MAX), 1))};
      const std::string_view values = take(4 * count(INT32_MAX));
      entry.sums.resize(values.size() / 4);
      std::ranges::copy(values, reinterpret_cast<char*>(entry.sums.data()));
    }
    if (!rest_.empty()) matrix.chunks = count(INT32_MAX);
    if (!rest_.empty()) matrix.datasets.emplace_back(take(count(limits::kNameBytes)));
    return matrix;
  }

 private:
  std::string_view take(size_t bytes) {
    if (bytes > rest_.size()) fail_cut_off(source_, "an entry", whole_.size() - rest_.size() + bytes, whole_.size());
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  int64_t count(int64_t limit) {
    int32_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    if (value < 0 || value > limit) fail(ErrorKind::bad_file, "{} is not an importance matrix", source_);
    return value;
  }

  std::string_view whole_;
  std::string_view rest_;
  std::string source_;
};

}  // namespace

ImportanceMatrix read_imatrix(const std::filesystem::path& path) {
  const MappedFile file(path);
  ImportanceMatrix matrix = file.text().starts_with("GGUF") ? read_gguf_imatrix(file) : DatReader(file).read();
  file.require_intact();
  if (matrix.entries.empty())
    fail(ErrorKind::bad_file, "{} is not an importance matrix: it has no sums", path.string());
  const auto is_size = [](float value) { return std::isfinite(value) && value >= 0; };
  for (const auto& [name, entry] : matrix.entries) {
    if (entry.sums.empty() || entry.counts.empty() || entry.sums.size() % entry.counts.size() != 0) {
      fail(ErrorKind::bad_file, "{}: {} has {} sums and {} counts, which do not fit", path.string(), name,
           entry.sums.size(), entry.counts.size());
    }
    if (!std::ranges::all_of(entry.sums, is_size) || !std::ranges::all_of(entry.counts, is_size)) {
      fail(ErrorKind::bad_file, "{}: {} has a sum or a count that is negative, NaN or infinite", path.string(), name);
    }
  }
  return matrix;
}

}  // namespace bitmill
