// SHA-1 and SHA-256 (FIPS 180-4), for checking downloads.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace bitmill {

class Digest {
 public:
  enum class Kind { sha1, sha256 };

  explicit Digest(Kind kind);
  void update(std::string_view bytes);
  /// In lower-case hexadecimal, of all the bytes so far.
  [[nodiscard]] std::string hex() const;

 private:
  static constexpr size_t kBlockBytes = 64;

  Kind kind_;
  std::array<uint32_t, 8> state_{};
  std::array<uint8_t, kBlockBytes> block_{};
  uint64_t length_ = 0;
};

}  // namespace bitmill
