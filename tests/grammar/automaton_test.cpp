// Random grammars, against a search for every way in which a text can fit them.
#include "grammar/automaton.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/error.h"
#include "grammar/token_walk.h"

namespace bitmill::grammar {
namespace {

using Ends = std::set<size_t>;

/// Where a match of the term can end, if it begins at one of `starts`.
Ends ends_of(const Language& language, int32_t index, std::string_view text, Ends starts) {
  const Term& term = language.terms[index];
  Ends ends;
  if (starts.empty()) return ends;
  if (term.kind == Term::sequence) {
    for (const int32_t part : term.parts) starts = ends_of(language, part, text, starts);
    return starts;
  }
  if (term.kind == Term::repetition) {
    const int64_t most = term.most < 0 ? term.least + std::ssize(text) : term.most;
    for (int64_t count = 0; count <= most && !starts.empty(); ++count) {
      if (count >= term.least) std::erase_if(starts, [&](size_t end) { return !ends.insert(end).second; });
      starts = ends_of(language, term.parts[0], text, starts);
    }
    return ends;
  }
  for (const int32_t part : term.parts) ends.merge(ends_of(language, part, text, starts));
  for (const auto& [first, last] : term.ranges) {
    for (const size_t at : starts) {
      if (at < text.size() && std::clamp<char32_t>(text[at], first, last) == char32_t(text[at])) ends.insert(at + 1);
    }
  }
  return ends;
}

std::string random_body(std::mt19937& random, int depth) {
  static constexpr std::array kItems{
      R"("a")", R"("b")", R"("ab")", "[ab]",
      R"("")",  "root",   "other",   R"(("ab" | "a" [ab]? "a" | "abb" | "a" | "b" | "ba"))"};
  static constexpr std::array kCounts{"", "", "", "*", "+", "?", "{2}", "{1,3}", "{2,}", "{0}"};
  std::string body;
  for (auto items = 1 + random() % 4; items > 0; --items) {
    const bool is_group = depth > 0 && random() % 4 == 0;
    body.append(is_group ? "(" + random_body(random, depth - 1) + ")" : kItems[random() % kItems.size()]);
    body.append(kCounts[random() % kCounts.size()]).append(items > 1 && random() % 3 == 0 ? " | " : " ");
  }
  return body;
}

TEST(Automaton, MasksAndEndsAreThoseOfASearch) {
  std::vector<std::string> texts{""};
  for (size_t i = 0; texts[i].size() < 5; ++i) texts.insert(texts.end(), {texts[i] + 'a', texts[i] + 'b'});
  const SortedTokens tokens(texts);
  std::mt19937 random(1);
  int fitting = 0;
  for (int round = 0; round < 200; ++round) {
    std::string source = "root ::= " + random_body(random, 2);
    source.append("\nother ::= ").append(random_body(random, 1));
    const Language language = parse_gbnf(source);
    std::optional<ByteGrammar> grammar;
    try {
      grammar.emplace(language);
    } catch (const Error&) {
      continue;  // a rule begins with itself
    }
    TokenWalk walk(*grammar, tokens);
    walk.begin_answer();
    std::array<uint32_t, 2> first{};
    walk.allow(first);
    for (size_t id = 1; id < texts.size(); ++id) {
      walk.accept(texts[id]);
      std::array<uint32_t, 2> next{};
      const bool fits = ends_of(language, language.whole, texts[id], {0}).contains(texts[id].size());
      ASSERT_EQ(walk.allow(next), fits) << source << "\n" << texts[id];
      ASSERT_EQ((first[id / 32] >> id % 32 & 1) != 0, fits || next[0] != 0) << source << "\n" << texts[id];
      walk.roll_back(1);
      fitting += fits ? 1 : 0;
    }
  }
  EXPECT_GT(fitting, 300);
}

bool fits(const ByteGrammar& grammar, std::string_view text) {
  Automaton automaton(grammar);
  Automaton::State state = automaton.start();
  for (const char byte : text) state = automaton.next(state, byte);
  return automaton.may_end(state);
}

// All within the work of one token.
TEST(Automaton, AListOfWordsAtTheSizeLimitIsNotAmbiguous) {
  static constexpr std::array kLetters{"a", "b", "c", "d", "e", "f", "g", "é", "è", "語"};
  std::mt19937 random(1);
  std::set<std::string> words;
  while (words.size() < 25'000) {
    std::string word;
    for (auto length = 1 + random() % 9; length > 0; --length) word += kLetters[random() % kLetters.size()];
    words.insert(word);
  }
  std::string source = R"(root ::= word (" " word){39})"
                       "\nword ::= \"z\"";
  for (const std::string& word : words) source.append(" | \"").append(word).append("\"");
  const ByteGrammar grammar(parse_gbnf(source));
  std::string text;
  for (int i = 0; i < 39; ++i) text.append(*std::next(words.begin(), 600 * i)).append(" ");
  for (const std::string last : {"a", "é語", "abcd", "gfedc", "ééééé", "gggggg", "語語語語語語語語語語"}) {
    EXPECT_EQ(fits(grammar, text + last), words.contains(last)) << last;
  }
}

TEST(RegularExpressions, AllowOnlyWhatPythonAndJavaScriptMatch) {
  const auto matches = [](std::string_view regex, std::string_view text) {
    return fits(ByteGrammar(parse_regex(regex, "it")), text);
  };
  for (const auto& [regex, good, bad] :
       std::initializer_list<std::array<std::string_view, 3>>{{R"(\S)", "é", "\u00A0"},
                                                              {R"([^\sx])", "é", "\u3000"},
                                                              {R"(\D)", "é", "٣"},
                                                              {R"([^\w])", "-", "é"},
                                                              {R"([^\W\d])", "a", "-"},
                                                              {R"([\w\W])", "é", ""},
                                                              {R"([^]]{2})", "ab", "a]]"},
                                                              {R"([]a]+)", "]a", "b"}}) {
    EXPECT_TRUE(matches(regex, good)) << regex;
    EXPECT_FALSE(matches(regex, bad)) << regex;
  }
  EXPECT_THROW(parse_regex(R"(a\040b)", "it"), Error);
}

}  // namespace
}  // namespace bitmill::grammar
