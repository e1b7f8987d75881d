// Both tokenizer loaders and the search for templates; then the input's text.txt is encoded and decoded.
#include "text/tokenizer.h"

#include "fuzz/harness/folder.h"
#include "fuzz/harness/target.h"
#include "io/checkpoint.h"
#include "text/settings.h"
#include "text/unicode.h"

namespace bitmill::fuzz {

void test_input(std::string_view input) {
  const Folder folder(input);
  const Checkpoint checkpoint(folder.model());
  attempt([&] { text::read_chat_templates(checkpoint); });
  if (checkpoint.kind() == CheckpointKind::gguf) attempt([&] { text::read_named_tokens(checkpoint); });
  const Tokenizer tokenizer(checkpoint);

  const std::string text = unicode::repaired(folder.content("text.txt"));
  std::vector<int32_t> ids = input.size() % 2 == 0 ? tokenizer.encode(folder.content("text.txt"))
                                                   : tokenizer.encode_prompt({text, input.size() % 4 == 1});
  ids.insert(ids.end(), tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
  for (const int32_t id : ids) expect(id >= 0 && id < tokenizer.vocab_size(), "every id is a token");
  expect(unicode::is_valid(tokenizer.decode(ids)), "decoding gives UTF-8");

  StreamDecoder decoder(tokenizer, {.show_control = true});
  for (int32_t id = 0; id < std::min(tokenizer.vocab_size(), 64); ++id) {
    expect(unicode::is_valid(decoder.push(id)), "each token gives UTF-8");
  }
}

}  // namespace bitmill::fuzz
