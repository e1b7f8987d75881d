#include "gpu/kernels/weights/loaded_run.h"

#include <algorithm>
#include <numeric>

#include "gpu/kernels/weights/file_row.h"

namespace bitmill::gpu {
namespace {

constexpr int kDigits = 8;

/// The largest size, up to `bytes`, such that the varying digits move an element only within an aligned granule of
/// that size, or by whole granules. 0 if they move it across bytes.
int granule_bytes(const BitRun& run, const Elements& elements, int bytes) {
  for (; bytes > 0; bytes /= 2) {
    int reach = 0;
    for (int d = 0; d < kDigits; ++d)
      reach += static_cast<int>(elements.varying >> d & 1) * (run.strides[d] % (8 * bytes));
    const auto stays = [&](int i) { return run.position(i) % (8 * bytes) + reach + run.width <= 8 * bytes; };
    if (reach == 0 || std::ranges::all_of(elements.fixed, stays)) return bytes;
  }
  return 0;
}

}  // namespace

const Vals<uint32_t>& BlockBytes::piece(U32 base, int offset, int size) {
  Vals<uint32_t>& piece = pieces_[{base.raw(), offset, size}];
  if (piece.empty()) {
    const Bytes at = start_ + base + offset;
    piece = size == 1 ? at.load(1) : size == 2 ? at.as<uint16_t>().load(1) : at.as<uint32_t>().load(size / 4);
  }
  return piece;
}

LoadedRun::LoadedRun(BlockBytes& block, const BitRun& run, const Elements& elements)
    : run_(run), part_bytes_(granule_bytes(run, elements, std::min(block.alignment(), 4))) {
  const auto digit = [&](int d) {
    return (elements.varying >> d & 1) == 0 ? 0 : elements.column >> (d + elements.shift) & 1;
  };
  if (part_bytes_ == 0) {
    U32 moved = 0;
    for (int d = 0; d < kDigits; ++d) moved = moved + digit(d) * run.strides[d];
    for (const int i : elements.fixed) loose_[i] = load_bits(block.start(), moved + run.position(i), run.width);
    return;
  }
  const int part_bits = 8 * part_bytes_;
  origin_ = run.offset / part_bits * part_bits;
  int piece_bytes = part_bytes_ < 4 ? part_bytes_ : block.alignment();
  U32 base = 0;
  int reach = 0;
  for (int d = 0; d < kDigits; ++d) {
    if ((elements.varying >> d & 1) == 0) continue;
    const int bytes = run.strides[d] / part_bits * part_bytes_;
    base = base + digit(d) * bytes;
    reach += bytes;
    shift_ = shift_ + digit(d) * (run.strides[d] % part_bits);
    piece_bytes = std::gcd(piece_bytes, bytes);
  }
  for (const int element : elements.fixed) {
    const int first = run.position(element);
    for (int part = first / part_bits; part <= (first + run.width - 1) / part_bits; ++part) {
      const int byte = part * part_bytes_;
      U32& loaded = parts_[part - origin_ / part_bits];
      const int within = byte % block.alignment();
      if (block.selects() && part_bytes_ == 4 && within + reach < block.alignment()) {
        const Vals<uint32_t>& words = block.piece(0, byte - within, block.alignment());
        loaded = words[within / 4];
        for (int at = piece_bytes; at <= reach; at += piece_bytes)
          loaded = select(base == at, words[(within + at) / 4], loaded);
      } else {
        loaded = block.piece(base, byte - byte % piece_bytes, piece_bytes)[byte % piece_bytes / 4];
      }
    }
  }
}

U32 LoadedRun::word(int index, int bits) const {
  const int count = 4 / part_bytes_;
  U32 word = 0;
  for (int i = 0; i < count; ++i) {
    // A multiply-add, because shifts and logic run at half its rate and the rest of decoding is made of them.
    if (const auto part = parts_.find(index * count + i); part != parts_.end()) {
      word = fma(part->second, U32(1U << (8 * part_bytes_ * i)), word);
    }
  }
  return bits < 0 ? word >> shift_ << -bits : word >> (shift_ + bits);
}

U32 LoadedRun::byte(int position) const {
  const int first = position % (8 * part_bytes_);
  const U32 moved = parts_.at(position / (8 * part_bytes_)) >> (shift_ + first);
  return first + 8 == 8 * part_bytes_ ? moved : moved & 0xFF;
}

BitsAt LoadedRun::find(int element) const {
  if (!loose_.empty()) return {loose_.at(element)};
  const int at = position(element);
  if (32 % run_.width == 0 || at % 32 < 16) return {word(at / 32), at % 32};
  return {permute(word(at / 32), word(at / 32 + 1), 0x5432), at % 16};
}

}  // namespace bitmill::gpu
