// Reads a request for embeddings, and writes its vectors.
#include <fmt/core.h>

#include "base/base64.h"
#include "server/dialects/json_text.h"
#include "server/dialects/openai.h"

namespace bitmill::server::openai {

Work read_embeddings(RequestBody& body, const Target& target) {
  const JsonField inputs = body["input"];
  const JsonField format = body["encoding_format"];
  format.allow_only({R"("float")", R"("base64")"}, "there is no other");
  const int64_t dimensions = read_dimensions(body["dimensions"], target);
  const int64_t keep = read_truncation(body["truncate_prompt_tokens"], target);
  body.ignore({"model", "user", "keep_alive"});
  body.refuse_unread();
  Embedding work = read_embedding_inputs(inputs, keep, target);
  work.dimensions = dimensions;
  work.respond = [base64 = format.text_or_empty() == "base64", model = target.model,
                  tokens = work.tokens](const Vectors& vectors) {
    std::string data;
    for (size_t i = 0; i < vectors.size(); ++i) {
      append_item(data, fmt::format(R"({{"object":"embedding","index":{},"embedding":{}}})", i,
                                    base64 ? json_string(encode_base64(std::as_bytes(std::span(vectors[i]))))
                                           : floats_json(vectors[i])));
    }
    return fmt::format(
        R"({{"object":"list","model":{0},"data":[{1}],"usage":{{"prompt_tokens":{2},"total_tokens":{2}}}}})",
        json_string(model), data, tokens);
  };
  return work;
}

}  // namespace bitmill::server::openai
