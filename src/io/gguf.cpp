#include "io/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "io/diagnose.h"
#include "io/limits.h"

namespace bitmill {
namespace {

static_assert(std::endian::native == std::endian::little, "weights are used as they lie in little-endian files");

/// Types that are not decoded, so that they can be refused by name and counted in sizes.
struct OtherType {
  uint32_t id;
  const char* name;
  int block;
  int bytes;
};
// clang-format off
constexpr OtherType kOtherTypes[] = {
    {15, "Q8_K", 256, 292}, {24, "I8", 1, 1}, {25, "I16", 1, 2}, {26, "I32", 1, 4}, {27, "I64", 1, 8},
    {28, "F64", 1, 8}
};
// clang-format on

/// Bytes of each `GgufType`; 0 where it varies.
constexpr std::array<uint64_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class Reader {
 public:
  struct NeedsMore {};

  Reader(std::string_view content, std::string source, bool is_whole)
      : content_(content), source_(std::move(source)), is_whole_(is_whole) {}

  Gguf read() {
    read_version();
    const int64_t tensor_count = count(limits::kTensors, "tensors");
    const int64_t key_count = count(limits::kMetadataKeys, "metadata keys");
    Gguf gguf{.metadata = {source_, read_entries(key_count)}};

    std::vector<uint64_t> offsets;
    for (int64_t i = 0; i < tensor_count; ++i) {
      gguf.tensors.push_back(read_tensor());
      offsets.push_back(count(int64_t{1} << 60, "bytes before a tensor"));
    }
    const int64_t alignment = gguf.metadata.integer("general.alignment").value_or(32);
    if (alignment <= 0 || alignment > 1 << 30) corrupt(fmt::format("general.alignment is {}", alignment));
    const uint64_t data_start = round_up(position_, alignment);
    for (int64_t i = 0; i < tensor_count && is_whole_; ++i) {
      StoredTensor& tensor = gguf.tensors[i];
      if (offsets[i] % alignment != 0) corrupt(fmt::format("tensor {} is not aligned to {}", tensor.name, alignment));
      const uint64_t end = data_start + offsets[i] + tensor.bytes;
      if (end > size()) fail_cut_off(source_, "tensor " + tensor.name, end, size());
      tensor.matrix.streams[0] = data() + data_start + offsets[i];
    }
    return gguf;
  }

 private:
  [[nodiscard]] uint64_t size() const { return content_.size(); }
  [[nodiscard]] const std::byte* data() const { return reinterpret_cast<const std::byte*>(content_.data()); }

  [[noreturn]] void corrupt(std::string_view what) const {
    fail(ErrorKind::bad_file, "{} is corrupt: {}", source_, what);
  }

  const std::byte* take(uint64_t bytes) {
    if (bytes > size() - position_ && !is_whole_) throw NeedsMore{};
    if (bytes > size() - position_) fail_cut_off(source_, "its header", position_ + bytes, size());
    return data() + std::exchange(position_, position_ + bytes);
  }

  template <class T>
  T scalar() {
    T value;
    std::memcpy(&value, take(sizeof(T)), sizeof(T));
    return value;
  }

  template <class T = uint64_t>
  int64_t count(int64_t limit, std::string_view what) {
    const uint64_t value = scalar<T>();
    if (value > static_cast<uint64_t>(limit))
      corrupt(fmt::format("it claims {} {}; the limit is {}", value, what, limit));
    return static_cast<int64_t>(value);
  }

  std::string_view string(int64_t limit) {
    const int64_t length = count(limit, "bytes in a string");
    return {reinterpret_cast<const char*>(take(length)), static_cast<size_t>(length)};
  }

  void read_version() {
    if (!content_.starts_with("GGUF")) {
      refuse_impostor(content_, source_);
      fail(ErrorKind::bad_file, "{} is not a GGUF file: it does not start with \"GGUF\"", source_);
    }
    take(4);
    const auto version = scalar<uint32_t>();
    if (version == 2 << 24 || version == 3 << 24) {
      fail(ErrorKind::unsupported, "{} is a big-endian GGUF file; only little-endian ones are read", source_);
    }
    if (version > UINT8_MAX) corrupt(fmt::format("it claims to be GGUF version {}", version));
    if (version != 2 && version != 3) {
      fail(ErrorKind::unsupported, "{} is GGUF version {}; versions 2 and 3 are read", source_, version);
    }
  }

  GgufType value_type() {
    const auto type = scalar<uint32_t>();
    if (type >= kValueBytes.size()) corrupt(fmt::format("its metadata has a value of unknown type {}", type));
    return static_cast<GgufType>(type);
  }

  GgufValue read_value(GgufType type, int depth) {
    if (depth > limits::kArrayDepth) corrupt(fmt::format("arrays nest deeper than {}", limits::kArrayDepth));
    GgufValue value{.type = type, .is_array = type == GgufType::array};
    if (value.is_array) {
      value.type = value_type();
      value.count = count(limits::kArrayLength, "elements in an array");
    }
    value.data = take(value.count * kValueBytes[static_cast<size_t>(value.type)]);
    if (value.type == GgufType::string) {
      for (int64_t i = 0; i < value.count; ++i) string(limits::kTextBytes);
    } else if (value.type == GgufType::array) {
      for (int64_t i = 0; i < value.count; ++i) read_value(GgufType::array, depth + 1);
    }
    value.bytes = data() + position_ - value.data;
    return value;
  }

  GgufMetadata::Entries read_entries(int64_t key_count) {
    GgufMetadata::Entries entries;
    for (int64_t i = 0; i < key_count; ++i) {
      const std::string_view key = string(limits::kNameBytes);
      if (!entries.emplace(key, read_value(value_type(), 1)).second)
        corrupt(fmt::format("the key {} appears twice", key));
    }
    return entries;
  }

  StoredTensor read_tensor() {
    StoredTensor tensor{.name = std::string(string(limits::kNameBytes))};
    tensor.shape.resize(count<uint32_t>(limits::kRank, "axes for a tensor"));
    for (int64_t& axis : tensor.shape) axis = count(limits::kElements, "elements along an axis");
    std::reverse(tensor.shape.begin(), tensor.shape.end());
    tensor.fold_shape(source_);

    const auto id = scalar<uint32_t>();
    tensor.matrix.format = find_gguf_format(static_cast<int>(id));
    OtherType type{id, nullptr, 1, 0};
    if (const Format* format = tensor.matrix.format) {
      type = {id, format->name.c_str(), format->block, format->block_bytes[0]};
    }
    for (const OtherType& other : kOtherTypes) type = other.id == id ? other : type;
    tensor.type = type.name != nullptr ? type.name : fmt::format("GGUF type {}", id);
    if (tensor.matrix.format == nullptr) tensor.refusal = fmt::format("is {}, which is not supported", tensor.type);
    if (tensor.matrix.cols % type.block != 0) {
      corrupt(fmt::format("tensor {} has rows of {} weights, but {} comes in blocks of {}", tensor.name,
                          tensor.matrix.cols, tensor.type, type.block));
    }
    tensor.bytes = tensor.matrix.rows * (tensor.matrix.cols / type.block) * type.bytes;
    return tensor;
  }

  std::string_view content_;
  std::string source_;
  bool is_whole_;
  uint64_t position_ = 0;
};

}  // namespace

Gguf read_gguf(const MappedFile& file) { return Reader(file.text(), file.path().string(), true).read(); }

std::optional<Gguf> read_gguf_header(std::string_view start, std::string source) try {
  return Reader(start, std::move(source), false).read();
} catch (const Reader::NeedsMore&) {
  return std::nullopt;
}

}  // namespace bitmill
