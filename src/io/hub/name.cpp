#include "io/hub/name.h"

#include <algorithm>

#include "base/environment.h"
#include "base/error.h"
#include "base/percent.h"
#include "base/strings.h"

namespace bitmill::hub {
namespace {

/// An owner's or a repository's name, by the hub's rules. "--" separates the two in the cache.
bool is_hub_word(std::string_view word) {
  const auto allowed = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) || c == '-' || c == '_' || c == '.';
  };
  return !word.empty() && word.size() <= 96 && word.front() != '.' && word.front() != '-' && word.back() != '-' &&
         std::all_of(word.begin(), word.end(), allowed) && word.find("--") == std::string_view::npos &&
         word.find("..") == std::string_view::npos;
}

/// Removes and returns what comes before the first `separator`.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

/// What follows the hub's host, or the mirror's, if `text` starts with one.
std::optional<std::string_view> after_host(std::string_view text) {
  const std::string mirror = std::string(trimmed(environment({"HF_ENDPOINT"}), "/ ")) + "/";
  if (mirror.size() > 1 && text.starts_with(mirror)) return text.substr(mirror.size());
  if (text.starts_with("hf://")) return text.substr(std::string_view("hf://").size());
  for (const std::string_view optional : {"https://", "http://", "www."}) {
    if (lowercase(text.substr(0, optional.size())) == optional) text.remove_prefix(optional.size());
  }
  const std::string host = lowercase(take(text, '/'));
  return host == "hf.co" || host == "huggingface.co" ? std::optional(text) : std::nullopt;
}

std::optional<ModelName> parse_plain(std::string_view text) {
  const std::string_view repo = take(text, ':');
  std::string_view name = repo;
  const std::string_view owner = take(name, '/');
  const bool is_file_name = text.empty() && (repo.ends_with(".gguf") || repo.ends_with(".safetensors"));
  if (is_file_name || !is_hub_word(owner) || !is_hub_word(name)) return std::nullopt;
  return ModelName{std::string(repo), std::string(text == "latest" ? "" : text)};  // Ollama's word for the default
}

/// `path` is OWNER/REPO[:VARIANT], or OWNER/REPO/{tree,blob,resolve}/REVISION[/FILE].
ModelName parse_address(std::string_view path, std::string_view whole) {
  std::string_view query = take(path, '#');
  path = trimmed(take(query, '?'), "/");
  if (const std::optional<ModelName> name = parse_plain(path)) {
    constexpr std::string_view kChosenFile = "show_file_info=";  // on a repository's page
    if (!query.starts_with(kChosenFile)) return *name;
    return {name->repo, percent_decoded(take(query, '&').substr(kChosenFile.size()))};
  }
  const std::string_view owner = take(path, '/');
  const std::string_view repo = take(path, '/');
  const std::string_view view = take(path, '/');
  if (!is_hub_word(owner) || !is_hub_word(repo) || (view != "tree" && view != "blob" && view != "resolve")) {
    fail(ErrorKind::invalid_argument, "{} is not the address of a model, such as hf.co/owner/repo", whole);
  }
  if (const std::string_view revision = take(path, '/'); revision != "main") {
    fail(ErrorKind::unsupported, "{} is of the revision '{}', and only main is fetched; download it and give its path",
         whole, revision);
  }
  // Any other file at the top stands for the folder that it lies in.
  const bool chooses = view == "tree" || path.ends_with(".gguf") || path.find('/') != std::string_view::npos;
  return {fmt::format("{}/{}", owner, repo), chooses ? percent_decoded(path) : ""};
}

}  // namespace

std::optional<ModelName> ModelName::parse(std::string_view text) {
  if (const std::optional<std::string_view> path = after_host(text)) return parse_address(*path, text);
  if (text.find("://") != std::string_view::npos) {
    fail(ErrorKind::invalid_argument, "{} is not on the hub; download the model and give its path, or set HF_ENDPOINT",
         text);
  }
  return parse_plain(text);
}

}  // namespace bitmill::hub
