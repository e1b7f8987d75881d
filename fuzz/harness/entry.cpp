// The functions that libFuzzer calls.
#include <cstdint>
#include <cstring>
#include <string>

#include "base/error.h"
#include "base/printable.h"
#include "fuzz/harness/mutate.h"
#include "fuzz/harness/target.h"

namespace bitmill::fuzz {

void expect(bool holds, const char* what) { invariant(holds, what); }

bool attempt(const std::function<void()>& part) {
  try {
    part();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    expect(!message.empty() && printable(message, SIZE_MAX) == message, "an error is one printable line");
    return false;
  }
}

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  for (int i = 1; i < *count; ++i) {
    if (std::strncmp((*arguments)[i], "-dict=", 6) == 0) load_words((*arguments)[i] + 6);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  attempt([&] { test_input({data, size}); });
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t room, unsigned seed) {
  return mutate({data, size}, seed).copy(data, room);
}

}  // namespace bitmill::fuzz
