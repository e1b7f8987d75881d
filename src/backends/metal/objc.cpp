#include "backends/metal/objc.h"

#include <dlfcn.h>

#include "base/error.h"

namespace bitmill::metal {
namespace {

static_assert(sizeof(Size) == 24 && sizeof(Range) == 16);

template <class Function>
bool find(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  return function != nullptr;
}

Id class_named(const char* name) {
  Id found = functions()->find_class(name);
  if (found == nullptr) fail(ErrorKind::device, "this system's Metal lacks the class {}", name);
  return found;
}

}  // namespace

const Functions* functions() {
  static Functions all;
  static const bool found = [] {
    // A program without CoreGraphics is given no default device.
    for (const char* path : {"/usr/lib/libobjc.A.dylib", "/System/Library/Frameworks/Foundation.framework/Foundation",
                             "/System/Library/Frameworks/CoreGraphics.framework/CoreGraphics",
                             "/System/Library/Frameworks/Metal.framework/Metal"}) {
      dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
    }
    return find(all.default_device, "MTLCreateSystemDefaultDevice") && find(all.send, "objc_msgSend") &&
           find(all.selector, "sel_registerName") && find(all.find_class, "objc_getClass");
  }();
  return found ? &all : nullptr;
}

const Methods& methods() {
  static const Methods all;
  return all;
}

Owned new_object(const char* class_name) { return Owned(methods().create(class_named(class_name))); }

Id to_string_object(const std::string& text) {
  return methods().string_from(class_named("NSString"), text.c_str(), kUtf8Encoding);
}

std::string text_of(Id string) {
  const char* text = string != nullptr ? methods().utf8(string) : nullptr;
  return text != nullptr ? text : "";
}

std::string text_of_error(Id error) {
  return error != nullptr ? text_of(methods().error_text(error)) : "no reason given";
}

}  // namespace bitmill::metal
