#include "grammar/automaton.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "grammar/rules.h"
#include "text/unicode.h"

namespace bitmill::grammar {
namespace {

// Work is counted in places that are copied, each of which takes some 30 ns. What a token leaves is saved up.
constexpr int64_t kWorkOfCall = 10;
constexpr int64_t kWorkForToken = 250'000;
constexpr int64_t kMostSavedWork = 2'000'000;
constexpr int64_t kWorkForPart =
    2 * kWorkOfCall;  // a long list of words is not ambiguous, but one mask may visit it all
constexpr int64_t kMostBytes = 8 << 20;
constexpr int64_t kBytesOfEntry = 100;

constexpr int64_t kFewestMerged = 4;  // choices
constexpr int kDeepestMerge = 16;

constexpr int32_t kEndOfText = -1;   // as a place's node
constexpr int32_t kInProgress = -1;  // as a rank

[[noreturn]] void fail_ambiguous() {
  fail(ErrorKind::invalid_argument, "the grammar is too ambiguous to follow: a text can fit it in too many ways");
}

}  // namespace

ByteGrammar::ByteGrammar(const Language& language) {
  for (const Term& one : language.terms) add({one.kind, one.parts, {}, one.least, one.most});
  for (size_t i = 0; i < language.terms.size(); ++i) {
    if (language.terms[i].kind != Term::character) continue;
    Node ascii;
    std::vector<int32_t> choices;
    for (const auto& [first, last] : language.terms[i].ranges) {
      for (char32_t code = first; code <= std::min<char32_t>(last, 0x7F); ++code) ascii.bytes.set(code);
      if (last > 0x7F) add_utf8(std::max<char32_t>(first, 0x80), last, choices);
    }
    if (!choices.empty() && ascii.bytes.any()) choices.push_back(add(ascii));
    nodes[i] = choices.empty() ? ascii : Node{Term::choice, std::move(choices)};
  }
  for (size_t i = 0; i < language.terms.size(); ++i) {
    if (language.terms[i].kind != Term::choice || std::ssize(nodes[i].parts) < kFewestMerged) continue;
    std::vector<std::vector<int32_t>> spellings;
    for (const int32_t part : nodes[i].parts) spell(language, part, spellings.emplace_back());
    std::ranges::sort(spellings);
    std::vector<int32_t> merged = merge_beginnings(spellings, 0, 0);
    nodes[i].parts = std::move(merged);
  }
  whole = add({Term::sequence, {language.whole}});
  for (int32_t i = 0; i < std::ssize(nodes); ++i) {
    analyze(language, i, 0);
    size += std::ssize(nodes[i].parts);
    if (nodes[i].kind == Term::character) split_classes(nodes[i].bytes);
  }
}

int32_t ByteGrammar::add(Node node) {
  nodes.push_back(std::move(node));
  check_size(std::ssize(nodes));
  return static_cast<int32_t>(nodes.size() - 1);
}

int32_t ByteGrammar::byte_node(uint8_t first, uint8_t last) {
  const auto [known, is_new] = byte_nodes_.try_emplace({first, last});
  if (is_new) known->second = add({.bytes = ~std::bitset<256>() >> (255 - (last - first)) << first});
  return known->second;
}

// The range is cut until its characters have one length, and each of their bytes has a range of its own.
void ByteGrammar::add_utf8(char32_t first, char32_t last, std::vector<int32_t>& choices) {
  const auto cut_after = [&](char32_t middle) {
    add_utf8(first, middle, choices);
    add_utf8(middle + 1, last, choices);
  };
  for (const char32_t longest : {0x7FFU, 0xFFFFU}) {
    if (first <= longest && last > longest) return cut_after(longest);
  }
  for (const char32_t tail : {0x3FU, 0xFFFU, 0x3FFFFU}) {
    if ((first | tail) == (last | tail)) break;
    if ((first & tail) != 0) return cut_after(first | tail);
    if ((last & tail) != tail) return cut_after((last & ~tail) - 1);
  }
  std::string low;
  std::string high;
  unicode::append(low, first);
  unicode::append(high, last);
  Node bytes{Term::sequence};
  for (size_t i = 0; i < low.size(); ++i) bytes.parts.push_back(byte_node(low[i], high[i]));
  choices.push_back(add(std::move(bytes)));
}

/// Appends the nodes that follow each other in this one.
void ByteGrammar::spell(const Language& language, int32_t index, std::vector<int32_t>& spelling) const {
  const Node& node = nodes[index];
  const bool is_character = index < std::ssize(language.terms) && language.terms[index].kind == Term::character;
  if (node.kind != Term::sequence && !(is_character && node.parts.size() == 1)) return spelling.push_back(index);
  for (const int32_t part : node.parts) spell(language, part, spelling);
}

// Choices that begin with the same bytes become one, so that a list of words costs a step only the bytes that may come
// next. They are sorted, and agree before `first`. Returns the choices for the rest.
std::vector<int32_t> ByteGrammar::merge_beginnings(std::span<const std::vector<int32_t>> spellings, size_t first,
                                                   int depth) {
  const auto share_byte = [&](const auto& a, const auto& b, size_t at) {
    return at < std::min(a.size(), b.size()) && a[at] == b[at] && nodes[a[at]].kind == Term::character;
  };
  std::vector<int32_t> choices;
  while (!spellings.empty()) {
    const std::vector<int32_t>& leader = spellings[0];
    size_t count = 1;
    while (depth < kDeepestMerge && count < spellings.size() && share_byte(leader, spellings[count], first)) ++count;
    size_t end = count == 1 ? leader.size() : first;
    while (share_byte(leader, spellings[count - 1], end)) ++end;
    const auto shared = std::span(leader).subspan(first, end - first);
    Node one{Term::sequence, {shared.begin(), shared.end()}};
    if (count > 1) one.parts.push_back(add({Term::choice, merge_beginnings(spellings.first(count), end, depth + 1)}));
    choices.push_back(one.parts.size() == 1 ? one.parts[0] : add(std::move(one)));
    spellings = spellings.subspan(count);
  }
  return choices;
}

void ByteGrammar::analyze(const Language& language, int32_t index, int depth) {
  Node& node = nodes[index];
  if (node.rank == kInProgress) {  // a circle is entered at a rule, since those come before their own parts
    fail(ErrorKind::invalid_argument, "the grammar's rule \"{}\" can begin with itself; write that as a repetition",
         language.terms[index].rule);
  }
  if (node.rank > 0) return;
  check_depth(depth / 4);  // a rule may be a choice of sequences of repetitions
  node.rank = kInProgress;
  node.may_be_empty = node.kind == Term::sequence;
  for (const int32_t part : node.parts) {
    analyze(language, part, depth + 1);
    const bool is_empty = nodes[part].may_be_empty;
    node.may_be_empty = node.kind == Term::sequence ? is_empty : node.may_be_empty || is_empty;
    if (node.kind == Term::sequence && !is_empty) break;
  }
  if (node.kind == Term::repetition && node.may_be_empty) node.least = 0;
  if (node.kind == Term::repetition) node.may_be_empty = node.least == 0;
  node.rank = ++ranked_;
}

void ByteGrammar::split_classes(const std::bitset<256>& bytes) {
  std::array<int, 256> moved_to{};
  for (int byte = 0; byte < 256; ++byte) {
    const uint8_t own = class_of[byte];
    if (bytes[byte] == bytes[byte_of_class[own]]) continue;
    if (moved_to[own] == 0) {
      moved_to[own] = static_cast<int>(byte_of_class.size());
      byte_of_class.push_back(byte);
    }
    class_of[byte] = moved_to[own];
  }
}

Automaton::Automaton(const ByteGrammar& grammar)
    : grammar_(&grammar),
      width_(grammar.byte_of_class.size() + 1),
      most_saved_work_(kMostSavedWork + kWorkForPart * grammar.size),
      work_left_(most_saved_work_) {
  state_of({});
}

Automaton::State Automaton::start() { return state_of({{grammar_->whole, state_of({{kEndOfText, kDead, 0}}), 0}}); }

Automaton::State Automaton::either(State a, State b) {
  Places both = *places_[a];
  append(both, b);
  return state_of(std::move(both));
}

void Automaton::begin_token() { work_left_ = std::min(work_left_ + kWorkForToken, most_saved_work_); }

void Automaton::spend(int64_t work) {
  work_left_ -= work;
  if (work_left_ < 0) fail_ambiguous();
}

void Automaton::append(Places& places, State more) {
  spend(std::ssize(*places_[more]));
  places.insert(places.end(), places_[more]->begin(), places_[more]->end());
}

// Once a repetition has had its least count, it can do with a lower count all that it can with a higher one.
Automaton::State Automaton::state_of(Places places) {
  const auto covers = [&](const Place& low, const Place& high) {
    if (low == high) return true;
    if (low.node != high.node || low.then != high.then) return false;
    const ByteGrammar::Node& node = grammar_->nodes[low.node];
    return node.kind == Term::repetition && low.index >= node.least;
  };
  std::ranges::sort(places);
  size_t kept = 0;
  for (const Place& place : places) {
    if (kept == 0 || !covers(places[kept - 1], place)) places[kept++] = place;
  }
  places.resize(kept);
  const auto [entry, is_new] = states_.try_emplace(places, static_cast<State>(places_.size()));
  if (is_new) {
    places_.push_back(&entry->first);
    moves_.resize(moves_.size() + width_, kUnknown);
    bytes_ += kBytesOfEntry + static_cast<int64_t>(kept * sizeof(Place) + width_ * sizeof(State));
  }
  return entry->second;
}

// Returns whether the place's node may be done. A last part is followed by whatever follows that node, so a rule that
// ends in itself is a plain loop.
bool Automaton::call_parts(const Place& place, Calls& calls) {
  const ByteGrammar::Node& node = grammar_->nodes[place.node];
  const auto call = [&](int32_t part, bool is_last, int32_t index) {
    spend(kWorkOfCall);
    Places& then = calls[{grammar_->nodes[part].rank, part}];
    is_last ? append(then, place.then) : then.push_back({place.node, place.then, index});
    return grammar_->nodes[part].may_be_empty;
  };
  if (node.kind == Term::repetition) {
    const int32_t count = node.most < 0 ? std::min(place.index + 1, node.least) : place.index + 1;
    if (node.most != 0) call(node.parts[0], count == node.most, count);
    return place.index >= node.least;
  }
  for (int32_t i = place.index; i < std::ssize(node.parts); ++i) {
    const bool may_be_empty = call(node.parts[i], node.kind == Term::choice || i + 1 == std::ssize(node.parts), i + 1);
    if (node.kind == Term::sequence && !may_be_empty) return false;
  }
  return true;
}

// First the state's own places go on, and those that follow the ones that may be done. Then the nodes that they have
// called begin, by rank, so that each has all its callers in one set.
void Automaton::expand(State state) {
  Calls calls;
  bool may_end = false;
  std::set<State> reached{state};
  for (Places open = *places_[state]; !open.empty();) {
    const Place place = open.back();
    open.pop_back();
    may_end |= place.node == kEndOfText;
    const bool done = place.node != kEndOfText && call_parts(place, calls);
    if (done && reached.insert(place.then).second) append(open, place.then);
  }
  std::vector<Places> after(width_ - 1);
  while (!calls.empty()) {
    auto first = calls.extract(calls.begin());
    const Place place{first.key().second, state_of(std::move(first.mapped())), 0};
    const ByteGrammar::Node& node = grammar_->nodes[place.node];
    if (node.kind != Term::character) call_parts(place, calls);
    for (size_t c = 0; node.kind == Term::character && c < after.size(); ++c) {
      if (node.bytes[grammar_->byte_of_class[c]]) append(after[c], place.then);
    }
  }
  spend(std::ssize(after));
  for (size_t c = 0; c < after.size(); ++c) {
    const State target = after[c].empty() ? kDead : state_of(std::move(after[c]));
    moves_[state * width_ + c] = target;
  }
  moves_[(state + 1) * width_ - 1] = may_end ? state : kDead;
}

bool Automaton::make_room(std::span<State> kept, int64_t held) {
  if (bytes_ + held < kMostBytes) return false;
  std::vector<State> renamed(places_.size());  // at first, 1 for each that is needed
  for (const State state : kept) renamed[state] = 1;
  for (size_t state = places_.size(); state-- > 0;) {
    if (renamed[state] == 0) continue;
    for (const Place& place : *places_[state]) renamed[place.then] = 1;
  }
  Automaton smaller(*grammar_);
  smaller.work_left_ = work_left_;
  for (size_t state = 0; state < places_.size(); ++state) {
    if (renamed[state] == 0) continue;
    Places places = *places_[state];
    for (Place& place : places) place.then = renamed[place.then];
    renamed[state] = smaller.state_of(std::move(places));
  }
  if (smaller.bytes_ > kMostBytes / 2) fail_ambiguous();
  for (State& state : kept) state = renamed[state];
  *this = std::move(smaller);
  return true;
}

}  // namespace bitmill::grammar
