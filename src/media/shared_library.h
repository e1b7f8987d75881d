// A library that is opened at run time, so that only those who use it need to have it installed.
#pragma once

#include <initializer_list>
#include <string>

namespace bitmill {

/// Never closed, so keep it in a static.
class SharedLibrary {
 public:
  /// Opens the first of `files` that is installed. `purpose` and `package` are for the error, which reads
  /// "reading audio needs libsndfile.so.1, ...; install the package libsndfile1".
  SharedLibrary(std::initializer_list<const char*> files, const char* purpose, const char* package);

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  [[nodiscard]] void* symbol(const char* name) const;

  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace bitmill

/// Declares a member with the name and type of a function in the library's header, after a member `library`.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define BITMILL_LIBRARY_FUNCTION(name) decltype(::name)* name = library.find<decltype(::name)>(#name)
