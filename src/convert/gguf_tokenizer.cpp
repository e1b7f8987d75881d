// From tokenizer.json to GGUF's keys. GGUF only names a tokenizer's steps, so the name is looked up by what the steps
// are, in the table that the reader uses. Steps that have no name are refused.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/base64.h"
#include "base/error.h"
#include "convert/outputs.h"
#include "text/settings.h"
#include "text/tokenizer/json_file.h"
#include "text/tokenizer/recipes.h"
#include "text/tokenizer/spec.h"

namespace bitmill::convert {
namespace {

using namespace text;

enum TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// Spellings of one expression, and the one that they are compared in.
constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
    {R"([\p{L}])", R"(\p{L})"},
    {"\r", R"(\r)"},
    {"\n", R"(\n)"},
    {"[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]", R"([\u0800-\u9FA5\uAC00-\uD7FF])"}};

std::string respelled(std::string pattern) {
  for (const auto& [from, to] : kSpellings) {
    for (size_t at = 0; (at = pattern.find(from, at)) != std::string::npos; at += to.size())
      pattern.replace(at, from.size(), to);
  }
  return pattern;
}

/// A stage is null, one step, or a Sequence.
void append_steps(const Json& stage, const char* list, std::vector<Json>& steps) {
  if (stage.is_null()) return;
  if (stage.at("type") != "Sequence") return steps.push_back(stage);
  for (const Json& step : stage.at(list)) append_steps(step, list, steps);
}

bool is_set(const Json& object, const char* name, bool fallback = false) {
  return object.contains(name) && !object[name].is_null() ? object[name].get<bool>() : fallback;
}

bool is_byte_token(std::string_view text) { return text.size() == 6 && text.starts_with("<0x") && text.ends_with('>'); }

class TokenizerWriter {
 public:
  TokenizerWriter(const Source& source, GgufKeys& keys)
      : source_(source),
        keys_(keys),
        spec_(read_json_tokenizer(source.checkpoint)),
        vocabulary_(*spec_.vocabulary),
        file_(source.checkpoint.folder() / "tokenizer.json"),
        model_(file_.tree.at("model")) {
    append_steps(file_.tree.value("normalizer", Json()), "normalizers", normalizers_);
    append_steps(file_.tree.value("pre_tokenizer", Json()), "pretokenizers", cutters_);
  }

  void write() {
    list_tokens();
    if (spec_.spelling == Spelling::continuing_mark) {
      write_word_piece();
    } else if (!file_.scores.empty()) {
      write_unigram();
      write_framing();
    } else {
      spec_.spelling == Spelling::bytes ? write_byte_level() : write_space_marked();
      write_framing();
    }
    if (source_.network.output == Output::score) write_pair_frame();
    set("tokens", tokens_);
    set("token_type", types_);
    write_roles();
    for (const auto& [name, rule] : kAddedTokenRules) {
      std::vector<int32_t> ids;
      for (const AddedToken& token : spec_.added) {
        if (token.*rule) ids.push_back(token.id);
      }
      if (!ids.empty()) keys_.set(fmt::format("bitmill.tokenizer.{}", name), ids);
    }
  }

 private:
  template <class T>
  void set(std::string_view name, const T& value) {
    keys_.set(fmt::format("tokenizer.ggml.{}", name), value);
  }

  void set_id(std::string_view role, int32_t id) {
    if (id >= 0 && id < std::ssize(tokens_)) set(fmt::format("{}_token_id", role), static_cast<uint32_t>(id));
  }

  [[noreturn]] void refuse(std::string_view part, const Json& steps) const {
    source_.refuse(fmt::format("there is no name for its tokenizer's {} {}", part, steps.dump()));
  }

  /// One for each row of the embedding, as llama.cpp demands.
  void list_tokens() {
    const int64_t rows = source_.network.vocab;
    for (int32_t id = 0; id < rows; ++id) {
      const TokenKind kind = vocabulary_.contains(id) ? vocabulary_.kind(id) : TokenKind::unused;
      tokens_.push_back(kind == TokenKind::unused ? fmt::format("[PAD{}]", id) : std::string(vocabulary_.text(id)));
      types_.push_back(kind == TokenKind::normal    ? kNormal
                       : kind == TokenKind::added   ? kUserDefined
                       : kind == TokenKind::control ? kControl
                                                    : kUnused);
    }
    for (auto id = static_cast<int32_t>(rows); id < vocabulary_.size(); ++id) {
      if (vocabulary_.kind(id) != TokenKind::normal) continue;
      source_.refuse(
          fmt::format("its tokenizer has {} tokens, but its embedding only {} rows", vocabulary_.size(), rows));
    }
    if (vocabulary_.size() > rows) {
      source_.job.note(fmt::format("left out the added tokens from {} on, which have no row in the embedding", rows));
    }
  }

  void write_merges() {
    std::vector<std::string> merges;
    for (const auto& [left, right] : file_.merges) merges.push_back(fmt::format("{} {}", left, right));
    set("merges", merges);
  }

  /// The expressions that cut a text, each the words of the one before.
  [[nodiscard]] std::vector<std::string> word_patterns() const {
    std::vector<std::string> patterns;
    for (const Json& step : cutters_) {
      const bool last = &step == &cutters_.back();
      if (last && step.at("type") == "ByteLevel" && !is_set(step, "add_prefix_space", true)) {
        if (is_set(step, "use_regex", true)) patterns.emplace_back(kGpt2Words);
      } else if (!last && step.at("type") == "Digits" && is_set(step, "individual_digits")) {
        patterns.emplace_back(R"(\p{N})");
      } else if (!last && step.at("type") == "Split" && step.at("pattern").contains("Regex")) {
        patterns.push_back(respelled(step["pattern"]["Regex"].get<std::string>()));
        // Keeping only the matches is the same as isolating them, for the known expressions that match all text.
        const bool keeps_all =
            patterns.back().ends_with(R"(|\s+)") && step.at("behavior") == "Removed" && is_set(step, "invert");
        if (step.at("behavior") != "Isolated" && !keeps_all) refuse("pre-tokenizer", cutters_);
      } else {
        refuse("pre-tokenizer", cutters_);
      }
    }
    return patterns;
  }

  void write_byte_level() {
    const bool nfc = normalizers_.size() == 1 && normalizers_[0].at("type") == "NFC";
    if (!normalizers_.empty() && !nfc) refuse("normalizer", normalizers_);
    const std::vector<std::string> patterns = word_patterns();
    const bool whole_words = is_set(model_, "ignore_merges");
    for (Recipe& recipe : all_recipes()) {
      for (std::string& pattern : recipe.patterns) pattern = respelled(pattern);
      if (recipe.patterns != patterns || recipe.whole_words != whole_words) continue;
      set("model", "gpt2");
      set("pre", recipe.names[0]);
      if (nfc != recipe.nfc) set("normalizer.nfc", nfc);
      return write_merges();
    }
    refuse(fmt::format("pre-tokenizer with ignore_merges {}:", whole_words ? "on" : "off"), cutters_);
  }

  /// Spaces become marks, perhaps with one more in front, and the text is not cut.
  void check_space_steps() const {
    const Json mark = kSpaceMark;
    const Json space = {{"String", " "}};
    bool marked = false;
    for (const Json& step : normalizers_) {
      const bool marks = step.at("type") == "Replace" && step.at("pattern") == space && step.at("content") == mark;
      if (!marks && (step.at("type") != "Prepend" || step.at("prepend") != mark)) refuse("normalizer", normalizers_);
      marked |= marks;
    }
    for (const Json& step : cutters_) {
      const bool marks = step.at("type") == "Metaspace" && !is_set(step, "split", true);
      const bool idle = marked && step.at("type") == "Split" && step.at("pattern") == space && !is_set(step, "invert");
      if (!marks && !idle) refuse("pre-tokenizer", cutters_);
      if (marks && spec_.adds_space) {
        source_.job.note(
            "GGUF puts a space before every stretch of text, also after a special token or before a space");
      }
      marked |= marks;
    }
    if (!marked || !is_set(model_, "byte_fallback") || is_set(model_, "ignore_merges")) {
      source_.refuse("its tokenizer is neither byte-level nor SentencePiece's BPE with byte fallback");
    }
  }

  /// SentencePiece ranks tokens and not merges. Empty if that would cut the text of any token otherwise.
  std::vector<float> equivalent_scores() {
    std::vector<float> scores(vocabulary_.size());
    const auto stored = std::make_shared<Vocabulary>(vocabulary_);
    for (int64_t rank = std::ssize(file_.merges) - 1; rank >= 0; --rank) {
      const int32_t id = vocabulary_.find(std::string(file_.merges[rank].first).append(file_.merges[rank].second));
      scores[id] = -static_cast<float>(rank);
      // Gemma's runs of marks are added tokens, but it is the merges that make them from spaces.
      if (id < std::ssize(types_) && types_[id] == kUserDefined && tokens_[id].find(kSpaceMark) != std::string::npos) {
        types_[id] = kNormal;
        stored->set_kind(id, TokenKind::normal);
      }
    }
    const WordModel by_scores = bpe_from_scores(stored, scores, {.byte_fallback = true});
    std::vector<int32_t> expected, actual;
    for (int32_t id = 0; id < stored->size(); ++id) {
      if (stored->kind(id) != TokenKind::normal || is_byte_token(stored->text(id))) continue;
      spec_.model(stored->text(id), expected);
      by_scores(stored->text(id), actual);
      if (actual != expected) return {};
      expected.clear();
      actual.clear();
    }
    scores.resize(tokens_.size());
    return scores;
  }

  void write_space_marked() {
    check_space_steps();
    const Json unknown = model_.value("unk_token", Json());
    for (int32_t id = 0; id < std::ssize(tokens_); ++id) {
      if (is_byte_token(tokens_[id])) types_[id] = kByte;
      if (!unknown.is_string() || tokens_[id] != unknown.get_ref<const std::string&>()) continue;
      types_[id] = kUnknown;
      set_id("unknown", id);
    }
    set("add_space_prefix", spec_.adds_space);
    const bool like_gemma4 = !spec_.adds_space && !spec_.before.empty();
    const auto scores = like_gemma4 && source_.family.gguf == "gemma4" ? std::vector<float>() : equivalent_scores();
    if (scores.empty() && !like_gemma4) source_.refuse("no SentencePiece scores give the merges of its tokenizer");
    set("model", scores.empty() ? "gemma4" : "llama");
    scores.empty() ? write_merges() : set("scores", scores);
  }

  void write_word_piece() {
    if (normalizers_.size() != 1 || normalizers_[0].at("type") != "BertNormalizer" ||
        !is_set(normalizers_[0], "clean_text", true) || !is_set(normalizers_[0], "handle_chinese_chars", true)) {
      refuse("normalizer", normalizers_);
    }
    if (cutters_.size() != 1 || cutters_[0].at("type") != "BertPreTokenizer") refuse("pre-tokenizer", cutters_);
    if (spec_.before.size() != 1 || spec_.after.size() != 1)
      refuse("post-processor", file_.tree.value("post_processor", Json()));
    for (size_t id = 0; id < tokens_.size(); ++id) {
      if (types_[id] != kNormal) continue;
      tokens_[id].starts_with("##") ? tokens_[id].erase(0, 2) : tokens_[id].insert(0, kSpaceMark);
    }
    const bool lower = is_set(normalizers_[0], "lowercase", true);
    set("model", "bert");
    set("normalizer.lowercase", lower);
    set("normalizer.strip_accents", is_set(normalizers_[0], "strip_accents", lower));
    set_id("unknown", vocabulary_.find(model_.value("unk_token", "")));
    set_id("cls", spec_.before[0]);
    set_id("seperator", spec_.after[0]);
    spec_.bos = spec_.before[0];  // where llama.cpp looks for it
  }

  /// GGUF's steps are SentencePiece's: the table, perhaps the removal of spare spaces, and marks for the others.
  void write_unigram() {
    bool squeezes = false;
    for (const Json& step : normalizers_) {
      if (step.at("type") == "Precompiled" && &step == normalizers_.data()) {
        const Json& text = step.at("precompiled_charsmap");
        const std::string table = text.is_null() ? "" : decode_base64(text.get<std::string>()).value_or("");
        const auto* bytes = reinterpret_cast<const std::byte*>(table.data());
        if (!table.empty())
          keys_.copy("tokenizer.ggml.precompiled_charsmap",
                     {GgufType::u8, true, std::ssize(table), bytes, std::ssize(table)});
      } else if (step.at("type") == "Replace" && step.at("pattern") == Json{{"Regex", " {2,}"}}) {
        squeezes = true;
      } else if (step.at("type") != "Strip") {
        refuse("normalizer", normalizers_);
      }
    }
    const bool splits = cutters_.size() == 2 && cutters_[0].at("type") == "WhitespaceSplit";
    if (cutters_.size() != (splits ? 2U : 1U) || cutters_.back().at("type") != "Metaspace")
      refuse("pre-tokenizer", cutters_);
    if (is_set(model_, "byte_fallback")) source_.refuse("its Unigram tokenizer falls back to bytes");
    if (squeezes && !splits)
      source_.job.note("GGUF drops the spaces at the end of a text, which tokenizer.json makes a token of");
    std::vector<float> scores(file_.scores.begin(), file_.scores.end());
    scores.resize(tokens_.size());
    const auto unknown = model_.at("unk_id").get<int32_t>();
    if (unknown < std::ssize(types_)) types_[unknown] = kUnknown;
    set("model", "t5");
    set("pre", "default");
    set("scores", scores);
    set("add_space_prefix", spec_.adds_space);
    set("remove_extra_whitespaces", squeezes || splits);
    set_id("unknown", unknown);
  }

  /// llama.cpp has no key for it.
  void write_pair_frame() {
    if (!spec_.pair) return;
    const bool typed = spec_.pair->second_type.has_value();
    if (spec_.pair != usual_pair_frame(spec_, typed)) refuse("post-processor", file_.tree.at("post_processor"));
    if (typed != (spec_.spelling == Spelling::continuing_mark)) keys_.set("bitmill.tokenizer.typed_pairs", typed);
  }

  void write_framing() {
    if (source_.network.audio) return;  // whose prompt is put together for each window
    const auto frames = [&](const std::vector<int32_t>& side, std::optional<int32_t>& role) {
      if (side.empty()) return false;
      if (side.size() > 1 || side[0] != role.value_or(side[0]))
        refuse("post-processor", file_.tree.at("post_processor"));
      role = side[0];
      return true;
    };
    set("add_bos_token", frames(spec_.before, spec_.bos));
    set("add_eos_token", frames(spec_.after, spec_.eos));
  }

  void write_roles() {
    const NamedTexts named = read_named_tokens(source_.checkpoint);
    for (const TokenRole& role : kTokenRoles) {
      if (const auto text = named.find(role.name); text != named.end())
        set_id(role.gguf_name, vocabulary_.find(text->second));
    }
    if (!spec_.eos && !spec_.end_tokens.empty()) spec_.eos = spec_.end_tokens[0];
    set_id("bos", spec_.bos.value_or(kNoToken));
    set_id("eos", spec_.eos.value_or(kNoToken));
    // llama.cpp has keys for two more end tokens, and knows some by their text. The generation settings hold them all.
    std::vector<int32_t> ends = well_known_end_tokens(vocabulary_);
    const size_t known = ends.size();
    for (const int32_t id : spec_.end_tokens) {
      if (id != spec_.eos && std::ranges::count(ends, id) == 0) ends.push_back(id);
    }
    if (ends.size() > known) set_id("eot", ends[known]);
    if (ends.size() > known + 1) set_id("eom", ends[known + 1]);
  }

  const Source& source_;
  GgufKeys& keys_;
  TokenizerSpec spec_;
  const Vocabulary& vocabulary_;
  const TokenizerFile file_;
  const Json& model_;
  std::vector<Json> normalizers_, cutters_;
  std::vector<std::string> tokens_;
  std::vector<int32_t> types_;
};

}  // namespace

void add_tokenizer(const Source& source, GgufKeys& keys) {
  if (source.has_tokenizer_files()) {
    return reading_json("tokenizer.json", [&] { TokenizerWriter(source, keys).write(); });
  }
  source.job.note("the model has no tokenizer, so the file takes only token ids");
  keys.set("tokenizer.ggml.model", "none");
}

}  // namespace bitmill::convert
