#include "convert/gguf_writer.h"

#include <algorithm>

#include "base/sizes.h"

namespace bitmill::convert {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kAlignment = 32;  // what holds when `general.alignment` is absent

}  // namespace

std::string& GgufKeys::start(std::string_view key, GgufType type) {
  const auto [place, is_new] = places_.emplace(key, entries_.size());
  if (is_new) entries_.emplace_back(key, "");
  std::string& bytes = entries_[place->second].second;
  bytes.clear();
  append(bytes, type);
  return bytes;
}

std::string& GgufKeys::start_array(std::string_view key, GgufType type, int64_t count) {
  std::string& bytes = start(key, GgufType::array);
  append(bytes, type);
  append(bytes, count);
  return bytes;
}

void GgufKeys::copy(std::string_view key, const GgufValue& value) {
  std::string& bytes = value.is_array ? start_array(key, value.type, value.count) : start(key, value.type);
  bytes.append(reinterpret_cast<const char*>(value.data), value.bytes);
}

std::string GgufKeys::header(std::vector<PlannedTensor>& tensors, int64_t& size) const {
  std::string bytes = "GGUF";
  append(bytes, kVersion);
  append<uint64_t>(bytes, tensors.size());
  append<uint64_t>(bytes, entries_.size());
  for (const auto& [key, value] : entries_) {
    append(bytes, key);
    bytes += value;
  }
  size = 0;
  for (PlannedTensor& tensor : tensors) {
    append(bytes, tensor.name);
    append<uint32_t>(bytes, tensor.shape.size());
    std::for_each(tensor.shape.rbegin(), tensor.shape.rend(), [&](int64_t axis) { append(bytes, axis); });
    append<uint32_t>(bytes, tensor.format->gguf_type);
    append(bytes, size);
    tensor.offsets[0] = std::exchange(size, size + round_up(tensor.bytes(0), kAlignment));
  }
  bytes.resize(round_up(bytes.size(), kAlignment));
  for (PlannedTensor& tensor : tensors) tensor.offsets[0] += std::ssize(bytes);
  size += std::ssize(bytes);
  return bytes;
}

}  // namespace bitmill::convert
