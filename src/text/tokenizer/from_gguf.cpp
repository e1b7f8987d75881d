// A GGUF file stores the tokens, but only names the rest of its tokenizer. This file knows what the names stand for.
#include <algorithm>

#include "base/error.h"
#include "io/checkpoint.h"
#include "io/generation_config.h"
#include "text/markers.h"
#include "text/tokenizer/recipes.h"
#include "text/tokenizer/spec.h"

namespace bitmill {
namespace {

using namespace text;

TokenKind kind_of(int64_t type) {
  switch (type) {
    case 2:  // unknown
    case 3: return TokenKind::control;
    case 4: return TokenKind::added;
    case 5: return TokenKind::unused;
    default: return TokenKind::normal;  // or a byte
  }
}

class Reader {
 public:
  explicit Reader(const GgufMetadata& metadata) : metadata_(metadata) {}

  TokenizerSpec read() && {
    const std::string_view model = metadata_.string(key("model")).value_or("none");
    if (model == "none" || model == "no_vocab") fail(ErrorKind::bad_file, "the file holds no tokenizer");
    read_tokens();
    read_token_rules(model == "llama" && metadata_.string("general.architecture") == "phi3");
    if (model == "gpt2") {
      read_byte_level();
    } else if (model == "llama") {
      read_sentence_piece();
    } else if (model == "gemma4") {
      read_gemma4();
    } else if (model == "bert") {
      read_word_piece();
    } else if (model == "t5") {
      read_unigram();
    } else {
      fail(ErrorKind::unsupported, "the tokenizer \"{}\" (tokenizer.ggml.model) is not supported", model);
    }
    if (!spec_.after.empty()) {
      spec_.pair =
          usual_pair_frame(spec_, metadata_.boolean("bitmill.tokenizer.typed_pairs").value_or(model == "bert"));
    }
    for (const std::optional<int32_t> end : {spec_.eos, id("eot"), id("eom")}) {
      if (end) spec_.end_tokens.push_back(*end);
    }
    return std::move(spec_);
  }

 private:
  static std::string key(std::string_view name) { return fmt::format("tokenizer.ggml.{}", name); }

  [[nodiscard]] bool flag(std::string_view name, bool fallback) const {
    return metadata_.boolean(key(name)).value_or(fallback);
  }

  /// Converters write -1, signed or not, for a token that is missing.
  [[nodiscard]] std::optional<int32_t> id(std::string_view role, int64_t fallback = kNoToken) const {
    const int64_t value = metadata_.integer(key(role) + "_token_id").value_or(fallback);
    return vocabulary_->contains(value) ? std::optional(static_cast<int32_t>(value)) : std::nullopt;
  }

  void check_count(std::string_view name, int64_t count, int64_t tokens) const {
    if (count != tokens) fail(ErrorKind::bad_file, "{} has {} entries for {} tokens", key(name), count, tokens);
  }

  void read_tokens() {
    const std::vector<std::string_view> tokens = metadata_.strings(key("tokens"));
    if (tokens.empty()) fail(ErrorKind::bad_file, "{} is missing or empty", key("tokens"));
    std::vector<int64_t> types = metadata_.integers(key("token_type"));
    if (types.empty()) types.assign(tokens.size(), 1);
    check_count("token_type", std::ssize(types), std::ssize(tokens));
    vocabulary_->reserve(tokens.size());
    for (int32_t i = 0; i < std::ssize(tokens); ++i) vocabulary_->set(i, tokens[i], kind_of(types[i]));
    spec_.end_tokens = well_known_end_tokens(*vocabulary_);
    // Converters give some control tokens the type of a word, as they do Gemma 4's `<eos>`.
    for (const int32_t end : spec_.end_tokens) vocabulary_->set_kind(end, TokenKind::control);
    for (const std::optional<int32_t> role : {id("bos"), id("eos"), id("eot"), id("eom")}) {
      const bool mistyped =
          role && vocabulary_->kind(*role) == TokenKind::normal && is_marker(vocabulary_->text(*role));
      if (mistyped) vocabulary_->set_kind(*role, TokenKind::control);
    }
    for (int32_t i = 0; i < vocabulary_->size(); ++i) {
      const TokenKind kind = vocabulary_->kind(i);
      if (kind >= TokenKind::added) spec_.added.push_back({.id = i, .control = kind == TokenKind::control});
    }
    spec_.vocabulary = vocabulary_;
    spec_.bos = id("bos");
    spec_.eos = id("eos");
  }

  /// llama.cpp has no key for these. It knows that Phi-3's markers swallow the spaces after them, and so must we.
  void read_token_rules(bool is_phi3) {
    for (const auto& [name, rule] : kAddedTokenRules) {
      std::vector<int64_t> ids = metadata_.integers(fmt::format("bitmill.tokenizer.{}", name));
      std::ranges::sort(ids);
      for (AddedToken& token : spec_.added) token.*rule = std::ranges::binary_search(ids, token.id);
    }
    if (!is_phi3 || metadata_.contains("bitmill.tokenizer.rstrip")) return;
    for (AddedToken& token : spec_.added) {
      const std::string_view text = vocabulary_->text(token.id);
      token.rstrip = text != "<unk>" && text != "<s>" && text != "<|endoftext|>";
    }
  }

  void read_framing(bool add_bos, bool add_eos = false) {
    if (spec_.bos && flag("add_bos_token", add_bos)) spec_.before = {*spec_.bos};
    if (spec_.eos && flag("add_eos_token", add_eos)) spec_.after = {*spec_.eos};
  }

  void read_merges(BpeOptions options) {
    if (!metadata_.contains(key("merges"))) fail(ErrorKind::bad_file, "{} is missing", key("merges"));
    std::vector<MergeRule> merges;
    for (const std::string_view line : metadata_.strings(key("merges"))) merges.push_back(parse_merge(line));
    spec_.model = bpe_from_merges(vocabulary_, merges, std::move(options));
  }

  void read_byte_level() {
    std::optional<std::string_view> name = metadata_.string(key("pre"));
    if (!name && metadata_.string("general.architecture") == "gpt2") name = "gpt-2";
    if (!name) fail(ErrorKind::unsupported, "{} is missing; convert the model again with current tools", key("pre"));
    const Recipe recipe = find_recipe(*name);
    if (flag("normalizer.nfc", recipe.nfc)) spec_.normalizers.push_back(normal_form(unicode::Form::nfc));
    if (flag("add_space_prefix", false)) spec_.pre_tokenizers.push_back(ensure_prefix(" ", Prefix::always));
    for (const std::string& pattern : recipe.patterns) spec_.pre_tokenizers.push_back(split(Pattern(pattern)));
    spec_.pre_tokenizers.push_back(spell_bytes());
    read_merges({.whole_words = recipe.whole_words});
    read_framing(recipe.add_bos);
  }

  BpeOptions read_space_marks(bool add_space) {
    spec_.spelling = Spelling::space_mark;
    spec_.adds_space = flag("add_space_prefix", add_space);
    if (spec_.adds_space) spec_.normalizers.push_back(prepend(" "));
    spec_.normalizers.push_back(replace(Pattern::literal(" "), std::string(kSpaceMark)));
    const int32_t unknown = id("unknown", vocabulary_->find("<unk>")).value_or(kNoToken);
    return {.unknown = unknown, .fuse_unknown = true, .byte_fallback = true};
  }

  [[nodiscard]] std::vector<double> read_scores() const {
    std::vector<double> scores = metadata_.reals(key("scores"));
    check_count("scores", std::ssize(scores), vocabulary_->size());
    return scores;
  }

  void read_space_removal() {
    if (!flag("remove_extra_whitespaces", false)) return;
    spec_.normalizers.push_back(replace(Pattern(R"(\A +| (?= |\z))"), ""));
  }

  void read_unigram() {
    std::string table;
    for (const int64_t byte : metadata_.integers(key("precompiled_charsmap"))) table += static_cast<char>(byte);
    spec_.normalizers.push_back(precompiled(table));
    read_space_removal();
    spec_.spelling = Spelling::space_mark;
    spec_.adds_space = flag("add_space_prefix", true);
    spec_.pre_tokenizers = metaspace(spec_.adds_space ? Prefix::always : Prefix::never, /*cut=*/true);
    const int32_t unknown = id("unknown", vocabulary_->find("<unk>")).value_or(kNoToken);
    spec_.model = unigram(vocabulary_, read_scores(), {unknown});
    read_framing(/*add_bos=*/metadata_.string("general.architecture") == "bert", /*add_eos=*/true);
  }

  void read_sentence_piece() {
    const std::vector<double> stored = read_scores();
    read_space_removal();
    const std::vector<float> scores(stored.begin(), stored.end());
    spec_.model = bpe_from_scores(vocabulary_, scores, read_space_marks(/*add_space=*/true));
    spec_.bos = id("bos", vocabulary_->find("<s>"));
    spec_.eos = id("eos", vocabulary_->find("</s>"));
    read_framing(/*add_bos=*/true);
  }

  void read_gemma4() {
    read_merges(read_space_marks(/*add_space=*/false));
    read_framing(/*add_bos=*/true);
    if (spec_.bos) spec_.before = {*spec_.bos};  // the model needs it, and early files say otherwise
  }

  /// The conversion turns "word" into "▁word" and "##s" into "s".
  void read_word_piece() {
    spec_.spelling = Spelling::space_mark;
    spec_.adds_space = true;
    const bool lower = flag("normalizer.lowercase", vocabulary_->find("▁A") == kNoToken);  // older files do not say
    spec_.normalizers = {
        bert_normalizer({.strip_accents = flag("normalizer.strip_accents", lower), .lowercase = lower})};
    spec_.pre_tokenizers = {bert_words()};
    spec_.model = word_piece(vocabulary_, {.unknown = id("unknown", vocabulary_->find("[UNK]")).value_or(kNoToken),
                                           .first_prefix = std::string(kSpaceMark)});
    if (const auto cls = id("cls", spec_.bos.value_or(vocabulary_->find("[CLS]")))) spec_.before = {*cls};
    if (const auto sep = id("seperator", vocabulary_->find("[SEP]"))) spec_.after = {*sep};  // GGUF's spelling
  }

  const GgufMetadata& metadata_;
  std::shared_ptr<Vocabulary> vocabulary_ = std::make_shared<Vocabulary>();
  TokenizerSpec spec_;
};

}  // namespace

TokenizerSpec read_gguf_tokenizer(const Checkpoint& checkpoint) {
  TokenizerSpec spec = Reader(checkpoint.metadata()).read();
  for (const int32_t id : read_generation_config(checkpoint).end_tokens) {
    if (spec.vocabulary->contains(id)) spec.end_tokens.push_back(id);
  }
  return spec;
}

}  // namespace bitmill
