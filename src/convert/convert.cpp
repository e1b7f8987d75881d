#include "convert/convert.h"

#include <fmt/ranges.h>

#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "convert/outputs.h"

namespace bitmill::convert {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultGroup = 64;

void refuse_quantized(const Checkpoint& checkpoint) {
  if (checkpoint.tensors().empty() && !checkpoint.is_outline()) {
    fail(ErrorKind::bad_file, "{} holds no weights in GGUF or safetensors form", checkpoint.path().string());
  }
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    const Format* format = tensor.matrix.format;
    // Other integers in safetensors are masks and indices, or the packed weights that `Checkpoint` names when asked.
    const bool undecoded_codes = checkpoint.kind() == CheckpointKind::gguf ? copied_format(tensor.type) == nullptr
                                                                           : tensor.type.starts_with("F8_");
    if (format != nullptr ? format->is_dense() : !undecoded_codes) continue;
    fail(ErrorKind::unsupported,
         "{} is already quantized: {} is {}; rounding twice adds up the errors, so start from F32, F16 or BF16 weights",
         checkpoint.path().string(), tensor.name, tensor.type);
  }
}

/// By identity, so that no link or other spelling of a path gets past.
void refuse_own_input(const Checkpoint& checkpoint, const fs::path& output) {
  std::error_code ignored;
  if (!fs::exists(output, ignored)) return;
  const auto check = [&](const fs::path& input) {
    if (!fs::equivalent(input, output, ignored)) return;
    fail(ErrorKind::invalid_argument, "refusing to overwrite the input: {} is the model itself or a part of it",
         output.string());
  };
  check(checkpoint.path());
  for (const MappedFile* file : checkpoint.files()) check(file->path());
}

}  // namespace

Target parse_target(std::string_view format, std::optional<int> group) {
  if (const Mix* mix = find_mix(format)) {
    if (group) fail(ErrorKind::invalid_argument, "only MLX formats take a group; {} has its own", mix->name);
    return {.mix = mix};
  }
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    if (lowercase(format) != fmt::format("mlx-{}", bits)) continue;
    if (find_mlx_affine_format(bits, group.value_or(kDefaultGroup), Encoding::f16) == nullptr) {
      fail(ErrorKind::invalid_argument, "MLX has groups of 32, 64 or 128 weights, not {}", *group);
    }
    return {.bits = bits, .group = group.value_or(kDefaultGroup)};
  }
  fail(ErrorKind::invalid_argument, "unknown format \"{}\"; use {}, or mlx-{{2,3,4,5,6,8}}", format, mix_names());
}

void require_convertible(const Checkpoint& checkpoint, const Target& target) {
  refuse_quantized(checkpoint);
  const bool from_gguf = checkpoint.kind() == CheckpointKind::gguf;
  if (from_gguf && target.mix != nullptr) return;  // any architecture can be copied
  require_supported(checkpoint);
  const Settings settings(checkpoint);
  std::set<std::string> able;
  for (const Family& family : all_families()) {
    const bool to_mlx = !family.mlx.model_type.empty() && (!from_gguf || family.mlx.from_gguf);
    if (target.mix != nullptr ? !family.to_gguf : !to_mlx) continue;
    if (&family == &settings.family()) return;
    able.insert(expand(from_gguf ? family.gguf : family.model_types)[0]);
  }
  fail(ErrorKind::unsupported, "{}: the architecture '{}' cannot be converted from {} to {}; these can: {}",
       checkpoint.path().string(), settings.architecture(), from_gguf ? "GGUF" : "safetensors",
       target.mix != nullptr ? "GGUF" : "MLX", fmt::format("{}", fmt::join(able, ", ")));
}

Summary write_quantized(const Checkpoint& checkpoint, const Job& job) {
  if (job.output.empty()) fail(ErrorKind::invalid_argument, "the output has no name");
  invariant(!job.importance || job.target.mix != nullptr, "only GGUF takes an importance matrix");
  refuse_own_input(checkpoint, job.output);
  require_convertible(checkpoint, job.target);
  return job.target.mix != nullptr ? write_gguf(checkpoint, job) : write_mlx(checkpoint, job);
}

}  // namespace bitmill::convert
