// Every kernel, compiled for the level that includes this.
#pragma once

#include "backends/cpu/kernels/attend.h"
#include "backends/cpu/kernels/delta.h"
#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/int8_panel.h"
#include "backends/cpu/kernels/int8_stream.h"
#include "backends/cpu/kernels/mamba.h"
#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/kernels/repack.h"
#include "backends/cpu/kernels/rows.h"

namespace bitmill::cpu::BITMILL_LEVEL {

Kernels kernels();
Kernels kernels_with_matrix_unit();  // of the levels that have one

constexpr Kernels all_kernels(void (*on_matrix_unit)(const Product&) = nullptr) {
  return {.shape = {kLanes, kSignedFullBytes},
          .repack = repack,
          .expand = expand,
          .decode = decode,
          .quantize = quantize,
          .stream_int8 = stream_int8,
          .multiply_int8 = multiply_int8,
          .multiply_float = multiply_float,
          .multiply_bf16 = on_matrix_unit,
          .finish = finish,
          .attend = attend,
          .index_score = index_score,
          .angles = angles,
          .rotate = rotate,
          .delta_tile = delta_tile,
          .short_conv = short_conv,
          .mamba_head = mamba_head,
          .convert = convert,
          .rms_scale = rms_scale,
          .elementwise = elementwise,
          .norm = norm,
          .softmax = softmax,
          .argmax = argmax,
          .all_finite = all_finite};
}

}  // namespace bitmill::cpu::BITMILL_LEVEL
