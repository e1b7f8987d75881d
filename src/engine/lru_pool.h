// Allocates numbered things, such as pages, counts their holders, and caches those that nobody holds in order of use.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "base/error.h"

namespace bitmill {

/// Each number is free, held, or cached.
class LruPool {
 public:
  /// What becomes of a number when its last holder lets go.
  enum class Keep { no, as_oldest, as_newest };

  explicit LruPool(int64_t size) : size_(size) {}

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t held() const { return held_; }
  [[nodiscard]] int64_t cached() const { return std::ssize(cached_); }
  [[nodiscard]] int64_t available() const { return size_ - held_; }
  [[nodiscard]] bool has_free() const { return available() > cached(); }
  [[nodiscard]] int32_t holders(int32_t number) const { return entries_[number].holders; }
  [[nodiscard]] int32_t oldest() const { return cached_.front(); }

  /// Holds a free number. One that was used before comes first, since a host pays only for memory that it touches.
  int32_t take() {
    invariant(has_free(), "a number is free");
    if (free_.empty()) {
      free_.push_back(static_cast<int32_t>(entries_.size()));
      entries_.emplace_back();
    }
    const int32_t number = free_.back();
    free_.pop_back();
    entries_[number].holders = 1;
    ++held_;
    return number;
  }

  /// The number is held or cached.
  void hold(int32_t number) {
    if (entries_[number].holders++ > 0) return;
    cached_.erase(entries_[number].place);
    ++held_;
  }

  void release(int32_t number, Keep keep) {
    if (--entries_[number].holders > 0) return;
    --held_;
    if (keep == Keep::no) return free_.push_back(number);
    entries_[number].place = cached_.insert(keep == Keep::as_oldest ? cached_.begin() : cached_.end(), number);
  }

  /// Frees a cached number.
  void forget(int32_t number) {
    hold(number);
    release(number, Keep::no);
  }

 private:
  struct Entry {
    int32_t holders = 0;
    std::list<int32_t>::iterator place;
  };

  int64_t size_;
  int64_t held_ = 0;
  std::vector<Entry> entries_;  // of the numbers that were ever taken
  std::vector<int32_t> free_;
  std::list<int32_t> cached_;
};

}  // namespace bitmill
