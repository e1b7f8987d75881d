// Which type each tensor of a GGUF file gets. A mix's name promises the choices that llama-quantize makes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "io/checkpoint.h"

namespace bitmill {

struct Mix {
  std::string_view name;
  uint32_t file_type;  // general.file_type
  std::string_view main;
};

/// Ignores case. Null if there is none.
const Mix* find_mix(std::string_view name);
/// "Q2_K, Q3_K_S, ..."
std::string mix_names();

/// By a tensor's GGUF name: vectors, routers and other small tensors on which much depends are never quantized.
bool stays_float(std::string_view name, int64_t rows);

/// Of "blk.N.NAME"; else -1.
int64_t layer_of(std::string_view gguf_name);

/// The format of each tensor that the mix covers, by its whole name in the checkpoint's GGUF file, be that the
/// checkpoint itself or what `quantize` makes of it.
using MixPlan = std::map<std::string, const Format*>;
MixPlan plan_mix(const Mix& mix, const Checkpoint& checkpoint, bool has_importance = false);

}  // namespace bitmill
