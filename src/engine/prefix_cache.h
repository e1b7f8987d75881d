// Decides which pages and states each sequence has, and finds the prefixes that earlier sequences left.
//
// Pages form a tree: a page is listed under its parent and its own rows, compared whole, and a first page under its
// request's scope too. To go on from a prefix takes its pages, the window pages of its last window, and in a recurrent
// network a state taken just there. The last two hang on the tree's pages, but are scarcer, and are evicted on their
// own.
//
// Nothing here touches the device. Steps and transfers run in order, so a page counts as written once its step is
// queued, and may be handed out again while an earlier step still uses it.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "engine/kv_pool.h"
#include "engine/lru_pool.h"
#include "engine/transcript.h"

namespace bitmill {

inline int64_t pages_for(int64_t tokens) { return ceil_div(tokens, kPageTokens); }
inline int64_t whole_pages(int64_t tokens) { return tokens / kPageTokens * kPageTokens; }

/// What one sequence holds.
struct Lease {
  int64_t fed = 0;     // rows in the cache once the queued steps have run
  int64_t unsure = 0;  // guesses in those steps, each of which makes it one more if it is right
  std::vector<int32_t> pages;
  std::vector<int32_t> window_pages;
  int64_t listed = 0;                 // leading pages that others can find
  int64_t first_window = 0;           // the window pages before this one were given back
  int32_t state = -1;                 // at `fed`
  int32_t next_state = -1;            // that the coming step writes
  std::vector<int32_t> guess_states;  // after each guess of the last step, and then of the coming one
  // Later prompts are likely to branch off at these two lengths.
  int64_t fork = 0;     // where this one left the tree
  int64_t stable = 0;   // see `Request::stable_tokens`
  int64_t kept_at = 0;  // the last length at which a state was kept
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
  /// The longest usable prefix, of at most `most` rows.
  [[nodiscard]] Match find(const Transcript& text, int64_t most) const;
  /// Whether a lease for `tokens` could open and take steps of `rows`, with `spare` pages left over.
  [[nodiscard]] bool has_room(const Match& match, int64_t tokens, int64_t rows, int64_t spare) const;
  /// Holds the match, and pages for the rest of the tokens. With a `stable` of 0, no step stops to keep a state.
  Lease open(const Match& match, int64_t tokens, int64_t stable);
  /// A step must not feed beyond this position, since a state is to be kept there.
  [[nodiscard]] int64_t next_stop(const Lease& lease) const;

  /// Makes room for a step that feeds up to `end`, unless too much is held.
  bool reserve(Lease& lease, int64_t end);
  /// The same for `count` guesses after that step's rows, which reach up to `end`.
  bool reserve_guesses(Lease& lease, int64_t end, int64_t count);
  /// That step is queued. Its positions below `end` count, and so may its guesses.
  void advance(Lease& lease, int64_t end, int64_t guesses = 0);
  /// So many guesses of the oldest unsure step were right. Unless it `is_last`, the step after it has chosen its state.
  void settle(Lease& lease, int64_t guesses, int64_t right, bool is_last);
  /// Lists the full pages whose tokens are known, and keeps the state if the lease is at a stop.
  void publish(Lease& lease, const Transcript& text);
  /// Lists the rest too, and lets go of everything.
  void close(Lease& lease, const Transcript& text);
  /// Nobody finds the text's first page any more, nor any page after it. Whoever holds them may go on.
  void hide(const Transcript& text);
  /// They must be queued, in order, before the next step.
  std::vector<Transfer> take_transfers() { return std::exchange(transfers_, {}); }
  /// Forgets everything, open leases too.
  void clear();

 private:
  struct Key {
    int32_t parent = -1;                     // for a first page; less than that for a hidden one
    std::string scope;                       // of a first page
    std::array<RowKey, kPageTokens> rows{};  // then -1, if the page is not full

    Key(int32_t parent_page, std::string_view first_scope, std::span<const RowKey> own);
    auto operator<=>(const Key&) const = default;
  };
  using Tree = std::map<Key, int32_t>;
  struct Page {
    std::optional<Tree::iterator> entry;
    int32_t window = -1;
    int32_t state = -1;       // after its last token
    int32_t host_state = -1;  // the same
    int64_t depth = 0;        // pages before it
  };

  [[nodiscard]] bool has_windows() const { return windows_.size() > 0; }
  [[nodiscard]] bool has_states() const { return states_.size() > 0; }
  [[nodiscard]] int64_t first_window_page(int64_t position) const;
  [[nodiscard]] std::optional<int32_t> first_child(int32_t page) const;
  [[nodiscard]] bool has_state(int32_t page) const { return about_[page].state >= 0 || about_[page].host_state >= 0; }
  [[nodiscard]] std::pair<int32_t, int64_t> find_part(int32_t parent, const std::string& scope,
                                                      std::span<const RowKey> rows) const;

  int32_t take_page();
  int32_t take_window(int32_t page);
  int32_t take_state();
  bool has_pages_for(Lease& lease, int64_t end);
  void take_pages_for(Lease& lease, int64_t end);
  void release_guess_states(Lease& lease, int64_t kept);
  void slide(Lease& lease);
  void list(Lease& lease, const Transcript& text, int64_t rows);
  void own_last_page(Lease& lease);
  int32_t resume_state(int32_t page);
  void evict_state(int32_t page);
  void detach_host_state(int32_t page);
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
  LruPool host_states_;
  Tree tree_;
  std::vector<Page> about_;             // each page that was ever taken
  std::vector<int32_t> window_owners_;  // pages
  std::vector<int32_t> state_owners_;   // pages; -1 for a state that only its sequence knows
  std::vector<int32_t> host_state_owners_;
  std::vector<Transfer> transfers_;
};

}  // namespace bitmill
