// From a GGUF file's keys to tokenizer.json and the files around it, with the steps that the reader would take.
#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "convert/outputs.h"
#include "io/generation_config.h"
#include "text/settings.h"
#include "text/tokenizer/recipes.h"
#include "text/tokenizer/spec.h"

namespace bitmill::convert {
namespace {

using namespace text;

std::string json_string(std::string_view text) { return Json(text).dump(); }

Json sequence(const char* list, const Json& steps) { return {{"type", "Sequence"}, {list, steps}}; }

Json replacing(std::string_view from, std::string_view to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

void state_byte_level(const Source& source, Json& file, Json& model) {
  const GgufMetadata& metadata = source.checkpoint.metadata();
  if (metadata.boolean("tokenizer.ggml.add_space_prefix").value_or(false)) source.refuse("add_space_prefix is set");
  const Recipe recipe =
      find_recipe(metadata.string("tokenizer.ggml.pre").value_or("gpt-2"));  // or the reader has refused
  const Json bytes = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  Json steps = Json::array();
  for (const std::string& pattern : recipe.patterns) {
    steps.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}});
  }
  steps.push_back(bytes);
  if (metadata.boolean("tokenizer.ggml.normalizer.nfc").value_or(recipe.nfc)) file["normalizer"] = {{"type", "NFC"}};
  file["pre_tokenizer"] = sequence("pretokenizers", steps);
  file["decoder"] = bytes;
  model["ignore_merges"] = recipe.whole_words;
}

void state_space_marks(const Source& source, const TokenizerSpec& spec, Json& file, Json& model) {
  if (source.checkpoint.metadata().boolean("tokenizer.ggml.remove_extra_whitespaces").value_or(false)) {
    source.refuse("remove_extra_whitespaces is set");
  }
  Json normalizers = Json::array({replacing(" ", kSpaceMark)});
  Json decoders = Json::array({replacing(kSpaceMark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (spec.adds_space) {
    normalizers.insert(normalizers.begin(), Json{{"type", "Prepend"}, {"prepend", kSpaceMark}});
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  file["normalizer"] = sequence("normalizers", normalizers);
  file["decoder"] = sequence("decoders", decoders);
  model.update({{"byte_fallback", true}, {"fuse_unk", true}});
  if (spec.vocabulary->find("<unk>") != kNoToken) model["unk_token"] = "<unk>";
}

Json post_processor(const TokenizerSpec& spec) {
  Json single = Json::array();
  Json special = Json::object();
  const auto add = [&](const std::vector<int32_t>& ids) {
    for (const int32_t id : ids) {
      const std::string text(spec.vocabulary->text(id));
      single.push_back({{"SpecialToken", {{"id", text}, {"type_id", 0}}}});
      special[text] = {{"id", text}, {"ids", Json::array({id})}, {"tokens", Json::array({text})}};
    }
  };
  add(spec.before);
  single.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  add(spec.after);
  Json pair = single;
  pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", special}};
}

/// Every way to join two tokens into a third, the highest score first. Of equal scores SentencePiece takes the leftmost
/// pair, so a run of spaces grows from its start: the longer left part comes first.
std::vector<MergeRule> merges_of_scores(const Vocabulary& vocabulary, const std::vector<double>& scores) {
  std::multimap<std::tuple<double, size_t, size_t>, MergeRule, std::greater<>> ranked;
  for (int32_t id = 0; id < vocabulary.size(); ++id) {
    const std::string_view text = vocabulary.text(id);
    for (size_t cut = 1; cut < text.size() && vocabulary.kind(id) == TokenKind::normal && !std::isnan(scores[id]);
         ++cut) {
      const MergeRule merge{text.substr(0, cut), text.substr(cut)};
      if (vocabulary.find(merge.first) != kNoToken && vocabulary.find(merge.second) != kNoToken)
        ranked.emplace(std::tuple(scores[id], cut, text.size() - cut), merge);
    }
  }
  std::vector<MergeRule> merges;
  for (const auto& entry : ranked) merges.push_back(entry.second);
  return merges;
}

/// The two long lists go straight to text: as a tree they would take many times the memory.
std::string tokenizer_json(const Source& source, const TokenizerSpec& spec) {
  const GgufMetadata& metadata = source.checkpoint.metadata();
  const Vocabulary& vocabulary = *spec.vocabulary;
  const std::string_view kind = *metadata.string("tokenizer.ggml.model");
  if (kind == "bert") source.refuse("its tokenizer is WordPiece");
  Json file = {{"version", "1.0"}, {"added_tokens", Json::array()}, {"post_processor", post_processor(spec)}};
  Json model = {{"type", "BPE"}};
  kind == "gpt2" ? state_byte_level(source, file, model) : state_space_marks(source, spec, file, model);
  for (const AddedToken& token : spec.added) {
    file["added_tokens"].push_back({{"id", token.id},
                                    {"content", vocabulary.text(token.id)},
                                    {"special", token.control},
                                    {"normalized", false},
                                    {"single_word", token.single_word},
                                    {"lstrip", token.lstrip},
                                    {"rstrip", token.rstrip}});
  }
  std::vector<MergeRule> merges;
  if (kind == "llama") {
    merges = merges_of_scores(vocabulary, metadata.reals("tokenizer.ggml.scores"));
  } else {
    for (const std::string_view line : metadata.strings("tokenizer.ggml.merges")) merges.push_back(parse_merge(line));
  }

  const auto opened = [](const Json& object) { return object.dump().erase(object.dump().size() - 1); };
  std::string text = opened(file) + ",\"model\":" + opened(model) + ",\"vocab\":{";
  int32_t count = vocabulary.size();
  while (count > 0 && vocabulary.kind(count - 1) == TokenKind::unused) --count;  // padding
  for (int32_t id = 0; id < count; ++id)
    text += fmt::format("{}\n{}:{}", id > 0 ? "," : "", json_string(vocabulary.text(id)), id);
  text += "},\"merges\":[";
  for (const MergeRule& merge : merges) {
    text += fmt::format("{}\n[{},{}]", &merge != merges.data() ? "," : "", json_string(merge.first),
                        json_string(merge.second));
  }
  return text + "]}}\n";
}

}  // namespace

TextFiles text_files_of_gguf(const Source& source) {
  const GgufMetadata& metadata = source.checkpoint.metadata();
  if (const auto kind = metadata.string("tokenizer.ggml.model").value_or("none");
      kind == "none" || kind == "no_vocab") {
    source.job.note("the model has no tokenizer, so the folder takes only token ids");
    return {};
  }
  const TokenizerSpec spec = read_gguf_tokenizer(source.checkpoint);
  TextFiles files;
  reading_json("the tokenizer of " + source.checkpoint.path().string(), [&] {
    files["tokenizer.json"] = tokenizer_json(source, spec);
    // With a class of its own, transformers would rebuild the steps.
    Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
    for (const auto& [role, text] : read_named_tokens(source.checkpoint)) {
      // Naming an ordinary token would turn it into a special one.
      if (spec.vocabulary->kind(spec.vocabulary->find(text)) >= TokenKind::added) config[role] = text;
    }
    if (spec.bos) config["bos_token"] = spec.vocabulary->text(*spec.bos);
    if (spec.eos) config["eos_token"] = spec.vocabulary->text(*spec.eos);
    files["tokenizer_config.json"] = config.dump(2) + "\n";

    Json generation = generation_settings(source.checkpoint);
    if (!spec.end_tokens.empty()) generation["eos_token_id"] = std::set(spec.end_tokens.begin(), spec.end_tokens.end());
    files["generation_config.json"] = generation.dump(2) + "\n";
  });
  for (const auto& [name, text] : read_chat_templates(source.checkpoint)) {
    files[name == "default" ? "chat_template.jinja" : "additional_chat_templates/" + name + ".jinja"] = text;
  }
  return files;
}

}  // namespace bitmill::convert
