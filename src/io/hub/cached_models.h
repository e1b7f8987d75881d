// The models in the Hugging Face cache, whichever tool put them there.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitmill {

struct CachedModel {
  std::string name;  // as a MODEL argument
  int64_t bytes = 0;
  bool whole = false;  // it opens without the hub
};

/// By name. Each GGUF model of a repository is one. A repository with no whole model is listed with all its bytes.
std::vector<CachedModel> cached_models();

/// `text` is a hub name. Removes its folder, or with `:VARIANT` one GGUF model of it, and returns the bytes that this
/// frees. It follows no link, so nothing outside that folder is touched.
int64_t remove_cached_model(std::string_view text);

}  // namespace bitmill
