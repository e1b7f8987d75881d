#include "io/json.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/strings.h"
#include "io/diagnose.h"
#include "io/limits.h"

namespace bitmill {
namespace {

// An ordered object compares each new key with all before it. This many comparisons take about a second.
constexpr int64_t kOrderedKeyComparisons = 200'000'000;

[[noreturn]] void cannot_read(const std::string& name) {
  const int cause = errno;
  fail(ErrorKind::bad_file, "cannot read {}: {}", name, std::generic_category().message(cause));
}

std::string read_stream(FILE* file, const std::string& name) {
  std::string content;
  std::vector<char> chunk(1 << 16);
  while (std::feof(file) == 0) {
    const size_t count = std::fread(chunk.data(), 1, chunk.size(), file);
    if (std::ferror(file) != 0) cannot_read(name);
    if (static_cast<int64_t>(content.size() + count) > limits::kTextBytes) {
      fail(ErrorKind::bad_file, "{} is larger than the limit of {} MiB", name, limits::kTextBytes >> 20);
    }
    content.append(chunk.data(), count);
  }
  return content;
}

std::string plain_text(std::string text) {
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

/// The library's message without its "[json.exception...]" tag.
std::string_view reason(const Json::exception& error) {
  const std::string_view message = error.what();
  return message.substr(message.find("] ") + 2, 300);
}

/// Enforces the limits before anything is built, and turns Python's non-finite numbers into null.
std::string screen(std::string_view text, std::string_view source, bool ordered) {
  const auto check = [&](int64_t count, int64_t limit, const char* what) {
    if (count > limit) fail(ErrorKind::bad_file, "{} exceeds the limit of {} {}", source, limit, what);
  };
  check(static_cast<int64_t>(text.size()), limits::kJsonBytes, "bytes of JSON");
  std::string clean;
  size_t copied = 0;
  std::array<int64_t, limits::kJsonDepth + 1> keys{};
  int depth = 0;
  int64_t values = 0;
  int64_t comparisons = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      check(++depth, limits::kJsonDepth, "levels of JSON nesting");
      check(++values, limits::kJsonValues, "JSON values");
      keys[depth] = 0;
    } else if (c == ']' || c == '}') {
      depth = std::max(depth - 1, 0);
    } else if (c == ',') {
      check(++values, limits::kJsonValues, "JSON values");
    } else if (c == ':' && ordered) {
      comparisons += keys[depth]++;
      if (comparisons > kOrderedKeyComparisons) fail(ErrorKind::bad_file, "{} has objects with too many keys", source);
    } else if (c == 'N' || c == 'I' || c == '-') {
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (!text.substr(i).starts_with(word)) continue;
        clean.append(text.substr(copied, i - copied)).append("null");
        copied = i + word.size();
        i = copied - 1;
        break;
      }
    }
  }
  return clean.append(text.substr(copied));
}

template <class Value>
Value parse(std::string_view text, std::string_view source) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  refuse_impostor(text, source);
  const std::string clean = screen(text, source, std::is_same_v<Value, OrderedJson>);
  try {
    return Value::parse(clean);
  } catch (const Json::exception& error) {
    fail(ErrorKind::bad_file, "{} is not valid JSON: {}", source, reason(error));
  }
}

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), &std::fclose);
  if (!file) cannot_read(path.string());
  return read_stream(file.get(), path.string());
}

std::string read_text_file(const std::filesystem::path& path) { return plain_text(read_file(path)); }

std::string read_standard_input() { return plain_text(read_stream(stdin, "standard input")); }

Json parse_json(std::string_view text, std::string_view source) { return parse<Json>(text, source); }

OrderedJson parse_ordered_json(std::string_view text, std::string_view source) {
  return parse<OrderedJson>(text, source);
}

Json read_json_file(const std::filesystem::path& path) {
  // Mapping refuses a pipe or a device, which might never end.
  const MappedFile file(path);
  Json json = parse_json(file.text(), path.string());
  file.require_intact();
  return json;
}

void reading_json(std::string_view source, const std::function<void()>& body) {
  try {
    body();
  } catch (const Json::exception& error) {
    fail(ErrorKind::bad_file, "{} is malformed: {}", source, reason(error));
  } catch (const std::range_error& error) {  // from `whole_number`
    fail(ErrorKind::bad_file, "{} is malformed: {}", source, error.what());
  }
}

}  // namespace bitmill
