// libsndfile gives what there is of a file that is cut off, stops at the first header's length where the sound goes on,
// and says nothing of either. So each kind of file is first walked to its end.
#pragma once

#include <string>
#include <string_view>

namespace bitmill {

/// What the decoder is to read: `head`, and then `rest`, which is a part of the file.
struct CheckedSound {
  std::string head;
  std::string_view rest;
};

/// Goes by the content alone. Throws `bad_file`, starting with `name`.
CheckedSound check_container(std::string_view file, std::string_view name);

[[noreturn]] void refuse_cut_sound(std::string_view name);
[[noreturn]] void refuse_surplus(std::string_view name);
[[noreturn]] void refuse_kind_of_sound(std::string_view name);

}  // namespace bitmill
