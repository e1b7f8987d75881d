// A language over bytes, and the deterministic automaton that follows one text through it.
#pragma once

#include <array>
#include <bitset>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "grammar/term.h"

namespace bitmill::grammar {

/// Immutable. Throws `invalid_argument` if a rule can begin with itself, which llama.cpp refuses too.
class ByteGrammar {
 public:
  struct Node {
    Term::Kind kind = Term::character;  // which is a single byte here
    std::vector<int32_t> parts;
    std::bitset<256> bytes;
    int32_t least = 0;
    int32_t most = -1;
    bool may_be_empty = false;
    int32_t rank = 0;  // above that of every node that it can begin with
  };

  explicit ByteGrammar(const Language& language);

  std::vector<Node> nodes;
  int64_t size = 0;                     // the parts of all nodes
  int32_t whole = 0;                    // a sequence
  std::array<uint8_t, 256> class_of{};  // bytes that no node tells apart share a class
  std::vector<uint8_t> byte_of_class{0};

 private:
  int32_t add(Node node);
  int32_t byte_node(uint8_t first, uint8_t last);
  void add_utf8(char32_t first, char32_t last, std::vector<int32_t>& choices);
  void spell(const Language& language, int32_t index, std::vector<int32_t>& spelling) const;
  std::vector<int32_t> merge_beginnings(std::span<const std::vector<int32_t>> spellings, size_t first, int depth);
  void analyze(const Language& language, int32_t index, int depth);
  void split_classes(const std::bitset<256>& bytes);

  std::map<std::pair<uint8_t, uint8_t>, int32_t> byte_nodes_;
  int32_t ranked_ = 0;
};

/// Its states are made when a text first reaches them, and there may be no end to them: a state is the set of places at
/// which the text can go on, and each place has the set that follows once its node is done. Equal sets are one state,
/// so a loop costs nothing after its first turn, however the grammar spreads it over rules.
class Automaton {
 public:
  using State = int32_t;
  static constexpr State kDead = 0;

  explicit Automaton(const ByteGrammar& grammar);
  Automaton(Automaton&&) = default;
  Automaton& operator=(Automaton&&) = default;

  [[nodiscard]] State start();
  [[nodiscard]] State either(State a, State b);
  [[nodiscard]] State next(State state, char byte) {
    return move(state, grammar_->class_of[static_cast<uint8_t>(byte)]);
  }
  [[nodiscard]] bool may_end(State state) { return move(state, width_ - 1) != kDead; }

  /// Only an ambiguous grammar can need much work or memory. Beyond the limits, all of the above throw
  /// `invalid_argument`. Each call of this allows the work of one more token.
  void begin_token();
  /// If memory is short, forgets all other states, renumbers these, and returns true. `held` is the caller's own bytes.
  bool make_room(std::span<State> kept, int64_t held);

 private:
  struct Place {
    int32_t node;
    State then;
    int32_t index;  // the next part of a sequence, or the count of a repetition

    auto operator<=>(const Place&) const = default;
  };
  using Places = std::vector<Place>;
  /// By the rank and index of a node that may come next: the places that follow it.
  using Calls = std::map<std::pair<int32_t, int32_t>, Places, std::greater<>>;

  static constexpr State kUnknown = -1;

  State move(State state, size_t column) {
    if (moves_[state * width_ + column] == kUnknown) expand(state);
    return moves_[state * width_ + column];
  }
  State state_of(Places places);
  void append(Places& places, State more);
  bool call_parts(const Place& place, Calls& calls);
  void expand(State state);
  void spend(int64_t work);

  const ByteGrammar* grammar_;
  size_t width_;  // a column for each class of bytes, and one for the end
  std::map<Places, State> states_;
  std::vector<const Places*> places_;  // by state. A state's places refer only to earlier states
  std::vector<State> moves_;
  int64_t bytes_ = 0;
  int64_t most_saved_work_;
  int64_t work_left_;
};

}  // namespace bitmill::grammar
