// A fuzzer's build has lower limits and smaller tables, so that a small input reaches their ends in milliseconds.
#pragma once

namespace bitmill {

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr bool kFuzzing = true;
#else
constexpr bool kFuzzing = false;
#endif

}  // namespace bitmill
