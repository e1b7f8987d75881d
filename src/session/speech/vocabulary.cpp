#include "session/speech/vocabulary.h"

#include "base/error.h"
#include "base/printable.h"
#include "base/strings.h"

namespace bitmill {
namespace {

constexpr int64_t kEnglishOnlyWidth = 51864;  // those models have tokens for languages too, but never met them

int32_t find_token(const ModelText& text, std::string_view name, int64_t width) {
  const std::optional<int32_t> id = text.token_of(name);
  if (!id || *id >= width)
    fail(ErrorKind::bad_file, "the model's tokenizer is not Whisper's: it has no token {}", name);
  return *id;
}

void refuse_other_rules(const GenerationConfig& config) {
  std::vector<std::string> names;
  for (const auto& setting : config.unapplied) names.emplace_back(setting.name);
  if (config.repetition_penalty.value_or(1) != 1) names.emplace_back("repetition_penalty");
  if (config.no_repeat_ngram_size > 0) names.emplace_back("no_repeat_ngram_size");
  if (!config.bad_words_ids.empty()) names.emplace_back("bad_words_ids");
  if (!config.sequence_bias.empty()) names.emplace_back("sequence_bias");
  if (!names.empty()) {
    fail(ErrorKind::unsupported, "`{}` is not implemented for Whisper; remove that generation setting", names[0]);
  }
}

}  // namespace

SpeechVocabulary::SpeechVocabulary(const ModelText& text, int64_t width)
    : tokenizer(text.tokenizer()),
      multilingual(width != kEnglishOnlyWidth),
      start(find_token(text, "<|startoftranscript|>", width)),
      translate(find_token(text, "<|translate|>", width)),
      transcribe(find_token(text, "<|transcribe|>", width)),
      previous(find_token(text, "<|startofprev|>", width)),
      no_timestamps(find_token(text, "<|notimestamps|>", width)),
      no_speech(no_timestamps - 1),  // under either of its names
      rules{find_token(text, "<|endoftext|>", width), no_timestamps + 1} {
  if (rules.end >= start || start + 1 >= translate || translate >= no_speech || rules.first_timestamp >= width) {
    fail(ErrorKind::bad_file, "the model's tokenizer is not Whisper's: its control tokens are in another order");
  }
  refuse_other_rules(text.generation());
  for (const int32_t id : text.generation().suppress_tokens) {
    if (id < rules.end) rules.suppressed.push_back(id);
  }
  for (const int32_t id : text.generation().begin_suppress_tokens) {
    if (id <= rules.end) rules.suppressed_at_first.push_back(id);
  }
}

int32_t SpeechVocabulary::language(std::string_view code) const {
  const std::string wanted = lowercase(trimmed(code.substr(0, code.find_first_of("-_"))));
  std::string known;
  for (int32_t id = start + 1; id < (multilingual ? translate : start + 2); ++id) {
    if (code_of(id) == wanted) return id;
    known.append(known.empty() ? "" : " ").append(code_of(id));
  }
  fail(ErrorKind::invalid_argument, "the model has no language '{}'; give one of the codes: {}", printable(code, 40),
       known);
}

std::string SpeechVocabulary::code_of(int32_t language_token) const {
  return std::string(trimmed(tokenizer.piece(language_token), "<|>"));
}

}  // namespace bitmill
