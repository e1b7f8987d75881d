/* Usage: generate_c MODEL QUESTION. Streams the start of a chat model's likeliest answer. */
#include <bitmill/bitmill.h>
#include <stdio.h>

static int32_t print(void* file, const char* text, size_t bytes) {
  return fwrite(text, 1, bytes, file) == bytes && fflush(file) == 0;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
    return 2;
  }
  const bitmill_message message = {"user", argv[2]};
  bitmill_generate_options options = BITMILL_GENERATE_OPTIONS_INIT;
  options.max_tokens = 64;
  options.temperature = 0;
  options.on_text = print;
  options.user = stdout;

  bitmill_model* model = NULL;
  int32_t* prompt = NULL;
  size_t count = 0;
  const int failed = bitmill_model_open(argv[1], NULL, &model) ||
                     bitmill_chat_prompt(model, &message, 1, &prompt, &count) ||
                     bitmill_generate(model, prompt, count, &options, NULL, NULL, NULL);
  if (failed) {
    fprintf(stderr, "error: %s\n", bitmill_last_error());
  } else {
    putchar('\n');
  }
  bitmill_free(prompt);
  bitmill_model_free(model);
  return failed;
}
