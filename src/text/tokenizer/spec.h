// A tokenizer as parts. Text passes through them in the order of the fields. GGUF and tokenizer.json both load into it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "text/tokenizer.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/vocabulary.h"
#include "text/tokenizer/word_model.h"

namespace bitmill {

class Checkpoint;

/// How a normal token spells its text.
enum class Spelling : uint8_t {
  bytes,            // "Ġword": a character a byte
  space_mark,       // "▁word", and "<0x0A>" for a byte
  continuing_mark,  // "word", then "##s"
};

struct TokenizerSpec {
  std::vector<text::AddedToken> added;
  std::vector<text::Normalizer> normalizers;
  std::vector<text::PreTokenizer> pre_tokenizers;
  text::WordModel model;
  std::vector<int32_t> before;  // what `add_special` puts around a text
  std::vector<int32_t> after;
  std::optional<TextFrame> pair;

  std::shared_ptr<const text::Vocabulary> vocabulary;
  Spelling spelling = Spelling::bytes;
  bool adds_space = false;  // decoding a whole text gives a space before it
  std::optional<int32_t> bos;
  std::optional<int32_t> eos;
  std::vector<int32_t> end_tokens;
};

/// The two usual frames of a pair, from that of one text: BERT's has one separator and types, RoBERTa's two and none.
inline TextFrame usual_pair_frame(const TokenizerSpec& spec, bool as_bert) {
  TextFrame frame{spec.before, spec.after, spec.after};
  if (as_bert) frame.second_type = frame.between.size();
  if (!as_bert) frame.between.insert(frame.between.end(), spec.after.begin(), spec.after.end());
  return frame;
}

TokenizerSpec read_gguf_tokenizer(const Checkpoint& checkpoint);
TokenizerSpec read_json_tokenizer(const Checkpoint& checkpoint);
TokenizerSpec read_tiktoken_tokenizer(const Checkpoint& checkpoint);
/// For either kind of folder, once the vocabulary is whole: the tokens that begin and end a text.
void read_token_roles(const Checkpoint& checkpoint, TokenizerSpec& spec);

}  // namespace bitmill
