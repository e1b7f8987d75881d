// Decides which pages and states each sequence has, and finds the prefixes that earlier sequences left.
//
// Pages form a tree: a page is listed under its parent and its own tokens, compared whole, so a hit is never false. To
// go on from a prefix takes its pages, the window pages of its last window, and in a recurrent network a state taken
// just there. The last two hang on the tree's pages, but are scarcer, and are evicted on their own.
//
// Nothing here touches the device. Steps run in order, so a page counts as written once its step is queued, and may be
// lent again while an earlier step still uses it.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/kv_pool.h"
#include "engine/lru_pool.h"

namespace bitmill {

inline int64_t pages_for(int64_t tokens) { return ceil_div(tokens, kPageTokens); }

/// What one sequence holds.
struct Lease {
  int64_t fed = 0;  // positions in the cache once the queued steps have run
  std::vector<int32_t> pages;
  std::vector<int32_t> window_pages;
  int64_t listed = 0;        // leading pages that others can find
  int64_t first_window = 0;  // the window pages before this one were given back
  int32_t state = -1;        // at `fed`
  int32_t next_state = -1;   // that the coming step writes
  /// Where later prompts are likely to branch off: where this one left the tree, and shortly before its end.
  std::array<int64_t, 2> forks{};
};

class PrefixCache {
 public:
  struct Match {
    std::vector<int32_t> pages;
    int64_t length = 0;  // that need not be computed
    int64_t known = 0;   // in whole pages of the tree, usable or not
  };

  /// With `keeps_one`, opening a lease forgets all that it does not use.
  PrefixCache(const PoolSize& size, int64_t window, bool keeps_one);

  [[nodiscard]] const LruPool& pages() const { return pages_; }
  /// The longest usable prefix. It leaves out the last token, which must be fed for its logits.
  [[nodiscard]] Match find(std::span<const int32_t> tokens) const;
  /// Whether a lease for `tokens` could open and take steps of `rows`, with `spare` pages left over.
  [[nodiscard]] bool has_room(const Match& match, int64_t tokens, int64_t rows, int64_t spare) const;
  /// Holds the match, and pages for the rest of the tokens.
  Lease open(const Match& match, int64_t tokens, bool may_fork);
  /// A step must not feed beyond this position, since a state is to be kept there.
  [[nodiscard]] int64_t next_stop(const Lease& lease) const;

  /// Makes room for a step that feeds up to `end`, unless too much is held. If `tentative`, the old state survives it.
  bool reserve(Lease& lease, int64_t end, bool tentative);
  /// That step is queued, and its positions below `end` count. A recurrent network can only take all of them or none.
  void advance(Lease& lease, int64_t end, bool whole = true);
  /// Lists the full pages whose tokens are known.
  void publish(Lease& lease, std::span<const int32_t> tokens);
  /// Lists the rest too, and lets go of everything.
  void close(Lease& lease, std::span<const int32_t> tokens);
  /// Forgets everything, open leases too.
  void clear();

 private:
  struct Key {
    int32_t parent = -1;
    std::array<int32_t, kPageTokens> tokens{};  // then -1, if the page is not full

    Key(int32_t parent_page, std::span<const int32_t> own);
    auto operator<=>(const Key&) const = default;
  };
  using Tree = std::map<Key, int32_t>;
  struct Page {
    std::optional<Tree::iterator> entry;
    int32_t window = -1;
    int32_t state = -1;  // after its last token
  };

  [[nodiscard]] bool has_windows() const { return windows_.size() > 0; }
  [[nodiscard]] bool has_states() const { return states_.size() > 0; }
  [[nodiscard]] int64_t first_window_page(int64_t position) const;
  [[nodiscard]] std::optional<int32_t> first_child(int32_t page) const;
  [[nodiscard]] std::pair<int32_t, int64_t> find_part(int32_t parent, std::span<const int32_t> tokens) const;

  int32_t take_page();
  int32_t take_window(int32_t page);
  int32_t take_state();
  void slide(Lease& lease);
  void list(Lease& lease, std::span<const int32_t> own);
  void keep_state(const Lease& lease);
  void release_state(int32_t state);
  void release_page(int32_t page);
  void unlist(int32_t page);
  void detach_state(int32_t page);
  void detach_window(int32_t page);
  void evict(int32_t page);

  int64_t window_;
  bool keeps_one_;
  LruPool pages_;
  LruPool windows_;
  LruPool states_;
  Tree tree_;
  std::vector<Page> about_;             // each page that was ever taken
  std::vector<int32_t> window_owners_;  // pages
  std::vector<int32_t> state_owners_;   // pages; -1 for a state that only its sequence knows
};

}  // namespace bitmill
