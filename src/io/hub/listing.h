// What a repository holds, and which of it a model needs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitmill::hub {

struct Listing {
  std::string commit;
  std::vector<std::string> files;  // sorted
};

struct Selection {
  std::vector<std::string> files;  // the small ones first
  std::string entry;               // the GGUF file to open; empty for the folder
};

/// `variant` is what follows the colon in `owner/repo:Q4_K_M`, or empty. Throws if nothing suits, with the choices.
Selection select_files(const Listing& listing, std::string_view repo, std::string_view variant, bool weights);

bool is_hash(std::string_view text, size_t digits);

}  // namespace bitmill::hub
