#include "io/known_formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace bitmill {

void require_known_formats(const Checkpoint& outline) {
  for (const StoredTensor& tensor : outline.tensors()) {
    const auto tables = {"I8", "I16", "I32", "I64", "F64"};  // never weights
    if (std::ranges::count(tables, tensor.type) == 0) static_cast<void>(outline.find(tensor.name));
  }
  const Json& config = outline.config();
  const auto section = config.find("quantization_config");
  // mlx-lm keeps that section of the model that it converted, beside its own.
  if (section == config.end() || !section->contains("quant_method") || config.contains("quantization")) return;
  fail(ErrorKind::unsupported, "{} is quantized by {}, which is not supported; use GGUF or MLX",
       outline.path().string(), section->at("quant_method").dump());
}

}  // namespace bitmill
