// Text and JSON from files. Every failure is a `bad_file` error that names the source.
#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace bitmill {

using Json = nlohmann::json;
/// Keeps the order of keys, but finds them by linear search: for chat requests, not for vocabularies.
using OrderedJson = nlohmann::ordered_json;

/// The exact bytes of a file or a pipe.
std::string read_file(const std::filesystem::path& path);
/// The same without a UTF-8 byte order mark. Line ends stay as they are, since a tokenizer tells them apart.
std::string read_text_file(const std::filesystem::path& path);
std::string read_standard_input();

/// Accepts a byte order mark, and the `NaN` and `Infinity` that Python writes, which become null.
Json parse_json(std::string_view text, std::string_view source);
OrderedJson parse_ordered_json(std::string_view text, std::string_view source);
Json read_json_file(const std::filesystem::path& path);

/// Runs `body`, and turns what the JSON library throws at a missing key or a wrong type into a `bad_file` error.
void reading_json(std::string_view source, const std::function<void()>& body);

}  // namespace bitmill
