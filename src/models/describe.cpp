// From a checkpoint to its network, and the refusals that belong to no family.
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "io/adapter.h"
#include "io/known_formats.h"
#include "models/adapters.h"
#include "models/builder.h"
#include "quant/encode.h"

namespace bitmill {

Quantization parse_quantization(std::string_view name) {
  if (name.empty()) return {};
  if (const Mix* mix = find_mix(name)) return {find_format(mix->main), mix};
  const Format& format = parse_format(name);
  if (find_mix(format.name) != nullptr) {  // such as Q4_K_L, which is not Q4_K throughout
    fail(ErrorKind::invalid_argument, "unknown mix \"{}\"; use {}", name, mix_names());
  }
  return {&format};
}

void require_supported(const Checkpoint& checkpoint) {
  const Settings settings(checkpoint);
  require_known_formats(checkpoint);
  // Such weights have the usual names and shapes, but expect each input to be rotated first.
  const char* mark = settings.is_gguf() ? "prism.hadamard.version" : "hadamard_packing.json";
  if (std::error_code ignored;
      settings.is_gguf() ? checkpoint.metadata().contains(mark) : exists(checkpoint.folder() / mark, ignored)) {
    fail(ErrorKind::unsupported, "{}: weights with a Hadamard rotation folded in ({}) are not supported",
         checkpoint.path().string(), mark);
  }
}

Network describe_network(const Checkpoint& checkpoint, const NetworkOptions& options) {
  Builder model(checkpoint, options);
  if (!options.adapters.empty()) apply_adapters(model, options.adapters);
  return std::move(model.network());
}

}  // namespace bitmill
