#include "fuzz/harness/mutate.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <vector>

#include "fuzz/harness/folder.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t room);

namespace bitmill::fuzz {
namespace {

constexpr auto kIntegers = std::to_array<int64_t>({0,
                                                   1,
                                                   2,
                                                   3,
                                                   4,
                                                   6,
                                                   8,
                                                   16,
                                                   32,
                                                   33,
                                                   64,
                                                   128,
                                                   256,
                                                   512,
                                                   4096,
                                                   1 << 20,
                                                   1 << 30,
                                                   INT32_MAX,
                                                   INT32_MIN,
                                                   UINT32_MAX,
                                                   int64_t{1} << 32,
                                                   int64_t{1} << 53,
                                                   INT64_MAX,
                                                   INT64_MIN,
                                                   -1});
constexpr auto kReals = std::to_array<double>({0.25, 0.5, 1, 1.5, 8, 1e4, -1, 1e-30, 1e-320, 3e38, 1e19, 1e300});
constexpr std::array kJsonValues = {"null",   "null",  "true", "false", "\"\"",  "[]",
                                    "{}",     "[0]",   "[[]]", "NaN",   "1e300", "-1e300",
                                    "1e-320", "1e-40", "0.5",  "0.25",  "1.5",   "18446744073709551615"};

std::vector<std::string> words;
std::minstd_rand generator;

size_t below(size_t count) { return (generator() >> 4) % count; }

template <class List>
const auto& one_of(const List& list) {
  return list[below(list.size())];
}

std::string any_word() { return words.empty() ? "x" : one_of(words); }

std::string mutate_bytes(std::string text) {
  const size_t size = text.size();
  text.resize(size + 64);
  text.resize(LLVMFuzzerMutate(text.data(), size, text.size()));
  return text;
}

int64_t near(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  return below(2) == 0 ? one_of(kIntegers)
                       : static_cast<int64_t>(one_of(std::array{bits + 1, bits - 1, bits * 2, bits / 2}));
}

// JSON

size_t end_of_string(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != text[quote]) at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

struct Span {
  size_t begin;
  size_t size;
};

std::vector<Span> json_values(std::string_view text) {
  std::vector<Span> values;
  std::vector<std::pair<char, size_t>> open;  // a bracket, and where the value under way in it starts
  for (size_t at = 0; at < text.size(); at = text[at] == '"' ? end_of_string(text, at) : at + 1) {
    const char c = text[at];
    if (c == '{' || c == '[') open.emplace_back(c, at + 1);
    if (open.empty()) continue;
    size_t& begin = open.back().second;
    if ((c == ',' || c == '}' || c == ']') && at > begin) values.push_back({begin, at - begin});
    if (c == ':' || c == ',') begin = at + 1;
    if (c == '}' || c == ']') open.pop_back();
  }
  return values;
}

std::string mutate_json(std::string text) {
  const std::vector<Span> values = json_values(text);
  if (values.empty()) return mutate_bytes(text);
  const auto text_of = [&](Span span) { return text.substr(span.begin, span.size); };
  const auto any_value = [&]() -> std::string {
    switch (below(4)) {
      case 0: return one_of(kJsonValues);
      case 1: return std::to_string(one_of(kIntegers));
      case 2: return '"' + any_word() + '"';
      default: return text_of(one_of(values));
    }
  };
  const Span span = one_of(values);
  std::string value = text_of(span);
  const bool in_object = text[span.begin - 1] == ':';
  if (const size_t change = below(8); change < 2) {
    value += in_object ? ",\"" + any_word() + "\":" + any_value() : "," + (change == 0 ? value : any_value());
  } else if (change == 2 && in_object) {
    value = "[" + value + "," + (below(2) == 0 ? value : any_value()) + "]";
  } else if (change < 6 && value.size() >= 2 && value[0] == '"') {
    value = '"' + (below(2) == 0 ? any_word() : mutate_bytes(value.substr(1, value.size() - 2))) + '"';
  } else if (change < 6 && value[0] >= '0' && value[0] <= '9') {
    value = std::to_string(near(std::strtoll(value.c_str(), nullptr, 10)));
  } else if (change < 6 && (value == "true" || value == "false")) {
    value = value == "true" ? "false" : "true";
  } else {
    value = any_value();
  }
  return text.replace(span.begin, span.size, value);
}

// Files with lengths in them

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

template <class T>
T number_at(std::string_view bytes, size_t at) {
  T value = 0;
  if (at + sizeof(T) <= bytes.size()) std::memcpy(&value, &bytes[at], sizeof(T));
  return value;
}

std::string with_length(const std::string& text) { return bytes_of<uint64_t>(text.size()) + text; }

std::string mutate_safetensors(const std::string& bytes) {
  const auto length = number_at<uint64_t>(bytes, 0);
  if (length == 0 || length > bytes.size() - 8) return mutate_bytes(bytes);
  return with_length(mutate_json(bytes.substr(8, length))) + bytes.substr(8 + length);
}

/// A type and what follows it: a number, a string or an array of them.
std::string any_gguf_value() {
  const uint32_t type = one_of(std::array<uint32_t, 7>{4, 4, 6, 7, 8, 11, 12});
  const auto element = [&] {
    if (type == 8) return with_length(any_word());
    if (type == 12) return bytes_of(one_of(kReals));
    if (type == 6) return bytes_of(static_cast<float>(std::min(one_of(kReals), 3e38)));
    return bytes_of(one_of(kIntegers)).substr(0, type == 4 ? 4 : type == 7 ? 1 : 8);
  };
  if (below(4) != 0) return bytes_of(type) + element();
  const uint64_t count = below(5);
  std::string value = bytes_of<uint32_t>(9) + bytes_of(type) + bytes_of(count);
  for (uint64_t i = 0; i < count; ++i) value += element();
  return value;
}

std::string mutate_gguf(std::string bytes) {
  constexpr size_t kKeyCountAt = 16;
  constexpr size_t kFirstKeyAt = 24;
  std::vector<Span> strings;  // whatever looks like one, without its length
  for (size_t at = kFirstKeyAt + 8; at < bytes.size(); ++at) {
    const auto length = number_at<uint64_t>(bytes, at - 8);
    if (length > 0 && length < 100 && at + length <= bytes.size() && bytes.find('\0', at) >= at + length) {
      strings.push_back({at, length});
    }
  }
  if (strings.empty()) return mutate_bytes(bytes);
  const Span span = one_of(strings);
  const std::string text = bytes.substr(span.begin, span.size);
  const std::string sibling = text.substr(0, (below(2) == 0 ? text.find('.') : text.rfind('.')) + 1) + any_word();
  const size_t change = below(5);
  if (change == 0) {  // a new key
    bytes.replace(kKeyCountAt, 8, bytes_of(number_at<uint64_t>(bytes, kKeyCountAt) + 1));
    return bytes.insert(kFirstKeyAt, with_length(sibling) + any_gguf_value());
  }
  if (change < 3) {  // a key's value or a tensor's axis, or one of the fields that follow
    const size_t at = std::min(span.begin + span.size + 4 + (below(2) == 0 ? 0 : 4 * below(7)), bytes.size());
    return bytes.replace(at, 4, bytes_of(static_cast<int32_t>(near(number_at<int32_t>(bytes, at)))));
  }
  return bytes.replace(span.begin - 8, span.size + 8, with_length(change == 3 ? sibling : mutate_bytes(text)));
}

// Templates

/// By its first character, a word of the dictionary is a statement, something that follows an operand, or an operand.
std::string mutate_template(std::string text) {
  const auto in_name = [&](size_t at) {
    return at < text.size() && (std::isalnum(text[at] & 0x7F) != 0 || text[at] == '_');
  };
  const std::string word = any_word();
  std::vector<Span> places;
  for (size_t at = 0; at < text.size();) {
    size_t end = text[at] == '\'' ? end_of_string(text, at) : at + 1;
    while (in_name(at) && in_name(end)) ++end;
    const bool operand = text[at] == '\'' || in_name(at);
    if (word.starts_with("{%") || word.starts_with("{{")) {
      if (text.compare(at, 2, "{%") == 0 || text.compare(at, 2, "{{") == 0) places.push_back({at, 0});
    } else if (word.find_first_of("|. ") == 0) {
      if (operand || text[at] == ')' || text[at] == ']') places.push_back({end, 0});
    } else if (operand) {
      places.push_back({at, end - at});
    }
    at = end;
  }
  if (places.empty()) return text + "{{ " + word + " }}";
  const Span place = one_of(places);
  return text.replace(place.begin, place.size, word);
}

}  // namespace

void load_words(const char* path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string& word = words.emplace_back();
    for (size_t at = 3; at + 2 < line.size(); at += 4)
      word += static_cast<char>(std::stoi(line.substr(at, 2), nullptr, 16));
  }
}

std::string mutate(std::string_view input, unsigned seed) {
  generator.seed(seed);
  if (below(32) == 0) return mutate_bytes(std::string(input));
  std::vector<File> files = split_files(input);
  auto& [name, content] = files[below(files.size())];
  if (below(4) == 0) {
    content = mutate_bytes(content);
  } else if (name.ends_with(".json")) {
    content = mutate_json(content);
  } else if (name.ends_with(".gguf")) {
    content = mutate_gguf(content);
  } else if (name.ends_with(".safetensors")) {
    content = mutate_safetensors(content);
  } else {
    content = name.empty() ? mutate_template(content) : mutate_bytes(content);
  }
  return join_files(files);
}

}  // namespace bitmill::fuzz
