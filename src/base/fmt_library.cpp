// The compiled part of fmt, which Debian and Ubuntu package only as a shared library. With it here the linker drops
// that library, and the program runs on a machine without it. Other versions of fmt are linked as they come.
#include <fmt/core.h>

#if defined(FMT_SHARED) && FMT_VERSION / 10000 == 9
#include <fmt/format-inl.h>

template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl<char>(locale_ref);
template char fmt::detail::decimal_point_impl<char>(locale_ref);
#endif
