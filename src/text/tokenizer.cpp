// Runs text through the parts of a TokenizerSpec, and tokens back into text.
#include "text/tokenizer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "io/checkpoint.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/spec.h"

namespace bitmill {
namespace {

using text::AddedTokenFinder;
using text::TokenKind;

constexpr size_t kMaxTextBytes = size_t{1} << 30;  // positions in a word have 32 bits, and normalizing may expand it

TokenizerSpec read_spec(const Checkpoint& checkpoint) {
  try {
    return checkpoint.kind() == CheckpointKind::gguf ? read_gguf_tokenizer(checkpoint)
                                                     : read_json_tokenizer(checkpoint);
  } catch (const Error& error) {
    const std::string path = checkpoint.path().string();
    if (std::string_view(error.what()).find(path) != std::string_view::npos) throw;
    fail(error.kind(), "{}: {}", path, error.what());
  }
}

std::string unspell_space_marks(std::string_view spelled) {
  if (uint8_t byte = 0; spelled.size() == 6 && spelled.starts_with("<0x") && spelled.ends_with('>') &&
                        std::from_chars(&spelled[3], &spelled[5], byte, 16).ptr == &spelled[5]) {
    return {static_cast<char>(byte)};
  }
  std::string piece;
  for (size_t at = 0; (at = spelled.find(text::kSpaceMark)) != std::string_view::npos;) {
    piece.append(spelled.substr(0, at)) += ' ';
    spelled.remove_prefix(at + text::kSpaceMark.size());
  }
  return piece.append(spelled);
}

std::string unspell(std::string_view spelled, TokenKind kind, Spelling spelling) {
  if (kind == TokenKind::unused) return {};
  if (kind == TokenKind::control) return std::string(spelled);
  if (spelling == Spelling::space_mark) return unspell_space_marks(spelled);
  if (spelling == Spelling::continuing_mark) {
    return spelled.starts_with("##") ? std::string(spelled.substr(2)) : std::string(" ").append(spelled);
  }
  if (auto bytes = kind == TokenKind::normal ? text::unspell_bytes(spelled) : std::nullopt) return *std::move(bytes);
  return std::string(spelled);
}

void check_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail(ErrorKind::invalid_argument, "a text of {} bytes is over the limit of 1 GiB", bytes);
}

/// Added tokens are cut out of a text twice: before it is normalized, and after.
struct Finders {
  AddedTokenFinder raw;
  AddedTokenFinder normalized;
};

}  // namespace

struct Tokenizer::Impl {
  explicit Impl(TokenizerSpec parts) : spec(std::move(parts)) {
    const text::Vocabulary& vocabulary = *spec.vocabulary;
    for (text::AddedToken token : spec.added) {
      add(in_text, token);
      token.control |= vocabulary.is_markup(token.id) || token.id == spec.bos || token.id == spec.eos;
      token.normalized &= !token.control;  // marks do not survive normalizing
      add(in_prompt, token);
    }
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
      pieces += unspell(vocabulary.text(id), vocabulary.kind(id), spec.spelling);
      piece_bounds.push_back(pieces.size());
    }
    std::ranges::sort(spec.end_tokens);
    spec.end_tokens.erase(std::unique(spec.end_tokens.begin(), spec.end_tokens.end()), spec.end_tokens.end());
  }

  [[nodiscard]] std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const text::Normalizer& normalizer : spec.normalizers) {
      result = normalizer(result);
      text::check_growth(text.size(), result.size());
    }
    return result;
  }

  void add(Finders& finders, const text::AddedToken& token) const {
    const std::string_view content = spec.vocabulary->text(token.id);
    token.normalized ? finders.normalized.add(normalize(content), token) : finders.raw.add(content, token);
  }

  void encode(std::string_view input, const Finders& finders, const AddedTokenFinder::Permit& permit,
              std::vector<int32_t>& ids) const {
    // sinks[i] feeds pre-tokenizer i, and the last one the word model.
    std::vector<text::WordSink> sinks(spec.pre_tokenizers.size() + 1);
    sinks.back() = [&, fed = size_t{0}](std::string_view word, bool) mutable {
      text::check_growth(input.size(), fed += word.size());
      spec.model(word, ids);
    };
    for (size_t i = 0; i < spec.pre_tokenizers.size(); ++i) {
      sinks[i] = [&step = spec.pre_tokenizers[i], &next = sinks[i + 1], size = input.size(), fed = size_t{0}](
                     std::string_view word, bool first) mutable {
        text::check_growth(size, fed += word.size());
        step(word, first, next);
      };
    }
    finders.raw.cut(input, permit, ids, [&](std::string_view raw, size_t raw_offset) {
      finders.normalized.cut(normalize(raw), permit, ids, [&](std::string_view plain, size_t offset) {
        sinks[0](plain, raw_offset == 0 && offset == 0);
      });
    });
  }

  TokenizerSpec spec;
  Finders in_text;
  Finders in_prompt;
  std::string pieces;
  std::vector<size_t> piece_bounds{0};
};

Tokenizer::Tokenizer(const Checkpoint& checkpoint) : Tokenizer(read_spec(checkpoint)) {}

Tokenizer::Tokenizer(TokenizerSpec spec) : impl_(std::make_shared<const Impl>(std::move(spec))) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  check_size(text.size());
  std::string repaired;
  if (!unicode::is_valid(text)) text = repaired = unicode::repaired(text);
  std::vector<int32_t> ids;
  if (options.add_special) ids = impl_->spec.before;
  impl_->encode(text, impl_->in_text, [&](size_t, size_t) { return options.parse_special; }, ids);
  if (options.add_special) ids.insert(ids.end(), impl_->spec.after.begin(), impl_->spec.after.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode_prompt(const MarkedText& prompt, bool is_start) const {
  check_size(prompt.size());
  require_utf8(prompt.str(), "the prompt");
  std::vector<int32_t> ids;
  const auto unmarked = [&](size_t begin, size_t end) { return !prompt.marked(begin, end); };
  impl_->encode(prompt.str(), impl_->in_prompt, unmarked, ids);
  const std::vector<int32_t>& before = impl_->spec.before;
  if (is_start && !before.empty() && (ids.empty() || ids[0] != before[0])) ids.insert(ids.begin(), before[0]);
  return ids;
}

TextFrame Tokenizer::frame() const { return {.before = impl_->spec.before, .after = impl_->spec.after}; }

const std::optional<TextFrame>& Tokenizer::pair_frame() const { return impl_->spec.pair; }

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  StreamDecoder decoder(*this, {.starts_text = true});
  std::string text;
  for (const int32_t id : ids) text += decoder.push(id);
  return text + decoder.finish();
}

int32_t Tokenizer::vocab_size() const { return impl_->spec.vocabulary->size(); }

std::span<const int32_t> Tokenizer::end_tokens() const { return impl_->spec.end_tokens; }

bool Tokenizer::is_control(int32_t id) const {
  return impl_->spec.vocabulary->contains(id) && impl_->spec.vocabulary->kind(id) == TokenKind::control;
}

std::string_view Tokenizer::piece(int32_t id) const {
  if (!impl_->spec.vocabulary->contains(id)) {
    fail(ErrorKind::invalid_argument, "the token id {} is outside the vocabulary of {}", id, vocab_size());
  }
  const std::vector<size_t>& bounds = impl_->piece_bounds;
  return std::string_view(impl_->pieces).substr(bounds[id], bounds[id + 1] - bounds[id]);
}

StreamDecoder::StreamDecoder(Tokenizer tokenizer, DecodeOptions options)
    : tokenizer_(std::move(tokenizer)), options_(options) {}

std::string StreamDecoder::push(int32_t id) {
  std::string_view piece = tokenizer_.piece(id);
  if (tokenizer_.is_control(id)) return options_.show_control ? finish() + unicode::repaired(piece) : std::string();
  const bool drops_space = std::exchange(options_.starts_text, false) && tokenizer_.impl_->spec.adds_space;
  if (drops_space && piece.starts_with(' ')) piece.remove_prefix(1);
  held_ += piece;
  std::string text;
  held_.erase(0, held_.size() - unicode::append_repaired(text, held_));
  return text;
}

std::string StreamDecoder::finish() { return unicode::repaired(std::exchange(held_, {})); }

}  // namespace bitmill
