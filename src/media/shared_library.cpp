#include "media/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace bitmill {

SharedLibrary::SharedLibrary(std::initializer_list<const char*> files, const char* purpose, const char* package) {
  // Homebrew's folder is not on the loader's path.
  for (const char* folder : {"", "/opt/homebrew/lib/"}) {
    for (const char* file : files) {
      file_ = std::string(folder) + file;
      handle_ = dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle_ != nullptr) return;
    }
  }
  fail(ErrorKind::unsupported,
       "{} needs {}, which is not installed; install the package {}, or your system's equivalent", purpose,
       *files.begin(), package);
}

void* SharedLibrary::symbol(const char* name) const {
  void* found = dlsym(handle_, name);
  if (found == nullptr)
    fail(ErrorKind::unsupported, "the installed {} has no {}; install a later version", file_, name);
  return found;
}

}  // namespace bitmill
