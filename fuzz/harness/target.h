// What a file in targets/ supplies.
#pragma once

#include <functional>
#include <string_view>

namespace bitmill::fuzz {

/// May throw `Error`. Any other exception is a finding, as are a crash, a leak and too much time or memory.
void test_input(std::string_view input);

/// Runs one part of a test, so that the next is reached even if this one is refused. False if it was.
bool attempt(const std::function<void()>& part);

/// A property that must hold for every input.
void expect(bool holds, const char* what);

}  // namespace bitmill::fuzz
