// The ways in which people write the name of a model on the hub.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace bitmill::hub {

struct ModelName {
  std::string repo;     // "owner/repo"
  std::string variant;  // a word of a GGUF file's name, or all of that name; may be empty

  /// `owner/repo[:VARIANT]`, the same after `hf.co/`, or the address of a repository's page or of a file in it. Nothing
  /// if `text` is none of these. Throws for an address that cannot be followed, such as one of another revision.
  static std::optional<ModelName> parse(std::string_view text);

  [[nodiscard]] std::string text() const { return variant.empty() ? repo : repo + ":" + variant; }
};

}  // namespace bitmill::hub
