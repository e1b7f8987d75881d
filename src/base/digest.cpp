#include "base/digest.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace bitmill {
namespace {

using State = std::array<uint32_t, 8>;
using std::rotl;
using std::rotr;

/// SHA-256's constants are the first 32 fraction bits of roots of the first primes.
template <size_t N>
std::array<uint32_t, N> root_fractions(double exponent) {
  std::array<uint32_t, N> fractions{};
  for (size_t found = 0, n = 2; found < N; ++n) {
    size_t divisor = 2;
    while (n % divisor != 0) ++divisor;
    if (divisor == n) fractions[found++] = static_cast<uint32_t>(std::fmod(std::pow(n, exponent), 1.0) * 0x1p32);
  }
  return fractions;
}

template <size_t N>
std::array<uint32_t, N> big_endian_words(const uint8_t* block) {
  std::array<uint32_t, N> words;
  for (size_t i = 0; i < 16; ++i, block += 4)
    words[i] = uint32_t{block[0]} << 24 | block[1] << 16 | block[2] << 8 | block[3];
  return words;
}

void compress_sha1(State& state, const uint8_t* block) {
  auto w = big_endian_words<80>(block);
  for (size_t t = 16; t < w.size(); ++t) w[t] = rotl(w[t - 3] ^ w[t - 8] ^ w[t - 14] ^ w[t - 16], 1);
  State v = state;
  for (size_t t = 0; t < w.size(); ++t) {
    const uint32_t a = v[0], b = v[1], c = v[2], d = v[3];
    const uint32_t mix = t < 20   ? ((b & c) | (~b & d)) + 0x5A827999U
                         : t < 40 ? (b ^ c ^ d) + 0x6ED9EBA1U
                         : t < 60 ? ((b & c) | (b & d) | (c & d)) + 0x8F1BBCDCU
                                  : (b ^ c ^ d) + 0xCA62C1D6U;
    v = {rotl(a, 5) + mix + v[4] + w[t], a, rotl(b, 30), c, d};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += v[i];
}

void compress_sha256(State& state, const uint8_t* block) {
  static const auto constants = root_fractions<64>(1.0 / 3);
  auto w = big_endian_words<64>(block);
  auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 64
  for (size_t t = 0; t < 64; ++t) {
    if (t >= 16) {
      w[t] = w[t - 16] + (rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ w[t - 15] >> 3) + w[t - 7] +
             (rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ w[t - 2] >> 10);
    }
    const uint32_t t1 = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + (g ^ (e & (f ^ g))) + constants[t] + w[t];
    const uint32_t t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) | (c & (a | b)));
    h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
  }
  const State added = {a, b, c, d, e, f, g, h};
  for (size_t i = 0; i < state.size(); ++i) state[i] += added[i];
}

}  // namespace

Digest::Digest(Kind kind)
    : kind_(kind),
      state_(kind == Kind::sha1 ? State{0x67452301U, 0xEFCDAB89U, 0x98BADCFEU, 0x10325476U, 0xC3D2E1F0U}
                                : root_fractions<8>(0.5)) {}

void Digest::update(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t filled = length_ % kBlockBytes;
    const size_t count = std::min(bytes.size(), kBlockBytes - filled);
    std::memcpy(&block_[filled], bytes.data(), count);
    bytes.remove_prefix(count);
    length_ += count;
    if (filled + count == kBlockBytes) (kind_ == Kind::sha1 ? compress_sha1 : compress_sha256)(state_, block_.data());
  }
}

std::string Digest::hex() const {
  // A one bit, zeros, and the length in bits, which ends a block.
  std::string padding = "\x80";
  while ((length_ + padding.size() + 8) % kBlockBytes != 0) padding += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) padding += static_cast<char>(length_ * 8 >> shift);
  Digest last = *this;
  last.update(padding);
  std::string text;
  for (size_t i = 0; i < (kind_ == Kind::sha1 ? 5 : 8); ++i) text += fmt::format("{:08x}", last.state_[i]);
  return text;
}

}  // namespace bitmill
