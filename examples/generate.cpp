// Usage: generate_cpp MODEL QUESTION. Streams the start of a chat model's likeliest answer.
#include <bitmill/model.h>

#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " MODEL QUESTION\n";
    return 2;
  }
  bitmill::Model model(argv[1]);
  const std::vector<bitmill::Message> messages{{"user", argv[2]}};
  bitmill::GenerateOptions options;
  options.max_tokens = 64;
  options.temperature = 0;
  model.generate(model.chat_prompt(messages), options,
                 [](std::string_view text) { return (std::cout << text << std::flush).good(); });
  std::cout << '\n';
} catch (const bitmill::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
