#include "base/digest.h"

#include <sha1.h>
#include <sha2.h>

#include <array>
#include <cstdint>

namespace bitmill {

struct Digest::State {
  Kind kind;
  SHA1_CTX sha1{};
  SHA2_CTX sha256{};
};

Digest::Digest(Kind kind) : state_(std::make_unique<State>(State{kind})) {
  SHA1Init(&state_->sha1);
  SHA256Init(&state_->sha256);
}

Digest::~Digest() = default;
Digest::Digest(Digest&&) noexcept = default;
Digest& Digest::operator=(Digest&&) noexcept = default;

void Digest::update(std::string_view bytes) {
  if (bytes.empty()) return;
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  if (state_->kind == Kind::sha1) return SHA1Update(&state_->sha1, data, bytes.size());
  SHA256Update(&state_->sha256, data, bytes.size());
}

std::string Digest::hex() const {
  State last = *state_;  // ending a digest wipes it
  std::array<char, SHA256_DIGEST_STRING_LENGTH> text{};
  return last.kind == Kind::sha1 ? SHA1End(&last.sha1, text.data()) : SHA256End(&last.sha256, text.data());
}

}  // namespace bitmill
