// The header of a GGUF file, version 3.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "convert/pipeline.h"
#include "io/gguf.h"

namespace bitmill::convert {

/// Metadata in the order of setting. Readers insist on a key's exact type, so a value is uint32_t, int32_t, float,
/// bool, text, or a vector of one of these.
class GgufKeys {
 public:
  template <class T>
  void set(std::string_view key, const T& value) {
    append(start(key, type_of<T>()), value);
  }

  template <class T>
  void set(std::string_view key, const std::vector<T>& values) {
    std::string& bytes = start_array(key, type_of<T>(), std::ssize(values));
    for (const T& value : values) append(bytes, value);
  }

  void copy(std::string_view key, const GgufValue& value);

  /// All that comes before the tensors' bytes. Sets their offsets, and `size` to that of the whole file.
  std::string header(std::vector<PlannedTensor>& tensors, int64_t& size) const;

 private:
  template <class T>
  static constexpr GgufType type_of() {
    if constexpr (std::is_same_v<T, uint32_t>) return GgufType::u32;
    if constexpr (std::is_same_v<T, int32_t>) return GgufType::i32;
    if constexpr (std::is_same_v<T, float>) return GgufType::f32;
    if constexpr (std::is_same_v<T, bool>) return GgufType::boolean;
    static_assert(!std::is_arithmetic_v<T> || sizeof(T) == 4 || std::is_same_v<T, bool>);
    return GgufType::string;
  }

  template <class T>
  static void append(std::string& bytes, const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      append<uint64_t>(bytes, std::string_view(value).size());
      bytes += value;
    }
  }

  /// These replace an earlier value.
  std::string& start(std::string_view key, GgufType type);
  std::string& start_array(std::string_view key, GgufType type, int64_t count);

  std::vector<std::pair<std::string, std::string>> entries_;
  std::map<std::string, size_t> places_;  // in `entries_`
};

}  // namespace bitmill::convert
