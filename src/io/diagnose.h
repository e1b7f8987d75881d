// Names what a failed download or a wrong choice left in place of the file that was expected.
#pragma once

#include <cstdint>
#include <string_view>

namespace bitmill {

/// Throws `bad_file` if `content` is empty, a Git LFS pointer, a web page, or a model in a format that is not read.
void refuse_impostor(std::string_view content, std::string_view source);

/// `part` needs a file of at least `needed` bytes.
[[noreturn]] void fail_cut_off(std::string_view source, std::string_view part, uint64_t needed, uint64_t size);

}  // namespace bitmill
