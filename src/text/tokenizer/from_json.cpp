// Reads tokenizer.json, the format of the `tokenizers` library. Its truncation and padding are left out on purpose.
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/base64.h"
#include "base/error.h"
#include "io/checkpoint.h"
#include "io/generation_config.h"
#include "io/json_number.h"
#include "text/settings.h"
#include "text/tokenizer/json_file.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/recipes.h"
#include "text/tokenizer/spec.h"

namespace bitmill {
namespace {

using namespace text;

/// This pre-tokenizer counts the two zero-width joiners as part of a word.
constexpr std::string_view kWordsOrSigns = R"([\w\x{200C}\x{200D}]+|[^\w\s\x{200C}\x{200D}]+)";

/// Null if absent. Unlike `Json::value`, it copies nothing.
const Json& field(const Json& object, const char* name) {
  static const Json null;
  return object.contains(name) ? object[name] : null;
}

const std::string& string_of(const Json& value) { return value.get_ref<const std::string&>(); }

std::string string_or(const Json& value, const char* fallback) { return value.is_null() ? fallback : string_of(value); }

bool flag(const Json& object, const char* name, bool fallback = false) {
  const Json& value = field(object, name);
  return value.is_null() ? fallback : value.get<bool>();
}

[[noreturn]] void refuse(std::string_view part, std::string_view name) {
  fail(ErrorKind::unsupported, "the {} \"{}\" in tokenizer.json is not supported", part, name);
}

void check_count(size_t count, size_t limit, std::string_view what) {
  if (count > limit) fail(ErrorKind::bad_file, "tokenizer.json exceeds the limit of {} {}", limit, what);
}

/// Calls `body(type, step)` for each step of a stage, which is null, one step, or a Sequence under the key `list`.
void for_each_step(const Json& stage, const char* list,
                   const std::function<void(const std::string&, const Json&)>& body) {
  if (stage.is_null()) return;
  const std::string& type = string_of(stage.at("type"));
  if (type != "Sequence") return body(type, stage);
  for (const Json& step : stage.at(list)) for_each_step(step, list, body);
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  if (pattern.contains("Regex")) return Pattern(string_of(pattern["Regex"]));
  return Pattern::literal(string_of(pattern.at("String")));
}

Delimiter read_delimiter(const Json& step) {
  const std::string name = string_or(field(step, "behavior"), "Isolated");
  if (name == "Isolated") return Delimiter::isolated;
  if (name == "Removed") return Delimiter::removed;
  if (name == "MergedWithPrevious") return Delimiter::merged_with_previous;
  if (name == "MergedWithNext") return Delimiter::merged_with_next;
  if (name == "Contiguous") return Delimiter::contiguous;
  refuse("split behavior", name);
}

Prefix read_prefix(const Json& step) {
  if (!flag(step, "add_prefix_space", true)) return Prefix::never;
  const std::string name = string_or(field(step, "prepend_scheme"), "always");
  if (name == "always") return Prefix::always;
  if (name == "first") return Prefix::first;
  if (name == "never") return Prefix::never;
  refuse("prepend scheme", name);
}

Normalizer read_normalizer(const std::string& type, const Json& step) {
  if (type == "NFC") return normal_form(unicode::Form::nfc);
  if (type == "NFD") return normal_form(unicode::Form::nfd);
  if (type == "NFKC") return normal_form(unicode::Form::nfkc);
  if (type == "NFKD") return normal_form(unicode::Form::nfkd);
  if (type == "Lowercase") return lowercase();
  if (type == "StripAccents") return strip_marks();
  if (type == "Strip") return strip_spaces(flag(step, "strip_left"), flag(step, "strip_right"));
  if (type == "Prepend") return prepend(string_of(step.at("prepend")));
  if (type == "Replace") return replace(read_pattern(step), string_of(step.at("content")));
  if (type == "Precompiled") {
    const std::optional<std::string> table = decode_base64(string_or(step.at("precompiled_charsmap"), ""));
    if (!table) fail(ErrorKind::bad_file, "tokenizer.json is malformed: its precompiled_charsmap is not base64");
    return precompiled(*table);
  }
  if (type != "BertNormalizer") refuse("normalizer", type);
  const bool lower = flag(step, "lowercase", true);
  return bert_normalizer({.clean = flag(step, "clean_text", true),
                          .space_han = flag(step, "handle_chinese_chars", true),
                          .strip_accents = flag(step, "strip_accents", lower),
                          .lowercase = lower});
}

/// The pre-tokenizers that only cut.
PreTokenizer read_splitter(const std::string& type, const Json& step) {
  if (type == "Split") return split(read_pattern(step), read_delimiter(step), flag(step, "invert"));
  if (type == "Digits") return split(Pattern(flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)"));
  if (type == "Punctuation") return split(Pattern(kPunctuation), read_delimiter(step));
  if (type == "Whitespace") return split(Pattern(kWordsOrSigns), Delimiter::removed, /*invert=*/true);
  if (type == "WhitespaceSplit") return split(Pattern(R"(\s+)"), Delimiter::removed);
  if (type == "CharDelimiterSplit") return split(Pattern::literal(string_of(step.at("delimiter"))), Delimiter::removed);
  if (type == "BertPreTokenizer") return bert_words();
  refuse("pre-tokenizer", type);
}

class Reader {
 public:
  TokenizerSpec read(const Checkpoint& checkpoint, const TokenizerFile& source, const Json& config) && {
    const Json& file = source.tree;
    spec_.vocabulary = vocabulary_;
    spec_.spelling = Spelling::space_mark;
    const Json& model = file.at("model");
    const std::string type = string_or(field(model, "type"), guess_model_type(model));
    if (type != "BPE" && type != "WordPiece" && type != "Unigram") refuse("model", type);
    const Json& vocab = field(model, "vocab");
    if (!(type == "Unigram" ? vocab.is_array() : vocab.is_object()) ||
        (type == "BPE" && !field(model, "merges").is_array())) {
      fail(ErrorKind::bad_file, "tokenizer.json is malformed: its model lacks `vocab` or `merges`");
    }
    vocabulary_->reserve(source.vocabulary.size());
    for (const auto& [text, id] : source.vocabulary) vocabulary_->set(id, text, TokenKind::normal);
    for (const Json& token : field(file, "added_tokens")) add_token(whole_number(token.at("id")), token);
    read_later_tokens(field(config, "added_tokens_decoder"));
    read_token_roles(checkpoint, spec_);

    for_each_step(field(file, "normalizer"), "normalizers", [&](const std::string& name, const Json& step) {
      spec_.normalizers.push_back(read_normalizer(name, step));
      check_count(spec_.normalizers.size(), kMaxSteps, "normalizers");
      if (name == "Prepend" && step.at("prepend") == kSpaceMark) spec_.adds_space = true;
    });
    for_each_step(field(file, "pre_tokenizer"), "pretokenizers", std::bind_front(&Reader::read_pre_tokenizer, this));
    for_each_step(field(file, "post_processor"), "processors", std::bind_front(&Reader::read_post_processor, this));
    if (type == "BPE") read_bpe(model, source.merges);
    if (type == "WordPiece") read_word_piece(model);
    if (type == "Unigram") read_unigram(model, source.scores);
    return std::move(spec_);
  }

 private:
  /// Files from 2020 do not say.
  static const char* guess_model_type(const Json& model) {
    if (model.contains("merges")) return "BPE";
    if (model.contains("max_input_chars_per_word")) return "WordPiece";
    return field(model, "vocab").is_array() ? "Unigram" : "WordLevel";
  }

  void add_token(int64_t id, const Json& token) {
    const bool control = flag(token, "special");
    vocabulary_->set(id, string_of(token.at("content")), control ? TokenKind::control : TokenKind::added);
    spec_.added.push_back({.id = static_cast<int32_t>(id),
                           .control = control,
                           .normalized = flag(token, "normalized", !control),
                           .single_word = flag(token, "single_word"),
                           .lstrip = flag(token, "lstrip"),
                           .rstrip = flag(token, "rstrip")});
  }

  /// Fine-tunes often list their new tokens in tokenizer_config.json alone.
  void read_later_tokens(const Json& tokens) {
    if (tokens.is_null()) return;
    for (const auto& [key, token] : tokens.get_ref<const Json::object_t&>()) {
      int64_t id = kNoToken;
      std::from_chars(key.data(), key.data() + key.size(), id);
      if (!vocabulary_->contains(id) || vocabulary_->kind(static_cast<int32_t>(id)) == TokenKind::unused) {
        add_token(id, token);
      }
    }
  }

  void read_pre_tokenizer(const std::string& type, const Json& step) {
    std::vector<PreTokenizer>& steps = spec_.pre_tokenizers;
    if (type == "ByteLevel") {
      if (flag(step, "add_prefix_space", true)) steps.push_back(ensure_prefix(" ", Prefix::always));
      if (flag(step, "use_regex", true)) steps.push_back(split(Pattern(kGpt2Words)));
      steps.push_back(spell_bytes());
      spec_.spelling = Spelling::bytes;
    } else if (type == "Metaspace") {
      const std::string& mark = string_of(step.at("replacement"));
      if (mark != kSpaceMark) refuse("Metaspace replacement", mark);
      for (PreTokenizer& part : metaspace(read_prefix(step), flag(step, "split", true)))
        steps.push_back(std::move(part));
      spec_.adds_space = read_prefix(step) != Prefix::never;
    } else {
      steps.push_back(read_splitter(type, step));
    }
    check_count(steps.size(), kMaxSteps, "pre-tokenizers");
  }

  [[nodiscard]] int32_t read_id(const Json& value) const {
    const int64_t id = whole_number(value);
    if (!vocabulary_->contains(id)) fail(ErrorKind::bad_file, "the post-processor's token {} does not exist", id);
    return static_cast<int32_t>(id);
  }

  void append_framing(const Json& step, const Json& item, std::vector<int32_t>& side) const {
    const Json& token = step.at("special_tokens").at(string_of(item.at("SpecialToken").at("id")));
    for (const Json& id : token.at("ids")) side.push_back(read_id(id));
    check_count(side.size(), kMaxFramingTokens, "tokens around a text");
  }

  void read_pair_template(const Json& step) {
    TextFrame frame;
    std::vector<int32_t>* side = &frame.before;
    for (const Json& item : field(step, "pair")) {
      const bool is_text = item.contains("Sequence");
      const bool is_second = field(item.at(is_text ? "Sequence" : "SpecialToken"), "type_id") == 1;
      if (is_second && !frame.second_type && side == &frame.between) frame.second_type = side->size();
      if (!is_text) append_framing(step, item, *side);
      if (is_text) side = side == &frame.before ? &frame.between : &frame.after;
    }
    if (side == &frame.after) spec_.pair = std::move(frame);
  }

  void read_post_processor(const std::string& type, const Json& step) {
    std::vector<int32_t> before;
    if (type == "TemplateProcessing") {
      std::vector<int32_t>* side = &before;
      for (const Json& item : step.at("single")) {
        if (item.contains("Sequence")) {
          side = &spec_.after;
        } else {
          append_framing(step, item, *side);
        }
      }
      read_pair_template(step);
    } else if (type == "BertProcessing" || type == "RobertaProcessing") {
      before.push_back(read_id(step.at("cls").at(1)));
      spec_.after.push_back(read_id(step.at("sep").at(1)));
    } else if (type != "ByteLevel") {  // which only adjusts offsets
      refuse("post-processor", type);
    }
    spec_.before.insert(spec_.before.begin(), before.begin(), before.end());
    check_count(spec_.before.size(), kMaxFramingTokens, "tokens around a text");
    if (type == "BertProcessing" || type == "RobertaProcessing")
      spec_.pair = usual_pair_frame(spec_, type == "BertProcessing");
  }

  [[nodiscard]] int32_t read_unknown(const Json& model) const {
    const Json& token = field(model, "unk_token");
    return token.is_null() ? kNoToken : vocabulary_->find(string_of(token));
  }

  void read_bpe(const Json& model, std::span<const MergeRule> merges) {
    if (const char* key = "continuing_subword_prefix"; !string_or(field(model, key), "").empty())
      refuse("BPE option", key);
    if (const Json& dropout = field(model, "dropout"); !dropout.is_null() && dropout.get<double>() != 0) {
      refuse("BPE option", "dropout");
    }
    spec_.model = bpe_from_merges(vocabulary_, merges,
                                  {.unknown = read_unknown(model),
                                   .fuse_unknown = flag(model, "fuse_unk"),
                                   .byte_fallback = flag(model, "byte_fallback"),
                                   .whole_words = flag(model, "ignore_merges"),
                                   .last_suffix = string_or(field(model, "end_of_word_suffix"), "")});
  }

  void read_unigram(const Json& model, const std::vector<double>& scores) {
    const int64_t unknown = field(model, "unk_id").is_null() ? kNoToken : whole_number(model["unk_id"]);
    spec_.model = unigram(
        vocabulary_, scores,
        {vocabulary_->contains(unknown) ? static_cast<int32_t>(unknown) : kNoToken, flag(model, "byte_fallback")});
  }

  void read_word_piece(const Json& model) {
    const std::string prefix = string_or(field(model, "continuing_subword_prefix"), "##");
    if (prefix != "##") refuse("WordPiece prefix", prefix);
    const int64_t longest = whole_number(model.value("max_input_chars_per_word", Json(100)));
    spec_.spelling = Spelling::continuing_mark;
    spec_.adds_space = true;
    spec_.model = word_piece(
        vocabulary_,
        {.unknown = read_unknown(model), .later_prefix = prefix, .max_characters = static_cast<size_t>(longest)});
  }

  std::shared_ptr<Vocabulary> vocabulary_ = std::make_shared<Vocabulary>();
  TokenizerSpec spec_;
};

}  // namespace

void read_token_roles(const Checkpoint& checkpoint, TokenizerSpec& spec) {
  for (const auto& [role, text] : read_named_tokens(checkpoint)) {
    const int32_t id = spec.vocabulary->find(text);
    if (id != kNoToken && role == "bos_token") spec.bos = id;
    if (id != kNoToken && role == "eos_token") spec.eos = id;
  }
  if (spec.eos) spec.end_tokens.push_back(*spec.eos);
  for (const int32_t id : read_generation_config(checkpoint).end_tokens) {
    if (spec.vocabulary->contains(id)) spec.end_tokens.push_back(id);
  }
  for (const int32_t id : well_known_end_tokens(*spec.vocabulary)) spec.end_tokens.push_back(id);
}

TokenizerSpec read_json_tokenizer(const Checkpoint& checkpoint) {
  const std::filesystem::path path = checkpoint.folder() / "tokenizer.json";
  if (!std::filesystem::exists(path)) {
    if (std::filesystem::exists(checkpoint.folder() / "tiktoken.model")) return read_tiktoken_tokenizer(checkpoint);
    fail(ErrorKind::bad_file, "the folder has no tokenizer.json; `save_pretrained` in transformers writes one");
  }
  const std::filesystem::path config_path = checkpoint.folder() / "tokenizer_config.json";
  const Json config = std::filesystem::exists(config_path) ? read_json_file(config_path) : Json();
  TokenizerSpec spec;
  const TokenizerFile file(path);
  reading_json("tokenizer.json", [&] { spec = Reader().read(checkpoint, file, config); });
  file.require_intact();
  return spec;
}

}  // namespace bitmill
