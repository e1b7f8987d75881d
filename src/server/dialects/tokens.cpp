#include "server/dialects/tokens.h"

#include <fmt/format.h>

#include "server/dialects/json_text.h"
#include "session/conversation_json.h"

namespace bitmill::server {

Work tokenize(RequestBody& body, const Target& target) {
  const bool as_llama_cpp = static_cast<bool>(body["content"]);
  const EncodeOptions options{
      .add_special = body["add_special_tokens"].boolean(body["add_special"].boolean(!as_llama_cpp)),
      .parse_special = body["parse_special"].boolean(true)};
  const std::vector<int32_t> tokens =
      body["messages"] ? target.session.prompt({read_conversation(body)}).tokens
                       : target.session.text().encode(body[as_llama_cpp ? "content" : "prompt"].text(), options);
  for (const char* key : {"return_token_strs", "with_pieces"}) body[key].allow_only({"false"}, "only ids are given");
  body.ignore({"model"});
  body.refuse_unread();
  return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":[{}]}})", tokens.size(), target.session.context(),
                     fmt::join(tokens, ","));
}

std::string describe_tokenizer(const std::vector<ModelCard>& models, std::string_view /*name*/) {
  return *models[0].tokenizer_json;
}

Work detokenize(RequestBody& body, const Target& target) {
  StreamDecoder decoder(target.session.text().tokenizer(), {.show_control = true, .starts_text = true});
  std::string text;
  for (const int32_t token : body["tokens"].token_ids(target.session.vocab())) text += decoder.push(token);
  text += decoder.finish();
  body.ignore({"model"});
  body.refuse_unread();
  return fmt::format(R"({{"prompt":{0},"content":{0}}})", json_string(text));
}

}  // namespace bitmill::server
