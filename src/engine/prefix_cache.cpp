// Whoever holds a page holds its ancestors, and lets go of them last, so the oldest cached page is always a leaf.
#include "engine/prefix_cache.h"

#include <algorithm>
#include <utility>

namespace bitmill {
namespace {

using Keep = LruPool::Keep;

// A chat template often renders the end of a prompt differently once the answer follows it.
constexpr int64_t kUnstableTail = 8;
// Keeping a state in mid-prompt costs a step, so it must save more than that.
constexpr int64_t kShortestFork = 2 * kPageTokens;

int64_t whole_pages(int64_t tokens) { return std::max<int64_t>(tokens, 0) / kPageTokens * kPageTokens; }

}  // namespace

PrefixCache::Key::Key(int32_t parent_page, std::span<const int32_t> own) : parent(parent_page) {
  std::fill(std::ranges::copy(own, tokens.begin()).out, tokens.end(), -1);
}

PrefixCache::PrefixCache(const PoolSize& size, int64_t window, bool keeps_one)
    : window_(window),
      keeps_one_(keeps_one),
      pages_(size.pages),
      windows_(size.window_pages),
      states_(size.states),
      window_owners_(size.window_pages),
      state_owners_(size.states, -1) {}

void PrefixCache::clear() {
  *this = PrefixCache({pages_.size(), windows_.size(), states_.size()}, window_, keeps_one_);
}

int64_t PrefixCache::first_window_page(int64_t position) const {
  return std::max<int64_t>(position - window_ + 1, 0) / kPageTokens;
}

std::optional<int32_t> PrefixCache::first_child(int32_t page) const {
  const auto found = tree_.lower_bound({page, {}});
  return found != tree_.end() && found->first.parent == page ? std::optional(found->second) : std::nullopt;
}

// A page that matches only in part cannot be shared, since the rest of it gets overwritten. It is taken over instead,
// if nobody holds it and that loses no more than it saves. Returns the page, and how many of its tokens match.
std::pair<int32_t, int64_t> PrefixCache::find_part(int32_t parent, std::span<const int32_t> tokens) const {
  std::pair<int32_t, int64_t> best{-1, 0};
  const auto consider = [&](Tree::const_iterator entry) {
    if (entry == tree_.end() || entry->first.parent != parent) return;
    const auto& [key, page] = *entry;
    const int64_t shared = std::ranges::mismatch(tokens, key.tokens).in1 - tokens.begin();
    const int64_t lost = std::ranges::find(key.tokens, -1) - key.tokens.begin() - shared;
    if (shared <= best.second || pages_.holders(page) > 0 || (has_windows() && about_[page].window < 0)) return;
    if (has_states() && (lost > 0 || about_[page].state < 0)) return;
    if (keeps_one_ || (lost <= shared && !first_child(page))) best = {page, shared};
  };
  const auto after = tree_.lower_bound({parent, tokens});
  consider(after);
  if (after != tree_.begin()) consider(std::prev(after));
  for (int64_t length = std::ssize(tokens) - 1; length > best.second; --length) {
    consider(tree_.find({parent, tokens.first(length)}));
  }
  return best;
}

PrefixCache::Match PrefixCache::find(std::span<const int32_t> tokens) const {
  Match match;
  int64_t windows_from = 0;  // every page from this one on has its window page
  const auto has_window = [&](int64_t length) { return !has_windows() || first_window_page(length) >= windows_from; };
  int32_t parent = -1;
  tokens = tokens.first(std::max<int64_t>(std::ssize(tokens) - 1, 0));
  for (; std::ssize(tokens) >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    const auto found = tree_.find({parent, tokens.first(kPageTokens)});
    if (found == tree_.end()) break;
    parent = found->second;
    match.pages.push_back(parent);
    match.known += kPageTokens;
    if (about_[parent].window < 0) windows_from = std::ssize(match.pages);
    if (has_window(match.known) && (!has_states() || about_[parent].state >= 0)) match.length = match.known;
  }
  const auto [page, shared] = find_part(parent, tokens.first(std::min<int64_t>(std::ssize(tokens), kPageTokens)));
  if (shared > 0 && has_window(match.known + shared)) {
    match.pages.push_back(page);
    match.length = match.known + shared;
  }
  match.pages.resize(pages_for(match.length));
  return match;
}

bool PrefixCache::has_room(const Match& match, int64_t tokens, int64_t rows, int64_t spare) const {
  const int64_t shared = std::ranges::count_if(match.pages, [&](int32_t page) { return pages_.holders(page) > 0; });
  const int64_t windows = std::min(pages_for(tokens), pages_for(window_ - 1 + rows) + 1);
  return pages_.available() >= pages_for(tokens) - shared + spare &&
         (!has_windows() || windows_.available() >= windows + spare) && (!has_states() || states_.available() >= 2);
}

Lease PrefixCache::open(const Match& match, int64_t tokens, bool may_fork) {
  Lease lease{.fed = match.length, .pages = match.pages, .listed = match.length / kPageTokens};
  if (may_fork) {
    lease.forks = {match.known - match.length >= kShortestFork ? match.known : match.length,
                   whole_pages(tokens - kUnstableTail)};
  }
  for (const int32_t page : lease.pages) pages_.hold(page);
  if (has_windows()) {
    lease.first_window = first_window_page(lease.fed);
    lease.window_pages.resize(lease.pages.size());
    for (size_t i = lease.first_window; i < lease.pages.size(); ++i) {
      lease.window_pages[i] = about_[lease.pages[i]].window;
      windows_.hold(lease.window_pages[i]);
    }
  }
  if (has_states() && lease.fed > 0) {
    lease.state = about_[lease.pages.back()].state;
    states_.hold(lease.state);
  }
  if (lease.fed % kPageTokens != 0) {
    while (const std::optional<int32_t> child = first_child(lease.pages.back())) evict(*child);
    unlist(lease.pages.back());
  }
  while (keeps_one_ && pages_.cached() > 0) evict(pages_.oldest());
  while (std::ssize(lease.pages) < pages_for(tokens)) lease.pages.push_back(take_page());
  return lease;
}

int64_t PrefixCache::next_stop(const Lease& lease) const {
  int64_t stop = INT64_MAX;
  for (const int64_t fork : lease.forks) {
    if (has_states() && fork > lease.fed) stop = std::min(stop, fork);
  }
  return stop;
}

bool PrefixCache::reserve(Lease& lease, int64_t end, bool tentative) {
  const int64_t pages = pages_for(end);
  if (pages - std::ssize(lease.pages) > pages_.available()) return false;
  if (has_windows()) {
    slide(lease);
    if (pages - std::ssize(lease.window_pages) > windows_.available()) return false;
  }
  if (has_states()) {
    const bool may_overwrite = !tentative && lease.state >= 0 && states_.holders(lease.state) == 1;
    if (may_overwrite && state_owners_[lease.state] >= 0 && states_.available() == 0) {
      detach_state(state_owners_[lease.state]);
    }
    const bool in_place = may_overwrite && state_owners_[lease.state] < 0;
    if (!in_place && states_.available() == 0) return false;
    lease.next_state = in_place ? lease.state : take_state();
  }
  while (std::ssize(lease.pages) < pages) lease.pages.push_back(take_page());
  while (has_windows() && std::ssize(lease.window_pages) < pages) {
    lease.window_pages.push_back(take_window(lease.pages[lease.window_pages.size()]));
  }
  return true;
}

// The middle of a long prompt goes first, so that it does not flush the windows of other conversations.
void PrefixCache::slide(Lease& lease) {
  for (int64_t& i = lease.first_window; i < first_window_page(lease.fed); ++i) {
    const auto [left_tree, near_end] = lease.forks;
    const bool useful = keeps_one_ || i >= first_window_page(near_end) ||
                        (i >= first_window_page(left_tree) && i < pages_for(left_tree));
    windows_.release(lease.window_pages[i], useful ? Keep::as_newest : Keep::as_oldest);
  }
}

void PrefixCache::advance(Lease& lease, int64_t end, bool whole) {
  if (whole || !has_states()) {
    lease.fed = end;
    std::swap(lease.state, lease.next_state);
  }
  if (lease.next_state != lease.state) release_state(lease.next_state);
  lease.next_state = -1;
}

void PrefixCache::publish(Lease& lease, std::span<const int32_t> tokens) {
  while ((lease.listed + 1) * kPageTokens <= std::min<int64_t>(lease.fed, std::ssize(tokens))) {
    list(lease, tokens.subspan(lease.listed * kPageTokens, kPageTokens));
  }
  if (lease.fed == lease.listed * kPageTokens && std::ranges::count(lease.forks, lease.fed) > 0) keep_state(lease);
}

void PrefixCache::close(Lease& lease, std::span<const int32_t> tokens) {
  if (lease.next_state >= 0) advance(lease, lease.fed, false);
  publish(lease, tokens);
  const int64_t known = std::min<int64_t>(lease.fed, std::ssize(tokens));
  if (known % kPageTokens != 0) list(lease, tokens.first(known).last(known % kPageTokens));
  if (known == lease.fed) keep_state(lease);
  release_state(lease.state);
  for (size_t i = lease.first_window; i < lease.window_pages.size(); ++i) {
    windows_.release(lease.window_pages[i], Keep::as_newest);
  }
  std::for_each(lease.pages.rbegin(), lease.pages.rend(), [&](int32_t page) { release_page(page); });
  lease = {};
}

// If the tree has these tokens already, the sequence moves to that page, so that its later pages can be found too.
void PrefixCache::list(Lease& lease, std::span<const int32_t> own) {
  const int64_t index = lease.listed++;
  const int32_t mine = lease.pages[index];
  const auto [entry, is_new] = tree_.emplace(Key(index > 0 ? lease.pages[index - 1] : -1, own), mine);
  if (is_new) {
    about_[mine].entry = entry;
    return;
  }
  const int32_t theirs = lease.pages[index] = entry->second;
  pages_.hold(theirs);
  if (about_[theirs].window < 0 && about_[mine].window >= 0) {
    std::swap(about_[theirs].window, about_[mine].window);
    window_owners_[about_[theirs].window] = theirs;
  } else if (has_windows() && index >= lease.first_window) {
    windows_.release(std::exchange(lease.window_pages[index], about_[theirs].window), Keep::as_oldest);
    windows_.hold(about_[theirs].window);
  }
  release_page(mine);
}

// This copies nothing: the sequence's next step writes another row.
void PrefixCache::keep_state(const Lease& lease) {
  if (lease.state < 0 || state_owners_[lease.state] >= 0) return;
  const int32_t page = lease.pages[lease.listed - 1];
  if (about_[page].state >= 0) return;
  about_[page].state = lease.state;
  state_owners_[lease.state] = page;
}

int32_t PrefixCache::take_page() {
  if (!pages_.has_free()) evict(pages_.oldest());
  const int32_t page = pages_.take();
  if (page == std::ssize(about_)) about_.emplace_back();
  return page;
}

int32_t PrefixCache::take_window(int32_t page) {
  if (!windows_.has_free()) detach_window(window_owners_[windows_.oldest()]);
  const int32_t window = about_[page].window = windows_.take();
  window_owners_[window] = page;
  return window;
}

int32_t PrefixCache::take_state() {
  if (!states_.has_free()) detach_state(state_owners_[states_.oldest()]);
  return states_.take();
}

void PrefixCache::release_state(int32_t state) {
  if (state >= 0) states_.release(state, state_owners_[state] >= 0 ? Keep::as_newest : Keep::no);
}

void PrefixCache::release_page(int32_t page) {
  if (!about_[page].entry) detach_window(page);
  pages_.release(page, about_[page].entry ? Keep::as_newest : Keep::no);
}

void PrefixCache::unlist(int32_t page) {
  if (const auto entry = std::exchange(about_[page].entry, std::nullopt)) tree_.erase(*entry);
  detach_state(page);
}

void PrefixCache::detach_state(int32_t page) {
  const int32_t state = std::exchange(about_[page].state, -1);
  if (state < 0) return;
  state_owners_[state] = -1;
  if (states_.holders(state) == 0) states_.forget(state);
}

void PrefixCache::detach_window(int32_t page) {
  if (about_[page].window >= 0) windows_.forget(std::exchange(about_[page].window, -1));
}

// With all its descendants, and without recursion: a branch may be a million tokens long.
void PrefixCache::evict(int32_t page) {
  for (std::vector<int32_t> path{page}; !path.empty();) {
    if (const std::optional<int32_t> child = first_child(path.back())) {
      path.push_back(*child);
      continue;
    }
    unlist(path.back());
    detach_window(path.back());
    pages_.forget(path.back());
    path.pop_back();
  }
}

}  // namespace bitmill
