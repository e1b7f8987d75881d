// Stands in for base/printable.cpp in a cross build, which has no utf8proc. Its tests print only their own messages.
#include "base/printable.h"

namespace bitmill {

std::string printable(std::string_view text, size_t limit) { return std::string(text.substr(0, limit)); }

}  // namespace bitmill
