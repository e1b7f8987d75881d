#include "server/page.h"

#include <algorithm>
#include <array>

namespace bitmill::server {
namespace {

// The build makes a string literal of each file in page/.
constexpr std::array kFiles{
    PageFile{
        "/",
        "text/html; charset=utf-8",
#include <page/index.html.inc>
    },
    PageFile{
        "/page/style.css",
        "text/css; charset=utf-8",
#include <page/style.css.inc>
    },
    PageFile{
        "/page/chat.js",
        "text/javascript; charset=utf-8",
#include <page/chat.js.inc>
    },
    PageFile{
        "/page/attachments.js",
        "text/javascript; charset=utf-8",
#include <page/attachments.js.inc>
    },
    PageFile{
        "/page/markdown.js",
        "text/javascript; charset=utf-8",
#include <page/markdown.js.inc>
    },
};

}  // namespace

const PageFile* find_page_file(std::string_view path) {
  const auto found = std::ranges::find(kFiles, path, &PageFile::path);
  return found != kFiles.end() ? &*found : nullptr;
}

}  // namespace bitmill::server
