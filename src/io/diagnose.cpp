#include "io/diagnose.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "base/strings.h"

namespace bitmill {
namespace {

const char* describe(std::string_view content) {
  if (content.empty()) return "is empty; download it again";
  if (content.starts_with("version https://git-lfs")) {
    return "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository";
  }
  if (content.starts_with("PK\x03\x04")) return "is a ZIP archive or a PyTorch checkpoint; use GGUF or safetensors";
  for (const char* magic : {"lmgg", "fmgg", "tjgg"}) {
    if (content.starts_with(magic)) return "is in the old GGML format; convert it to GGUF";
  }
  const std::string start =
      lowercase(content.substr(std::min(content.find_first_not_of(" \t\r\n"), content.size()), 16));
  for (const char* tag : {"<!doctype", "<html", "<head", "<?xml"}) {
    if (start.starts_with(tag)) return "is an HTML page, probably an error from a failed download; download it again";
  }
  return nullptr;
}

}  // namespace

void refuse_impostor(std::string_view content, std::string_view source) {
  if (const char* what = describe(content)) fail(ErrorKind::bad_file, "{} {}", source, what);
}

void fail_cut_off(std::string_view source, std::string_view part, uint64_t needed, uint64_t size) {
  fail(ErrorKind::bad_file, "{} is cut off or corrupt: it has {} bytes, but {} needs {}; download it again", source,
       size, part, needed);
}

}  // namespace bitmill
