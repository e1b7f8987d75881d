// From a checkpoint to its network, and the refusals that belong to no family.
#include "base/error.h"
#include "io/known_formats.h"
#include "models/builder.h"
#include "quant/encode.h"

namespace bitmill {

Quantization parse_quantization(std::string_view name) { return {name.empty() ? nullptr : &parse_format(name)}; }

void require_supported(const Checkpoint& checkpoint) {
  const Settings settings(checkpoint);
  if (checkpoint.is_outline()) require_known_formats(checkpoint);
  // Such weights have the usual names and shapes, but expect each input to be rotated first.
  if (checkpoint.metadata().contains("prism.hadamard.version")) {
    fail(ErrorKind::unsupported, "{}: weights with a Hadamard rotation folded in (prism.hadamard) are not supported",
         checkpoint.path().string());
  }
}

Network describe_network(const Checkpoint& checkpoint, const NetworkOptions& options) {
  return std::move(Builder(checkpoint, options).network());
}

}  // namespace bitmill
