// SHA-1 and SHA-256, by libmd.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace bitmill {

class Digest {
 public:
  enum class Kind { sha1, sha256 };

  explicit Digest(Kind kind);
  ~Digest();
  Digest(Digest&&) noexcept;
  Digest& operator=(Digest&&) noexcept;

  void update(std::string_view bytes);
  /// In lower-case hexadecimal, of all the bytes so far.
  [[nodiscard]] std::string hex() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitmill
