// Which type each tensor of a GGUF file gets. A mix's name promises the choices that llama-quantize makes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "convert/pipeline.h"

namespace bitmill::convert {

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

/// What the choices depend on, besides the tensors.
struct MixContext {
  int64_t layers = 0;
  int64_t queries_per_kv_head = 0;
  int64_t experts = 0;
};

/// Sorts the tensors by layer, and changes the format of those that the mix covers.
void apply_mix(const Mix& mix, const MixContext& context, std::vector<PlannedTensor>& tensors);

}  // namespace bitmill::convert
