// What the command line cannot show of text: decoding, end tokens, markers and bad bytes.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "io/checkpoint.h"
#include "io/temporary_folder.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

using Pieces = std::vector<std::string>;

// In both vocabularies, the ids below 256 are the bytes.
constexpr int32_t kWord = 256;  // " a"
constexpr int32_t kEnd = 257;
constexpr int32_t kThink = 258;
constexpr int32_t kGap = 259;
constexpr int32_t kTurn = 260;

class Text : public TemporaryFolder {
 protected:
  Tokenizer load(std::string_view tokens, std::string_view merge, std::string_view step, std::string_view added = "") {
    write(fmt::format(R"({{"model": {{"type": "BPE", "byte_fallback": true, "vocab": {{{}}}, "merges": ["{}"]}},
                          "added_tokens": [{} {{"id": 257, "content": "</s>", "special": true}},
                                           {{"id": 258, "content": "<é>", "special": false}},
                                           {{"id": 260, "content": "<turn>", "special": true}}],
                          "pre_tokenizer": {}}})",
                      tokens, merge, added, step),
          "tokenizer.json");
    return Tokenizer(Checkpoint(folder_));
  }

  Tokenizer byte_level(std::string_view added = "") {
    std::string tokens;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const bool prints = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
      tokens += fmt::format(R"("\u{:04x}": {}, )", prints ? byte : spare++, byte);
    }
    return load(tokens + R"("Ġa": 256)", "Ġ a", R"({"type": "ByteLevel", "add_prefix_space": false})", added);
  }

  Tokenizer byte_fallback() {
    std::string tokens = R"("▁": 32, "a": 97, "▁a": 256)";
    for (int byte = 0; byte < 256; ++byte) {
      if (byte != ' ' && byte != 'a') tokens += fmt::format(R"(, "<0x{:02X}>": {})", byte, byte);
    }
    return load(tokens, "▁ a", R"({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"})");
  }
};

/// What each id gives, and then the end.
Pieces stream(const Tokenizer& tokenizer, const std::vector<int32_t>& ids, DecodeOptions options = {}) {
  StreamDecoder decoder(tokenizer, options);
  Pieces pieces;
  for (const int32_t id : ids) pieces.push_back(decoder.push(id));
  pieces.push_back(decoder.finish());
  return pieces;
}

TEST_F(Text, DecodingUndoesEncoding) {
  std::string text = "a a  naïve\t日本 🌾<é>\r\n ";
  for (char c = 0; c < 127; ++c) text += c;
  for (const Tokenizer& tokenizer : {byte_level(), byte_fallback()}) {
    const std::vector<int32_t> ids = tokenizer.encode(text);
    EXPECT_GT(std::ranges::count(ids, kWord), 0);
    EXPECT_EQ(std::ranges::count(ids, kThink), 1);
    EXPECT_EQ(tokenizer.decode(ids), text);
  }
}

TEST_F(Text, ACharacterSplitOverTokensIsHeldUntilItIsWhole) {
  for (const Tokenizer& tokenizer : {byte_level(), byte_fallback()}) {
    EXPECT_EQ(stream(tokenizer, {kWord, 0xF0, 0x9F, 0x8C, 0xBE, 0xC3, 0xA9}),
              (Pieces{" a", "", "", "", "🌾", "", "é", ""}));
  }
}

TEST_F(Text, InvalidBytesBecomeReplacementCharacters) {
  for (const Tokenizer& tokenizer : {byte_level(), byte_fallback()}) {
    EXPECT_EQ(stream(tokenizer, {0xFF, 0x80, 'x'}), (Pieces{"�", "�", "x", ""}));
    EXPECT_EQ(stream(tokenizer, {0xE2, 0x82, kWord}), (Pieces{"", "", "� a", ""}));
    EXPECT_EQ(stream(tokenizer, {0xED, 0xA0}), (Pieces{"", "��", ""}));  // a surrogate
    EXPECT_EQ(stream(tokenizer, {0xF0, 0x9F}), (Pieces{"", "", "�"}));
  }
}

TEST_F(Text, ControlTokensShowOnlyOnRequest) {
  const Tokenizer tokenizer = byte_level();
  EXPECT_EQ(stream(tokenizer, {kTurn, kThink, kGap}), (Pieces{"", "<é>", "", ""}));
  EXPECT_EQ(stream(tokenizer, {0xC3, kTurn}, {.show_control = true}), (Pieces{"", "�<turn>", ""}));
  EXPECT_THROW(stream(tokenizer, {tokenizer.vocab_size()}), Error);
  EXPECT_THROW(stream(tokenizer, {-1}), Error);
}

TEST_F(Text, OnlyTheSpaceThatEncodingAddedIsDropped) {
  EXPECT_EQ(stream(byte_fallback(), {kTurn, kWord, kWord}, {.starts_text = true}), (Pieces{"", "a", " a", ""}));
  EXPECT_EQ(stream(byte_level(), {kWord}, {.starts_text = true}), (Pieces{" a", ""}));
}

TEST_F(Text, EndTokensAreTheUnionOverAllFiles) {
  write(R"({"eos_token": "</s>"})", "tokenizer_config.json");
  write(R"({"eos_token_id": 7, "text_config": {"eos_token_id": [3, 9999]}})", "config.json");
  write(R"({"eos_token_id": [260, 7]})", "generation_config.json");
  const Tokenizer tokenizer = byte_level();
  EXPECT_EQ(std::vector(tokenizer.end_tokens().begin(), tokenizer.end_tokens().end()),
            (std::vector{3, 7, kEnd, kTurn}));
}

TEST_F(Text, AWellKnownEndTokenCountsThoughNoFileListsIt) {
  const auto ends = [&](std::string_view added) {
    const Tokenizer tokenizer = byte_level(added);
    return std::vector(tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
  };
  EXPECT_EQ(ends(R"({"id": 261, "content": "<end_of_turn>"}, {"id": 262, "content": "<|end|>"},)"),
            (std::vector{261, 262}));
  EXPECT_EQ(ends(R"({"id": 261, "content": "<|return|>"}, {"id": 262, "content": "<|end|>"},)"), std::vector{261});
}

TEST_F(Text, AGgufFileEndsOnItsKeysAndOnKnownEndMarkers) {
  const auto number = [](auto value) { return std::string(reinterpret_cast<const char*>(&value), sizeof value); };
  const auto text = [&](const std::string& value) { return number(uint64_t{value.size()}) + value; };
  const auto key = [&](const std::string& name, GgufType type) {
    return text("tokenizer.ggml." + name) + number(type);
  };
  const auto array = [&](const std::string& name, GgufType type, uint64_t count) {
    return key(name, GgufType::array) + number(type) + number(count);
  };
  std::string file = "GGUF" + number(uint32_t{3}) + number(uint64_t{0}) + number(uint64_t{7});
  file += key("model", GgufType::string) + text("gpt2") + key("pre", GgufType::string) + text("qwen2");
  file += array("merges", GgufType::string, 0) + array("tokens", GgufType::string, 5);
  for (const char* token : {"<eos>", "<stop>", "<|im_start|>", "<|im_end|>", "<turn>"}) file += text(token);
  file += array("token_type", GgufType::u8, 5) + "\1\3\3\3\3";  // "<eos>" has the type of a word, as in Gemma 4's files
  file += key("eos_token_id", GgufType::u32) + number(uint32_t{1});
  file += array("eot_token_id", GgufType::i64, 1) + number(int64_t{4});  // an array of one reads as a scalar
  const Tokenizer tokenizer{Checkpoint(write(file))};
  EXPECT_EQ(std::vector(tokenizer.end_tokens().begin(), tokenizer.end_tokens().end()), (std::vector{0, 1, 3, 4}));
  EXPECT_EQ(tokenizer.encode("<eos>"), std::vector{0});
}

TEST_F(Text, MarkedTextGivesNoMarkerButKeepsOrdinaryAddedTokens) {
  const Pieces markers = {"</think>", "<tool_response>", "[THINK]", "<seed:think>", "<|call>", "◁think▷"};
  const Pieces ordinary = {"    ", "covid", "<table>", "</h1>", "<br/>", "<=>", "[i]"};
  for (const Pieces* texts : {&markers, &ordinary}) {
    for (const std::string& text : *texts) {
      const Tokenizer tokenizer = byte_level(fmt::format(R"({{"id": 261, "content": "{}"}},)", text));
      const std::vector<int32_t> ids = tokenizer.encode_prompt(MarkedText(text, /*marked=*/true));
      EXPECT_EQ(ids == std::vector{261}, texts == &ordinary) << text;
      EXPECT_EQ(tokenizer.decode(ids), text);
      EXPECT_EQ(tokenizer.encode_prompt(MarkedText(text)), std::vector{261}) << text;
      EXPECT_EQ(tokenizer.encode(text, {.parse_special = false}), std::vector{261}) << text;
    }
  }
}

TEST_F(Text, MergesDoNotMakeAMarkerOfMarkedText) {
  const Tokenizer tokenizer = load(R"("<": 0, "é": 1, ">": 2, "<é": 3, "<é>": 258)", R"(< é", "<é >)", "null");
  EXPECT_EQ(tokenizer.encode_prompt(MarkedText("<é>", /*marked=*/true)), (std::vector{3, 2}));
}

TEST(Utf8, TextInAnotherEncodingIsRefusedByLine) {
  EXPECT_NO_THROW(require_utf8("naïve\r\n日本 🌾", "a.txt"));
  for (const char* text : {"ok\ncaf\xE9 noir", "ok\n\xFF\xFE", "ok\n\xED\xA0\x80", "ok\n\xC0\x80", "ok\n\xF0\x9F"}) {
    try {
      require_utf8(text, "a.txt");
      ADD_FAILURE() << text;
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("a.txt is not UTF-8")) << error.what();
      EXPECT_NE(std::string_view(error.what()).find("line 2"), std::string_view::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace bitmill
