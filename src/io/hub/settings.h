// The environment variables of the Hugging Face tools.
#pragma once

#include <filesystem>
#include <string>

namespace bitmill::hub {

struct Settings {
  std::filesystem::path cache;
  std::string endpoint;  // without a final slash
  std::string token;     // may be empty
  bool offline = false;
  long timeout_seconds = 0;

  static Settings from_environment();
};

}  // namespace bitmill::hub
