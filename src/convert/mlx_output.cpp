// Writes an MLX folder: one safetensors file, config.json and the tokenizer's files.
#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "convert/outputs.h"

namespace bitmill::convert {
namespace {

constexpr const char* kCopiedFiles[] = {"tokenizer.json",
                                        "tokenizer_config.json",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "tokenizer.model",
                                        "vocab.json",
                                        "merges.txt",
                                        "chat_template.jinja",
                                        "chat_template.json",
                                        "additional_chat_templates/tool_use.jinja",
                                        "generation_config.json"};

struct Array {
  std::string name;
  std::string type;
  std::vector<int64_t> shape;
  int element_bytes;
  int64_t bytes;
  int64_t* offset;
};

/// A quantized layer is three.
std::vector<Array> arrays_of(std::vector<PlannedTensor>& tensors) {
  std::vector<Array> arrays;
  for (PlannedTensor& tensor : tensors) {
    const Format& format = *tensor.format;
    const auto add = [&](int stream, const std::string& name, const char* type, int size) {
      std::vector<int64_t> shape = tensor.shape;
      if (!format.is_dense()) shape.back() = format.row_bytes(stream, tensor.cols()) / size;
      arrays.push_back({name, type, std::move(shape), size, tensor.bytes(stream), &tensor.offsets[stream]});
    };
    if (format.is_dense()) {
      add(0, tensor.name, format.name.c_str(), format.block_bytes[0]);
      continue;
    }
    const Encoding floats = format.scale.encoding;
    const char* type = floats == Encoding::f32 ? "F32" : floats == Encoding::f16 ? "F16" : "BF16";
    const std::string layer = tensor.name.substr(0, tensor.name.rfind('.'));
    add(0, tensor.name, "U32", 4);
    add(1, layer + ".scales", type, format.block_bytes[1]);
    add(2, layer + ".biases", type, format.block_bytes[2]);
  }
  return arrays;
}

/// Writes the header, and sets the tensors' offsets. Their names come from the families, and need no escapes.
void start_safetensors(const StagedFile& file, std::vector<PlannedTensor>& tensors) {
  std::vector<Array> arrays = arrays_of(tensors);
  // The format allows no gaps, so wide elements go first to be aligned.
  std::ranges::sort(arrays, {}, [](const Array& array) { return std::pair(-array.element_bytes, array.offset); });
  std::string header = R"({"__metadata__":{"format":"mlx"})";
  int64_t size = 0;
  for (const Array& array : arrays) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", array.name, array.type,
                          StoredTensor{.shape = array.shape}.shape_text(), size, size + array.bytes);
    *array.offset = std::exchange(size, size + array.bytes);
  }
  header += '}';
  const uint64_t length = round_up(header.size(), 8);
  header.resize(length, ' ');
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  for (const Array& array : arrays) *array.offset += std::ssize(header);
  file.resize(std::ssize(header) + size);
  file.write(0, header);
}

void add_text_files(const Source& source, StagedFolder& folder) {
  if (source.settings.is_gguf()) {
    for (const auto& [name, text] : text_files_of_gguf(source)) folder.add(name).write(0, text);
    return;
  }
  if (!source.has_tokenizer_files()) source.job.note("the model has no tokenizer, so the folder takes only token ids");
  for (const char* name : kCopiedFiles) {
    const std::filesystem::path path = source.checkpoint.folder() / name;
    if (std::error_code ignored; exists(path, ignored)) folder.add(name).write(0, MappedFile(path).text());
  }
}

}  // namespace

Summary write_mlx(const Checkpoint& checkpoint, const Job& job) {
  StagedFolder folder(job.output);
  const Source source(checkpoint, job);
  std::vector<PlannedTensor> tensors = mlx_tensors(source);
  const std::string config = mlx_config(source, tensors);
  const StagedFile& weights = folder.add("model.safetensors");
  add_text_files(source, folder);
  folder.add("config.json").write(0, config);  // last, since it makes the folder a model
  start_safetensors(weights, tensors);
  Summary summary = write_tensors(checkpoint, tensors, weights, job);
  folder.publish();
  return summary;
}

}  // namespace bitmill::convert
