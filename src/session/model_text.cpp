#include "session/model_text.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "session/field.h"
#include "text/exact_json.h"
#include "text/unicode.h"

namespace bitmill {
namespace {

Tool tool_of(const std::string& json) {
  const OrderedJson tool = parse_exact_json(json, "a tool");
  const OrderedJson& function = tool.contains("function") ? tool["function"] : tool;
  const std::string& name = JsonField(&function, "tools[].function")["name"].text();
  Tool read = make_tool(name, function.value("parameters", OrderedJson()));
  read.strict = JsonField(&function, "tools[].function")["strict"].boolean(false);
  return read;
}

/// An image's rows come between control tokens, so the texts on either side of them can be tokenized apart.
Prompt tokenized(const ChatPrompt& rendered, const ImageMarkup& markup, const Tokenizer& tokenizer) {
  Prompt prompt;
  prompt.image_rows.resize(markup.images.size());
  MarkedText pending;
  const auto flush = [&] {
    std::ranges::copy(tokenizer.encode_prompt(std::exchange(pending, {}), prompt.tokens.empty()),
                      std::back_inserter(prompt.tokens));
  };
  size_t done = 0;
  for (const auto& [image, begin, end] : rendered.images) {
    pending.append(rendered.text, std::exchange(done, end), begin);
    for (const auto& [text, rows] : markup.images[image]) {
      pending.append(text);
      if (rows == 0) continue;
      flush();
      prompt.image_rows[image].push_back(std::ssize(prompt.tokens));
      prompt.tokens.insert(prompt.tokens.end(), rows, markup.row_token);
    }
  }
  pending.append(rendered.text, done);
  flush();
  return prompt;
}

template <class Read>
auto read_later(const Checkpoint& checkpoint, Read read, std::launch when = std::launch::deferred) {
  return std::async(when, [&checkpoint, read] {
    std::optional<decltype(read(checkpoint))> part;
    checkpoint.reading([&] { part = read(checkpoint); });
    return *std::move(part);
  });
}

}  // namespace

ModelText::ModelText(const Checkpoint& checkpoint, const std::string& template_source) {
  // A large tokenizer takes a good part of the time that the weights do, so the two load side by side.
  tokenizer_ = read_later(checkpoint, [](auto& files) { return Tokenizer(files); }, std::launch::async);
  has_chat_ =
      read_later(checkpoint, [=](auto& files) { return !template_source.empty() || ChatTemplate::present_in(files); });
  chat_ = read_later(checkpoint, [=](auto& files) {
    return template_source.empty() ? ChatTemplate(files) : ChatTemplate(files, template_source);
  });
  generation_ = read_later(checkpoint, [](auto& files) { return read_generation_config(files); });
  grammars_ = std::async(std::launch::deferred, [tokenizer = tokenizer_] { return GrammarCompiler(tokenizer.get()); });
}

void ModelText::require_sound() const {
  grammars_.get();
  generation_.get();
  if (has_chat()) chat().require_useful();
}

std::vector<int32_t> ModelText::encode(std::string_view text, EncodeOptions options) const {
  require_utf8(text, "the text");
  return tokenizer().encode(text, options);
}

std::optional<int32_t> ModelText::token_of(std::string_view text) const {
  const std::vector<int32_t> ids = tokenizer().encode(text, {.add_special = false});
  return !ids.empty() && tokenizer().piece(ids.back()) == text ? std::optional(ids.back()) : std::nullopt;
}

Prompt ModelText::prompt(const Conversation& conversation, const ImageMarkup& markup) const {
  const ChatPrompt rendered = chat().render(conversation, markup.placeholder);
  Prompt prompt = tokenized(rendered, markup, tokenizer());
  prompt.format = {};
  ReplyFormat& format = prompt.format;
  format.reasoning_end = reasoning_end_after(rendered.text);
  format.calls =
      rendered.taught_tools ? CallForm::tagged_json : call_form_of(chat().source(!conversation.tools.empty()));
  prompt.taught_tools = rendered.taught_tools;
  format.single_call = !conversation.parallel_calls;
  format.continues = rendered.continues;
  for (const std::string& tool : conversation.tools) format.tools.push_back(tool_of(tool));

  // The next turn's prompt may spell this turn's start in another way, but it has every turn that has ended.
  const auto ends = tokenizer().end_tokens();
  const auto last_end = std::find_first_of(prompt.tokens.rbegin(), prompt.tokens.rend(), ends.begin(), ends.end());
  if (last_end != prompt.tokens.rend()) prompt.stable_tokens = prompt.tokens.rend() - last_end;
  return prompt;
}

}  // namespace bitmill
