// Typed access to GGUF metadata. `read_gguf` has checked that every value lies within the file.
#include <cstring>
#include <utility>

#include "base/error.h"
#include "io/gguf.h"

namespace bitmill {
namespace {

template <class T>
T load(const std::byte* data, int64_t index = 0) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

bool is_real(GgufType type) { return type == GgufType::f32 || type == GgufType::f64; }
bool is_string(GgufType type) { return type == GgufType::string; }
bool is_number(GgufType type) { return !is_string(type) && type != GgufType::array; }
bool is_integer(GgufType type) { return is_number(type) && !is_real(type); }

int64_t integer_at(const GgufValue& value, int64_t index) {
  switch (value.type) {
    case GgufType::boolean: return load<uint8_t>(value.data, index) != 0 ? 1 : 0;
    case GgufType::u8: return load<uint8_t>(value.data, index);
    case GgufType::i8: return load<int8_t>(value.data, index);
    case GgufType::u16: return load<uint16_t>(value.data, index);
    case GgufType::i16: return load<int16_t>(value.data, index);
    case GgufType::u32: return load<uint32_t>(value.data, index);
    case GgufType::i32: return load<int32_t>(value.data, index);
    default: return load<int64_t>(value.data, index);
  }
}

double real_at(const GgufValue& value, int64_t index) {
  switch (value.type) {
    case GgufType::f32: return load<float>(value.data, index);
    case GgufType::f64: return load<double>(value.data, index);
    case GgufType::u64: return static_cast<double>(load<uint64_t>(value.data, index));
    default: return static_cast<double>(integer_at(value, index));
  }
}

template <class T>
std::optional<T> single(const std::vector<T>& values, bool present, std::string_view source, std::string_view key) {
  if (!present) return std::nullopt;
  if (values.size() != 1) {
    fail(ErrorKind::bad_file, "{}: {} should be one value, not an array of {}", source, key, values.size());
  }
  return values[0];
}

}  // namespace

GgufMetadata::GgufMetadata(std::string source, Entries entries)
    : source_(std::move(source)), entries_(std::move(entries)) {}

const GgufValue* GgufMetadata::find(std::string_view key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : &found->second;
}

GgufValue GgufMetadata::typed(std::string_view key, bool (*accepts)(GgufType), std::string_view expected) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return {.count = 0};
  if (value->count > 0 && !accepts(value->type)) {
    fail(ErrorKind::bad_file, "{}: {} has the wrong type; it should hold {}", source_, key, expected);
  }
  return *value;
}

std::vector<int64_t> GgufMetadata::integers(std::string_view key) const {
  const GgufValue value = typed(key, is_integer, "integers");
  std::vector<int64_t> values(value.count);
  for (int64_t i = 0; i < value.count; ++i) values[i] = integer_at(value, i);
  return values;
}

std::vector<double> GgufMetadata::reals(std::string_view key) const {
  const GgufValue value = typed(key, is_number, "numbers");
  std::vector<double> values(value.count);
  for (int64_t i = 0; i < value.count; ++i) values[i] = real_at(value, i);
  return values;
}

std::vector<std::string_view> GgufMetadata::strings(std::string_view key) const {
  const GgufValue value = typed(key, is_string, "text");
  std::vector<std::string_view> values(value.count);
  // The file may have been rewritten since its lengths were checked.
  std::string_view rest(reinterpret_cast<const char*>(value.data), value.bytes);
  const auto take = [&](uint64_t bytes) {
    if (bytes > rest.size()) fail(ErrorKind::bad_file, "{} was rewritten while it was being read", source_);
    return std::exchange(rest, rest.substr(bytes)).substr(0, bytes);
  };
  for (std::string_view& text : values) {
    text = take(load<uint64_t>(reinterpret_cast<const std::byte*>(take(sizeof(uint64_t)).data())));
  }
  return values;
}

std::optional<int64_t> GgufMetadata::integer(std::string_view key) const {
  return single(integers(key), contains(key), source_, key);
}

std::optional<double> GgufMetadata::real(std::string_view key) const {
  return single(reals(key), contains(key), source_, key);
}

std::optional<bool> GgufMetadata::boolean(std::string_view key) const {
  const std::optional<int64_t> value = integer(key);
  return value ? std::optional(*value != 0) : std::nullopt;
}

std::optional<std::string_view> GgufMetadata::string(std::string_view key) const {
  return single(strings(key), contains(key), source_, key);
}

}  // namespace bitmill
