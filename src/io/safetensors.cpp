#include "io/safetensors.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "io/diagnose.h"
#include "io/json.h"
#include "io/shards.h"

namespace bitmill {
namespace {

namespace fs = std::filesystem;

/// 0 for a type that is unknown here.
int64_t element_bytes(std::string_view type) {
  if (type == "BOOL" || type == "U8" || type == "I8" || type.starts_with("F8_")) return 1;
  return type.ends_with("16") ? 2 : type.ends_with("32") ? 4 : type.ends_with("64") ? 8 : 0;
}

std::vector<int64_t> sizes(const Json& entry, const char* key, std::string_view what) {
  const Json& list = entry.at(key);
  const auto is_size = [](const Json& value) { return value.is_number_unsigned() && value.get<uint64_t>() >> 60 == 0; };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    fail(ErrorKind::bad_file, "{} is malformed: its {} is not a list of sizes", what, key);
  }
  return list.get<std::vector<int64_t>>();
}

StoredTensor read_tensor(const std::string& name, const Json& entry, const MappedFile& file, uint64_t data_start) {
  const std::string& source = file.path().native();
  const std::string what = fmt::format("{}: tensor {}", source, name);
  StoredTensor tensor{.name = name};
  std::vector<int64_t> offsets;
  reading_json(what, [&] {
    tensor.type = entry.at("dtype").get<std::string>();
    tensor.shape = sizes(entry, "shape", what);
    offsets = sizes(entry, "data_offsets", what);
  });
  tensor.fold_shape(source);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) fail(ErrorKind::bad_file, "{} has bad data_offsets", what);
  tensor.bytes = offsets[1] - offsets[0];

  const int64_t needed = tensor.matrix.rows * tensor.matrix.cols * element_bytes(tensor.type);
  if (element_bytes(tensor.type) != 0 && needed != tensor.bytes) {
    fail(ErrorKind::bad_file, "{} has {} bytes, but {} of shape {} needs {}", what, tensor.bytes, tensor.type,
         tensor.shape_text(), needed);
  }
  const uint64_t end = data_start + offsets[1];
  if (end > file.bytes().size()) fail_cut_off(source, "tensor " + name, end, file.bytes().size());
  tensor.matrix.streams[0] = file.bytes().data() + data_start + offsets[0];

  if (tensor.type == "F32" || tensor.type == "F16" || tensor.type == "BF16") {
    tensor.matrix.format = find_format(tensor.type);
  } else {
    tensor.refusal = fmt::format("is {}, which is not supported", tensor.type);
  }
  return tensor;
}

std::set<std::string> names_in_index(const fs::path& index_path) {
  const Json index = read_json_file(index_path);
  std::set<std::string> names;
  reading_json(index_path.string(), [&] {
    for (const Json& name : index.at("weight_map")) names.insert(name.get<std::string>());
  });
  for (const std::string& name : names) {
    if (name.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
      fail(ErrorKind::bad_file, "{} names {}, which is outside its folder", index_path.string(), name);
    }
  }
  return names;
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const MappedFile& file) {
  const std::string source = file.path().string();
  const std::string_view text = file.text();
  uint64_t header_bytes = 0;
  if (text.size() > sizeof(header_bytes)) std::memcpy(&header_bytes, text.data(), sizeof(header_bytes));
  // Text read as a length is astronomical.
  if (header_bytes == 0 || header_bytes >> 40 != 0) {
    refuse_impostor(text, source);
    fail(ErrorKind::bad_file, "{} is not a GGUF or safetensors file, or is cut off", source);
  }
  const uint64_t data_start = sizeof(header_bytes) + header_bytes;
  if (data_start > text.size()) {
    refuse_impostor(text, source);
    fail_cut_off(source, "its header", data_start, text.size());
  }
  const Json header = parse_json(text.substr(sizeof(header_bytes), header_bytes), "the header of " + source);
  if (!header.is_object()) fail(ErrorKind::bad_file, "the header of {} is not a JSON object", source);

  std::vector<StoredTensor> tensors;
  for (const auto& entry : header.items()) {
    if (entry.key() != "__metadata__") tensors.push_back(read_tensor(entry.key(), entry.value(), file, data_start));
  }
  return tensors;
}

std::vector<fs::path> safetensors_files(const fs::path& folder) {
  std::vector<std::string> names = names_in(folder, ".safetensors");
  const fs::path index_path = folder / "model.safetensors.index.json";
  std::error_code ignored;
  const std::set<std::string> indexed =
      fs::exists(index_path, ignored) ? names_in_index(index_path) : std::set<std::string>{};
  const auto missing = std::find_if(indexed.begin(), indexed.end(),
                                    [&](const std::string& name) { return !fs::exists(folder / name, ignored); });

  if (!indexed.empty() && missing == indexed.end()) {
    names.assign(indexed.begin(), indexed.end());
  } else {
    const auto is_model = [](const std::string& name) { return name.starts_with("model"); };
    if (std::any_of(names.begin(), names.end(), is_model)) std::erase_if(names, std::not_fn(is_model));
    for (const std::string& name : names) {
      // One look at each set of shards is enough.
      const std::optional<ShardName> shard = ShardName::parse(name);
      if (shard && !std::binary_search(names.begin(), names.end(), shard->sibling(shard->number - 1))) {
        all_shards(folder, *shard);
      }
    }
    // An index that names some of these files is not stale: the folder is incomplete.
    const auto is_indexed = [&](const std::string& name) { return indexed.contains(name) && !ShardName::parse(name); };
    if (missing != indexed.end() && (names.empty() || std::any_of(names.begin(), names.end(), is_indexed))) {
      fail(ErrorKind::bad_file, "{} is missing; download it into the same folder", (folder / *missing).string());
    }
  }
  std::vector<fs::path> paths;
  for (const std::string& name : names) paths.push_back(folder / name);
  return paths;
}

}  // namespace bitmill
