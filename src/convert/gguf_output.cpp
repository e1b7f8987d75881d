// Writes a GGUF file: from another one key by key and tensor by tensor, whatever the architecture, or from safetensors.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "convert/importance.h"
#include "convert/outputs.h"
#include "io/generation_config.h"
#include "text/settings.h"
#include "text/unicode.h"

namespace bitmill::convert {
namespace {

constexpr uint32_t kQuantizationVersion = 2;

struct Contents {
  GgufKeys keys;
  std::vector<PlannedTensor> tensors;
};

Contents copy_gguf(const Checkpoint& checkpoint) {
  const GgufMetadata& metadata = checkpoint.metadata();
  Contents contents;
  const std::string_view architecture = metadata.string("general.architecture").value_or("");
  if (!architecture.empty()) contents.keys.set("general.architecture", architecture);
  for (const auto& [key, value] : metadata.entries()) {
    if (key != "general.architecture" && key != "general.alignment" && !key.starts_with("split."))
      contents.keys.copy(key, value);
  }
  for (const StoredTensor& stored : checkpoint.tensors()) {
    Matrix matrix = stored.matrix;
    if (matrix.format == nullptr) matrix.format = copied_format(stored.type);
    contents.tensors.push_back(
        {.name = stored.name, .shape = stored.shape, .format = matrix.format, .parts = {matrix}});
  }
  return contents;
}

/// The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
std::string name_of(const Checkpoint& checkpoint) {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::canonical(checkpoint.folder(), ignored);
  const std::string repository = folder.parent_path().parent_path().filename().string();
  const bool cached = repository.starts_with("models--") && folder.parent_path().filename() == "snapshots";
  return unicode::repaired(cached ? repository.substr(repository.rfind("--") + 2) : folder.filename().string());
}

void add_chat_settings(const Checkpoint& checkpoint, GgufKeys& keys) {
  std::vector<std::string> others;
  for (const auto& [name, source] : text::read_chat_templates(checkpoint)) {
    keys.set("tokenizer.chat_template" + (name == "default" ? "" : "." + others.emplace_back(name)), source);
  }
  if (!others.empty()) keys.set("tokenizer.chat_templates", others);

  for (const GenerationKey& key : generation_gguf_keys(checkpoint)) {
    std::visit([&](const auto& value) { keys.set(key.first, value); }, key.second);
  }
}

Contents translate(const Checkpoint& checkpoint, const Job& job) {
  Source source(checkpoint, job);
  Contents contents;
  contents.keys.set("general.architecture", source.family.gguf);
  contents.keys.set("general.type", "model");
  contents.keys.set("general.name", name_of(checkpoint));
  add_settings(source, contents.keys);
  add_tokenizer(source, contents.keys);
  add_chat_settings(checkpoint, contents.keys);
  contents.tensors = gguf_tensors(source);
  return contents;
}

/// An earlier result has the same tensors in other types. A damaged file holds no model to lose, but one of a version
/// that is not read here may. The file is judged alone, since a shard's siblings may be elsewhere.
void refuse_other_model(const std::filesystem::path& output, const std::vector<PlannedTensor>& tensors) {
  if (std::error_code ignored; file_size(output, ignored) == 0 || ignored) return;
  const MappedFile file(output);
  Gguf earlier;
  try {
    earlier = read_gguf(file);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::bad_file) return;
  }
  std::map<std::string_view, int64_t> weights;
  for (const PlannedTensor& tensor : tensors) weights[tensor.name] = tensor.rows() * tensor.cols();
  const auto is_ours = [&](const StoredTensor& tensor) {
    return weights.contains(tensor.name) && weights[tensor.name] == tensor.matrix.rows * tensor.matrix.cols;
  };
  const bool is_whole = earlier.metadata.integer("split.count").value_or(1) <= 1;
  if (is_whole && earlier.tensors.size() == tensors.size() && std::ranges::all_of(earlier.tensors, is_ours)) return;
  fail(ErrorKind::bad_file, "{} holds another model, or a shard of one; remove it or name another file",
       output.string());
}

}  // namespace

const Format* copied_format(std::string_view type) {
  static const std::array<Format, 5> formats = {{{"I8", 24, 1, 1, {1}},
                                                 {"I16", 25, 1, 1, {2}},
                                                 {"I32", 26, 1, 1, {4}},
                                                 {"I64", 27, 1, 1, {8}},
                                                 {"F64", 28, 1, 1, {8}}}};
  const auto found = std::ranges::find(formats, type, &Format::name);
  return found != formats.end() ? &*found : nullptr;
}

Summary write_gguf(const Checkpoint& checkpoint, const Job& job) {
  StagedFile file(job.output, {"a GGUF file", "GGUF"});
  Contents contents = checkpoint.kind() == CheckpointKind::gguf ? copy_gguf(checkpoint) : translate(checkpoint, job);
  refuse_other_model(job.output, contents.tensors);
  std::ranges::sort(contents.tensors, {},
                    [](const PlannedTensor& t) { return std::pair(layer_of(t.name), std::string_view(t.name)); });
  const MixPlan mix = plan_mix(*job.target.mix, checkpoint, job.importance.has_value());
  for (PlannedTensor& tensor : contents.tensors) {
    if (mix.contains(tensor.name)) tensor.format = mix.at(tensor.name);
  }
  if (job.importance) apply_importance(job, contents.tensors, contents.keys);
  contents.keys.set("general.quantization_version", kQuantizationVersion);
  contents.keys.set("general.file_type", job.target.mix->file_type);
  int64_t size = 0;
  file.write(0, std::exchange(contents.keys, {}).header(contents.tensors, size));
  file.resize(size);
  Summary summary = write_tensors(checkpoint, contents.tensors, file, job);
  file.publish();
  return summary;
}

}  // namespace bitmill::convert
