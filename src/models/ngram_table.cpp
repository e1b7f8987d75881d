#include "models/ngram_table.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "base/error.h"
#include "base/parallel.h"
#include "models/builder.h"
#include "quant/encode.h"

namespace bitmill {
namespace {

constexpr int64_t kLongestOrder = 8;
constexpr int64_t kWidestEmbedding = 1 << 16;

/// Whatever its type. Null if absent.
const StoredTensor* find_raw(const Checkpoint& checkpoint, const std::string& name) {
  const auto tensors = checkpoint.tensors();
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  return found != tensors.end() ? &*found : nullptr;
}

/// They need all 64 bits. GGUF has them as settings, and a folder as a tensor of the same name.
std::vector<int64_t> read_integers(Builder& model, const std::string& name, int64_t count) {
  const Settings& settings = model.settings();
  const Checkpoint& checkpoint = model.checkpoint();
  if (settings.is_gguf()) {
    const Family& family = settings.family();
    std::vector<int64_t> values = checkpoint.metadata().integers(family.gguf_key(family.setting(name)));
    if (std::ssize(values) != count) settings.refuse(name, fmt::format("must have {} entries", count));
    return values;
  }
  const std::string stored = model.stored_name(name);
  const StoredTensor* found = find_raw(checkpoint, stored);
  if (found == nullptr || found->type != "I64" || found->bytes != count * 8) {
    fail(ErrorKind::bad_file, "{}: the tensor {} must be there, with {} integers of 64 bits",
         checkpoint.path().string(), stored, count);
  }
  model.skip(name);
  std::vector<int64_t> values(count);
  std::memcpy(values.data(), found->matrix.streams[0], found->bytes);
  return values;
}

}  // namespace

NgramTable::NgramTable(Builder& model) {
  read_hashes(model);
  read_shards(model);
  const std::string path = model.checkpoint().path().string();
  for (size_t head = 0; head < sizes_.size(); ++head) {
    if (sizes_[head] > 0 && offsets_[head] >= 0 && sizes_[head] <= ends_.back() - offsets_[head]) continue;
    fail(ErrorKind::bad_file, "{}: head {} of the n-gram table has {} rows from {} on, but the table has {}", path,
         head, sizes_[head], offsets_[head], ends_.back());
  }
  if (width() > kWidestEmbedding) {
    fail(ErrorKind::unsupported, "{}: an n-gram embedding has {} elements, more than {}", path, width(),
         kWidestEmbedding);
  }
}

void NgramTable::read_hashes(Builder& model) {
  const Settings& settings = model.settings();
  const int64_t tokens = settings.count("ple.ngram_size");
  settings.support("ple.ngram_size", tokens >= 2 && tokens <= kLongestOrder, fmt::format("2 to {}", kLongestOrder));
  const int64_t heads = (tokens - 1) * settings.count("ple.heads_per_ngram");
  multipliers_ = read_integers(model, "ple.layer_multipliers", tokens);
  sizes_ = read_integers(model, "ple.head_vocab_sizes", heads);
  offsets_ = read_integers(model, "ple.head_offsets", heads);
  settings.require("ple.eos_token_id");
  end_token_ = settings.of_layer(0).count_or_zero("ple.eos_token_id");  // of a list, the first
}

void NgramTable::read_shards(Builder& model) {
  const Checkpoint& checkpoint = model.checkpoint();
  // A table in FP8 has one scale for all its shards, which leaves each of them no matrix by itself.
  const std::string stem = model.settings().is_gguf() ? "/per_layer_token_embd" : "per_layer_token_embd";
  const bool has_scale = model.has(stem + ".scale");
  const float scale = has_scale ? model.floats(stem + ".scale", {1})[0] : 1;
  const auto add = [&](const std::string& name, int64_t index) {
    const std::string own = model.stored_name(name, index);
    const StoredTensor* raw = has_scale ? find_raw(checkpoint, own) : nullptr;
    const bool is_fp8 = raw != nullptr && raw->type == "F8_E4M3";
    const StoredTensor& stored = is_fp8 ? *raw : checkpoint.tensor(own);
    model.skip(name, index);
    Matrix& matrix = shards_.emplace_back(stored.matrix);
    if (is_fp8) matrix.format = find_format(raw->type);
    matrix.scale *= scale;
    if (matrix.rows < 1 || matrix.cols != shards_[0].cols) {
      fail(ErrorKind::bad_file, "{}: {} has the shape {}, which does not fit the n-gram table",
           checkpoint.path().string(), stored.name, stored.shape_text());
    }
    if (checkpoint.unpack(matrix.row_range(0, 1)).storage) {
      fail(ErrorKind::unsupported, "{}: {} is {}, which cannot be read in place as an n-gram table must be",
           checkpoint.path().string(), stored.name, stored.type);
    }
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + matrix.rows);
  };
  const std::string shard = "per_layer_token_embd.#.weight";
  while (checkpoint.contains(model.stored_name(shard, std::ssize(shards_)))) add(shard, std::ssize(shards_));
  if (shards_.empty()) add(stem + ".weight", 0);
}

void NgramTable::embed_last(std::span<const int32_t> tokens, std::span<float> out) const {
  const int64_t heads = std::ssize(sizes_) / (order() - 1);  // for each length of n-gram
  const int64_t cols = shards_[0].cols;
  uint64_t hash = static_cast<uint64_t>(tokens.back()) * static_cast<uint64_t>(multipliers_[0]);
  bool has_ended = false;
  for (int64_t back = 1; back < order(); ++back) {
    has_ended = has_ended || back >= std::ssize(tokens) || tokens[tokens.size() - 1 - back] == end_token_;
    const int64_t token = has_ended ? end_token_ : tokens[tokens.size() - 1 - back];
    hash ^= static_cast<uint64_t>(token) * static_cast<uint64_t>(multipliers_[back]);
    for (int64_t head = (back - 1) * heads; head < back * heads; ++head) {
      const int64_t row = offsets_[head] + static_cast<int64_t>(hash % static_cast<uint64_t>(sizes_[head]));
      const auto end = std::ranges::upper_bound(ends_, row);
      const Matrix& shard = shards_[end - ends_.begin()];
      decode_row(shard, row - (*end - shard.rows), out.subspan(head * cols, cols));
    }
  }
}

void NgramTable::embed(std::span<const int32_t> tokens, std::span<float> out) const {
  constexpr int64_t kTokensForAThread = 16;
  const int64_t count = std::ssize(out) / width();
  const auto embed_one = [&](int64_t i) {
    embed_last(tokens.first(std::ssize(tokens) - count + i + 1), out.subspan(i * width(), width()));
  };
  parallel_for(count, embed_one, static_cast<int>(std::clamp<int64_t>(count / kTokensForAThread, 1, usable_cores())));
}

}  // namespace bitmill
