/* Multiplies by Q8_0 weights on the CPU, in the program's own memory and with no copy. */
#include <bitmill/bitmill.h>
#include <stdio.h>

enum { kRows = 2, kCols = 32 };

struct block {
  uint16_t scale; /* f16 */
  int8_t codes[kCols];
};

int main(void) {
  struct block blocks[kRows] = {{0x3C00, {0}}, {0x3800, {0}}}; /* scales of 1 and 0.5 */
  float x[kCols];
  float y[kRows];
  float bias[kRows] = {4, 0};
  for (int i = 0; i < kCols; ++i) {
    x[i] = 1;
    blocks[0].codes[i] = (int8_t)i;
    blocks[1].codes[i] = (int8_t)-i;
  }

  bitmill_weight_data data = BITMILL_WEIGHT_DATA_INIT;
  data.format = "Q8_0";
  data.rows = kRows;
  data.cols = kCols;
  data.codes = blocks;
  data.codes_bytes = sizeof blocks;
  bitmill_matmul_options options = BITMILL_MATMUL_OPTIONS_INIT;
  options.bias = (bitmill_tensor){bias, BITMILL_F32, 1, kRows, 0};

  bitmill_context* context = NULL;
  bitmill_weight* w = NULL;
  const int failed = bitmill_context_create("cpu", 0, &context) || bitmill_weight_in_place(context, &data, &w) ||
                     bitmill_matmul(context, (bitmill_tensor){x, BITMILL_F32, 1, kCols, 0}, w,
                                    (bitmill_tensor){y, BITMILL_F32, 1, kRows, 0}, &options) ||
                     bitmill_synchronize(context);
  if (failed) {
    fprintf(stderr, "error: %s\n", bitmill_last_error());
  } else {
    printf("%.0f %.0f\n", y[0], y[1]);
  }
  bitmill_weight_free(w);
  bitmill_context_free(context);
  return failed;
}
