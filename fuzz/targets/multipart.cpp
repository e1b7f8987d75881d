// The server's reader of forms: a Content-Type on the first line, and then a body.
#include "server/multipart.h"

#include "fuzz/harness/target.h"

namespace bitmill::fuzz {

void test_input(std::string_view input) {
  const std::string_view type = input.substr(0, input.find('\n'));
  const std::string_view body = input.substr(type.size() + (type.size() < input.size() ? 1 : 0));
  const char* last_end = body.data();
  for (const server::FormPart& part : server::read_form(type, body)) {
    expect(part.content.data() > last_end, "parts follow each other");
    last_end = part.content.data() + part.content.size();
    expect(last_end < body.data() + body.size(), "a part ends before the body does");
  }
}

}  // namespace bitmill::fuzz
