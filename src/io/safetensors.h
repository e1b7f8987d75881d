// The safetensors reader, and the choice of a folder's files.
#pragma once

#include <filesystem>
#include <vector>

#include "base/mapped_file.h"
#include "io/stored_tensor.h"

namespace bitmill {

/// Float tensors can be decoded. The others have their bytes in `matrix.streams[0]`, and no format.
std::vector<StoredTensor> read_safetensors(const MappedFile& file);

/// The files that a folder's index names, if they all exist. Otherwise model*.safetensors or, failing that, any
/// *.safetensors: converters often leave a stale index behind. Throws if a shard is missing.
std::vector<std::filesystem::path> safetensors_files(const std::filesystem::path& folder);

}  // namespace bitmill
