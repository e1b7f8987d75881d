#include "io/hub/settings.h"

#include <algorithm>
#include <cstdlib>

#include "base/environment.h"
#include "base/error.h"
#include "base/strings.h"
#include "io/json.h"

namespace bitmill::hub {
namespace {

namespace fs = std::filesystem;

bool flag(std::initializer_list<const char*> names) {
  const std::string value = lowercase(environment(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// Empty if the path needs a home folder and there is none.
fs::path path_from(std::initializer_list<const char*> names, const fs::path& parent, const char* child) {
  const std::string value = environment(names);
  if (value.starts_with("~/")) return environment({"HOME"}) + value.substr(1);
  return !value.empty() ? fs::path(value) : parent.empty() ? parent : parent / child;
}

std::string read_token(const fs::path& home) {
  if (flag({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string text = environment({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_from({"HF_TOKEN_PATH"}, home, "token");
  if (std::error_code ignored; text.empty() && fs::is_regular_file(file, ignored)) text = read_text_file(file);
  const std::string_view token = trimmed(text);
  if (std::any_of(token.begin(), token.end(), [](char c) { return c <= ' ' || c > '~'; })) {
    fail(ErrorKind::invalid_argument, "the Hugging Face token has a space or a stray character; check HF_TOKEN");
  }
  return std::string(token);
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path home =
      path_from({"HF_HOME"}, path_from({"XDG_CACHE_HOME"}, environment({"HOME"}), ".cache"), "huggingface");
  Settings settings{.cache = path_from({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home, "hub"),
                    .endpoint = std::string(trimmed(environment({"HF_ENDPOINT"}), "/ ")),
                    .token = read_token(home),
                    .offline = flag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
                    .timeout_seconds = std::strtol(environment({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr, 10)};
  if (settings.cache.empty())
    fail(ErrorKind::invalid_argument, "there is no folder for downloads; set HOME or HF_HOME");
  if (settings.endpoint.empty()) settings.endpoint = "https://huggingface.co";
  settings.timeout_seconds = settings.timeout_seconds > 0 ? std::min(settings.timeout_seconds, 86'400L) : 30;
  return settings;
}

}  // namespace bitmill::hub
