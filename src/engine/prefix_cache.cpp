// Whoever holds a page holds its ancestors, and lets go of them last, so the oldest cached page is always a leaf.
#include "engine/prefix_cache.h"

#include <algorithm>
#include <utility>

namespace bitmill {
namespace {

using Keep = LruPool::Keep;

// Keeping a state in mid-prompt costs a step, so it must save more than that.
constexpr int64_t kShortestFork = 2 * kPageTokens;
// Copying a state to the host takes about as long as 50 rows of a prompt, and most are never asked for again.
constexpr int64_t kFewestPagesForHost = 4;

}  // namespace

PrefixCache::Key::Key(int32_t parent_page, std::string_view first_scope, std::span<const RowKey> own)
    : parent(parent_page), scope(parent_page < 0 ? first_scope : std::string_view()) {
  std::fill(std::ranges::copy(own, rows.begin()).out, rows.end(), -1);
}

PrefixCache::PrefixCache(const PoolSize& size, int64_t window, bool keeps_one)
    : window_(window),
      keeps_one_(keeps_one),
      pages_(size.pages),
      windows_(size.window_pages),
      states_(size.states),
      host_states_(size.host_states),
      window_owners_(size.window_pages),
      state_owners_(size.states, -1),
      host_state_owners_(size.host_states) {}

void PrefixCache::clear() {
  *this = PrefixCache({pages_.size(), windows_.size(), states_.size(), host_states_.size()}, window_, keeps_one_);
}

int64_t PrefixCache::first_window_page(int64_t position) const {
  return std::max<int64_t>(position - window_ + 1, 0) / kPageTokens;
}

std::optional<int32_t> PrefixCache::first_child(int32_t page) const {
  const auto found = tree_.lower_bound({page, {}, {}});
  return found != tree_.end() && found->first.parent == page ? std::optional(found->second) : std::nullopt;
}

// A page that matches only in part cannot be shared, since the rest of it gets overwritten: see `own_last_page`. It is
// of use if nobody holds it and taking it loses no more than it saves. Returns it, and how many of its rows match.
std::pair<int32_t, int64_t> PrefixCache::find_part(int32_t parent, const std::string& scope,
                                                   std::span<const RowKey> rows) const {
  const Key wanted(parent, scope, rows);
  std::pair<int32_t, int64_t> best{-1, 0};
  const auto consider = [&](Tree::const_iterator entry) {
    if (entry == tree_.end() || entry->first.parent != parent || entry->first.scope != wanted.scope) return;
    const auto& [key, page] = *entry;
    const int64_t shared = std::ranges::mismatch(rows, key.rows).in1 - rows.begin();
    const int64_t lost = std::ranges::find(key.rows, -1) - key.rows.begin() - shared;
    if (shared <= best.second || pages_.holders(page) > 0 || (has_windows() && about_[page].window < 0)) return;
    if (has_states() && (lost > 0 || !has_state(page))) return;
    if (keeps_one_ || (lost <= shared && !first_child(page))) best = {page, shared};
  };
  const auto after = tree_.lower_bound(wanted);
  consider(after);
  if (after == tree_.begin() || std::prev(after)->first.parent != parent) return best;  // shorter pages sort first
  consider(std::prev(after));
  for (int64_t length = std::ssize(rows) - 1; length > best.second; --length) {
    consider(tree_.find({parent, scope, rows.first(length)}));
  }
  return best;
}

PrefixCache::Match PrefixCache::find(const Transcript& text, int64_t most) const {
  Match match;
  int32_t last_page = -1;    // of the match
  int64_t windows_from = 0;  // every page from this one on has its window page
  const auto offer = [&](int32_t page, int64_t length) {
    if (has_windows() && first_window_page(length) < windows_from) return;
    last_page = page;
    match.length = length;
  };
  int32_t parent = -1;
  for (std::span<const RowKey> rest = text.keys().first(most);; rest = rest.subspan(kPageTokens)) {
    const bool is_whole = std::ssize(rest) >= kPageTokens;
    const auto found = is_whole ? tree_.find({parent, text.scope(), rest.first(kPageTokens)}) : tree_.end();
    if (found == tree_.end() || has_states()) {  // a state may hang on a short page beside any whole one
      const auto [page, shared] = find_part(parent, text.scope(), rest.first(is_whole ? kPageTokens - 1 : rest.size()));
      if (shared > 0) offer(page, match.known + shared);
    }
    if (found == tree_.end()) break;
    parent = found->second;
    match.pages.push_back(parent);
    match.known += kPageTokens;
    if (about_[parent].window < 0) windows_from = std::ssize(match.pages);
    if (!has_states() || has_state(parent)) offer(parent, match.known);
  }
  match.pages.resize(pages_for(match.length));
  if (match.length > 0) match.pages.back() = last_page;
  return match;
}

bool PrefixCache::has_room(const Match& match, int64_t tokens, int64_t rows, int64_t spare) const {
  const int64_t shared = std::ranges::count_if(match.pages, [&](int32_t page) { return pages_.holders(page) > 0; });
  const int64_t windows = std::min(pages_for(tokens), pages_for(window_ - 1 + rows) + 1);
  return pages_.available() >= pages_for(tokens) - shared + spare &&
         (!has_windows() || windows_.available() >= windows + spare) && (!has_states() || states_.available() >= 2);
}

Lease PrefixCache::open(const Match& match, int64_t tokens, int64_t stable) {
  Lease lease{.fed = match.length,
              .pages = match.pages,
              .listed = match.length / kPageTokens,
              .fork = stable > 0 && match.known - match.length >= kShortestFork ? match.known : match.length,
              .stable = stable,
              .kept_at = match.length};
  for (const int32_t page : lease.pages) pages_.hold(page);
  if (has_windows()) {
    lease.first_window = first_window_page(lease.fed);
    lease.window_pages.resize(lease.pages.size());
    for (size_t i = lease.first_window; i < lease.pages.size(); ++i) {
      lease.window_pages[i] = about_[lease.pages[i]].window;
      windows_.hold(lease.window_pages[i]);
    }
  }
  if (has_states() && lease.fed > 0) lease.state = resume_state(lease.pages.back());
  while (keeps_one_ && pages_.cached() > 0) evict(pages_.oldest());
  if (lease.fed % kPageTokens != 0) own_last_page(lease);
  while (std::ssize(lease.pages) < pages_for(tokens)) lease.pages.push_back(take_page());
  return lease;
}

// The sequence is about to write to a listed page that it alone holds. A state is only good with just the rows before
// it, so a page with one stays as it is, and the sequence goes on in a copy. Any other page it takes over.
void PrefixCache::own_last_page(Lease& lease) {
  const int64_t index = lease.listed = lease.fed / kPageTokens;
  const int32_t listed = lease.pages[index];
  if (!has_state(listed) || pages_.available() == 0 || (has_windows() && windows_.available() == 0)) {
    while (const std::optional<int32_t> child = first_child(listed)) evict(*child);
    return unlist(listed);
  }
  lease.pages[index] = take_page();
  transfers_.push_back({Transfer::Kind::page, listed, lease.pages[index]});
  if (has_windows()) {
    const int32_t window = std::exchange(lease.window_pages[index], take_window(lease.pages[index]));
    transfers_.push_back({Transfer::Kind::window_page, window, lease.window_pages[index]});
    windows_.release(window, Keep::as_newest);
  }
  release_page(listed);
}

int64_t PrefixCache::next_stop(const Lease& lease) const {
  int64_t next = INT64_MAX;
  for (const int64_t stop : {lease.fork, lease.stable}) {
    if (has_states() && stop > lease.fed) next = std::min(next, stop);
  }
  return next;
}

bool PrefixCache::has_pages_for(Lease& lease, int64_t end) {
  if (pages_for(end) - std::ssize(lease.pages) > pages_.available()) return false;
  if (has_windows()) slide(lease);
  return !has_windows() || pages_for(end) - std::ssize(lease.window_pages) <= windows_.available();
}

void PrefixCache::take_pages_for(Lease& lease, int64_t end) {
  while (std::ssize(lease.pages) < pages_for(end)) lease.pages.push_back(take_page());
  while (has_windows() && std::ssize(lease.window_pages) < pages_for(end)) {
    lease.window_pages.push_back(take_window(lease.pages[lease.window_pages.size()]));
  }
}

bool PrefixCache::reserve(Lease& lease, int64_t end) {
  if (!has_pages_for(lease, end)) return false;
  if (has_states()) {
    const bool may_overwrite = lease.state >= 0 && states_.holders(lease.state) == 1;
    if (may_overwrite && state_owners_[lease.state] >= 0 && states_.available() == 0) {
      evict_state(state_owners_[lease.state]);
    }
    const bool in_place = may_overwrite && state_owners_[lease.state] < 0;
    if (!in_place && states_.available() == 0) return false;
    lease.next_state = in_place ? lease.state : take_state();
  }
  take_pages_for(lease, end);
  return true;
}

// A step may overwrite the states that it starts from, so those of the last step's guesses serve again.
bool PrefixCache::reserve_guesses(Lease& lease, int64_t end, int64_t count) {
  const int64_t states = has_states() ? count - std::ssize(lease.guess_states) : 0;
  if (!has_pages_for(lease, end) || states > states_.available()) return false;
  for (int64_t i = 0; i < states; ++i) lease.guess_states.push_back(take_state());
  take_pages_for(lease, end);
  return true;
}

// The middle of a long prompt goes first, so that it does not flush the windows of other conversations.
void PrefixCache::slide(Lease& lease) {
  for (int64_t& i = lease.first_window; i < first_window_page(lease.fed); ++i) {
    const bool useful = keeps_one_ || i >= first_window_page(whole_pages(lease.stable)) ||
                        (i >= first_window_page(lease.fork) && i < pages_for(lease.fork));
    windows_.release(lease.window_pages[i], useful ? Keep::as_newest : Keep::as_oldest);
  }
}

void PrefixCache::advance(Lease& lease, int64_t end, int64_t guesses) {
  lease.fed = end;
  lease.unsure += guesses;
  if (lease.next_state != lease.state) release_state(lease.state);
  lease.state = std::exchange(lease.next_state, -1);
  release_guess_states(lease, guesses);
}

void PrefixCache::settle(Lease& lease, int64_t guesses, int64_t right, bool is_last) {
  lease.fed += right;
  lease.unsure -= guesses;
  if (!is_last || !has_states()) return;
  if (right > 0) std::swap(lease.state, lease.guess_states[right - 1]);
  release_guess_states(lease, 0);
}

void PrefixCache::release_guess_states(Lease& lease, int64_t kept) {
  for (; std::ssize(lease.guess_states) > kept; lease.guess_states.pop_back()) release_state(lease.guess_states.back());
}

void PrefixCache::publish(Lease& lease, const Transcript& text) {
  while ((lease.listed + 1) * kPageTokens <= std::min(lease.fed, text.size())) list(lease, text, kPageTokens);
  if (!has_states() || lease.fed == lease.kept_at || (lease.fed != lease.fork && lease.fed != lease.stable)) return;
  lease.kept_at = lease.fed;
  const int64_t rest = lease.fed % kPageTokens;
  if (rest > 0) list(lease, text, rest);
  keep_state(lease);
  if (rest > 0) own_last_page(lease);
}

void PrefixCache::close(Lease& lease, const Transcript& text) {
  if (lease.next_state != lease.state) release_state(lease.next_state);
  release_guess_states(lease, 0);
  const int64_t known = std::min(lease.fed, text.size());
  while (lease.listed * kPageTokens < known)
    list(lease, text, std::min(known - lease.listed * kPageTokens, kPageTokens));
  if (known == lease.fed) keep_state(lease);
  release_state(lease.state);
  for (size_t i = lease.first_window; i < lease.window_pages.size(); ++i) {
    windows_.release(lease.window_pages[i], Keep::as_newest);
  }
  std::for_each(lease.pages.rbegin(), lease.pages.rend(), [&](int32_t page) { release_page(page); });
  lease = {};
}

// The first page gets a key that nobody asks for, and so its whole branch stays sound until it is evicted.
void PrefixCache::hide(const Transcript& text) {
  for (int64_t rows = 1; rows <= std::min(text.size(), kPageTokens); ++rows) {
    auto node = tree_.extract(Key(-1, text.scope(), text.keys().first(rows)));
    if (!node) continue;
    const int32_t page = node.mapped();
    node.key().parent = -2 - page;
    about_[page].entry = tree_.insert(std::move(node)).position;
  }
}

// If the tree has these rows already, the sequence moves to that page, so that its later pages can be found too.
void PrefixCache::list(Lease& lease, const Transcript& text, int64_t rows) {
  const int64_t index = lease.listed++;
  const int32_t mine = lease.pages[index];
  Key key(index > 0 ? lease.pages[index - 1] : -1, text.scope(), text.keys().subspan(index * kPageTokens, rows));
  const auto [entry, is_new] = tree_.emplace(std::move(key), mine);
  if (is_new) {
    about_[mine].entry = entry;
    about_[mine].depth = index;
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
  detach_state(page);  // an older one is the same, but nearer to being evicted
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
  if (!states_.has_free()) evict_state(state_owners_[states_.oldest()]);
  return states_.take();
}

int32_t PrefixCache::resume_state(int32_t page) {
  if (about_[page].state >= 0) {
    states_.hold(about_[page].state);
    return about_[page].state;
  }
  const int32_t on_host = about_[page].host_state;
  host_states_.hold(on_host);  // so that making room on the device does not evict it
  const int32_t state = about_[page].state = take_state();
  state_owners_[state] = page;
  transfers_.push_back({Transfer::Kind::state_from_host, on_host, state});
  host_states_.release(on_host, Keep::as_newest);
  return state;
}

// From the device. It moves to the host, if it is worth that and not there already.
void PrefixCache::evict_state(int32_t page) {
  Page& about = about_[page];
  if (about.host_state < 0 && about.depth >= kFewestPagesForHost && host_states_.available() > 0) {
    if (!host_states_.has_free()) detach_host_state(host_state_owners_[host_states_.oldest()]);
    about.host_state = host_states_.take();
    host_state_owners_[about.host_state] = page;
    transfers_.push_back({Transfer::Kind::state_to_host, about.state, about.host_state});
    host_states_.release(about.host_state, Keep::as_newest);
  }
  detach_state(page);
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
  detach_host_state(page);
}

void PrefixCache::detach_state(int32_t page) {
  const int32_t state = std::exchange(about_[page].state, -1);
  if (state < 0) return;
  state_owners_[state] = -1;
  if (states_.holders(state) == 0) states_.forget(state);
}

void PrefixCache::detach_host_state(int32_t page) {
  if (about_[page].host_state >= 0) host_states_.forget(std::exchange(about_[page].host_state, -1));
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
