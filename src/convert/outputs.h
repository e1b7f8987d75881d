// The two kinds of output, and the steps that make each.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "convert/gguf_writer.h"
#include "convert/source.h"

namespace bitmill::convert {

/// For a GGUF type that is no weight, such as I32: its size and number alone. Null for any other.
const Format* copied_format(std::string_view type);

Summary write_gguf(const Checkpoint& checkpoint, const Job& job);
/// Some kinds of RoPE add a tensor to the inventory.
void add_settings(Source& source, GgufKeys& keys);
/// Each has the format of its source.
std::vector<PlannedTensor> gguf_tensors(const Source& source);
void add_tokenizer(const Source& source, GgufKeys& keys);

/// Contents by name.
using TextFiles = std::map<std::string, std::string>;

Summary write_mlx(const Checkpoint& checkpoint, const Job& job);
/// With their formats.
std::vector<PlannedTensor> mlx_tensors(const Source& source);
/// config.json
std::string mlx_config(const Source& source, const std::vector<PlannedTensor>& tensors);
/// The tokenizer, chat templates and sampling of a GGUF file, as a Hugging Face folder has them.
TextFiles text_files_of_gguf(const Source& source);

}  // namespace bitmill::convert
