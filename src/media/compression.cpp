#include "media/compression.h"

#include <zlib.h>

#include <new>
#include <vector>

#include "media/shared_library.h"

namespace bitmill {
namespace {

struct Zlib {
  SharedLibrary library{{"libz.so.1", "libz.1.dylib"}, "transcribing", "zlib1g"};
  BITMILL_LIBRARY_FUNCTION(compress);
  BITMILL_LIBRARY_FUNCTION(compressBound);
};

}  // namespace

float compression_ratio(std::string_view text) {
  static const Zlib zlib;
  uLongf size = zlib.compressBound(text.size());
  std::vector<Bytef> packed(size);
  if (zlib.compress(packed.data(), &size, reinterpret_cast<const Bytef*>(text.data()), text.size()) != Z_OK)
    throw std::bad_alloc();
  return static_cast<float>(text.size()) / static_cast<float>(size);
}

}  // namespace bitmill
