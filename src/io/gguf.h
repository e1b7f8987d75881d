// The GGUF reader, versions 2 and 3. Everything it returns points into the mapped file.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "io/stored_tensor.h"

namespace bitmill {

enum class GgufType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

struct GgufValue {
  GgufType type = GgufType::u8;  // of the elements, for an array
  bool is_array = false;
  int64_t count = 1;
  const std::byte* data = nullptr;
  int64_t bytes = 0;  // of all the elements
};

/// An absent key gives an empty result; a key of the wrong type throws `bad_file`, naming it.
/// Integers of every width and booleans read as integers, and any number reads as a real.
class GgufMetadata {
 public:
  using Entries = std::map<std::string_view, GgufValue, std::less<>>;

  GgufMetadata() = default;
  GgufMetadata(std::string source, Entries entries);

  [[nodiscard]] const Entries& entries() const { return entries_; }
  [[nodiscard]] const GgufValue* find(std::string_view key) const;
  [[nodiscard]] bool contains(std::string_view key) const { return find(key) != nullptr; }

  [[nodiscard]] std::optional<int64_t> integer(std::string_view key) const;
  [[nodiscard]] std::optional<double> real(std::string_view key) const;
  [[nodiscard]] std::optional<bool> boolean(std::string_view key) const;
  [[nodiscard]] std::optional<std::string_view> string(std::string_view key) const;

  /// A scalar reads as an array of one, since files disagree on which keys are per layer.
  [[nodiscard]] std::vector<int64_t> integers(std::string_view key) const;
  [[nodiscard]] std::vector<double> reals(std::string_view key) const;
  [[nodiscard]] std::vector<std::string_view> strings(std::string_view key) const;

 private:
  /// No elements if the key is absent.
  [[nodiscard]] GgufValue typed(std::string_view key, bool (*accepts)(GgufType), std::string_view expected) const;

  std::string source_;  // the file's name, for errors
  Entries entries_;
};

/// One file. `Checkpoint` joins the shards of a split one.
struct Gguf {
  GgufMetadata metadata;
  std::vector<StoredTensor> tensors;
};

Gguf read_gguf(const MappedFile& file);
/// From the first bytes of a file, so that its tensors have no data. Nothing if the header goes on beyond them.
std::optional<Gguf> read_gguf_header(std::string_view start, std::string source);

}  // namespace bitmill
