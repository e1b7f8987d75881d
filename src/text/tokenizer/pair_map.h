// A hash table keyed by two 32-bit numbers. It is flat, so that a few hundred thousand entries load in milliseconds.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace bitmill::text {

/// Fibonacci hashing: the top `bits` bits of the product depend on every bit of the pair.
constexpr size_t hash_pair(uint64_t pair, int bits) { return (pair * 0x9E3779B97F4A7C15U) >> (64 - bits); }

constexpr uint64_t make_pair_key(uint32_t first, uint32_t second) { return uint64_t{first} << 32 | second; }

template <class T>
class PairMap {
 public:
  PairMap() { reserve(1); }

  void reserve(size_t count) {
    if (2 * count <= slots_.size()) return;
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(std::bit_ceil(2 * count)));
    bits_ = std::countr_zero(slots_.size());
    for (const Slot& slot : old) {
      if (slot.key != kEmpty) slots_[place(slot.key)] = slot;
    }
  }

  void set(uint32_t first, uint32_t second, T value) {
    reserve(++size_);
    const uint64_t key = make_pair_key(first, second);
    slots_[place(key)] = {key, value};
  }

  [[nodiscard]] T find(uint32_t first, uint32_t second, T absent) const {
    const Slot& slot = slots_[place(make_pair_key(first, second))];
    return slot.key == kEmpty ? absent : slot.value;
  }

 private:
  static constexpr uint64_t kEmpty = UINT64_MAX;
  struct Slot {
    uint64_t key = kEmpty;
    T value{};
  };

  [[nodiscard]] size_t place(uint64_t key) const {
    size_t index = hash_pair(key, bits_);
    while (slots_[index].key != key && slots_[index].key != kEmpty) index = (index + 1) & (slots_.size() - 1);
    return index;
  }

  std::vector<Slot> slots_;
  size_t size_ = 0;
  int bits_ = 0;
};

}  // namespace bitmill::text
