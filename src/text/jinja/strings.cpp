// Results are put together from slices of the operands, which is how marks follow their bytes.
#include "text/jinja/strings.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <unordered_set>

#include "text/jinja/limits.h"
#include "text/jinja/needle.h"
#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

size_t read_limit(const Value& limit) {
  return limit.present() && limit.integer() >= 0 ? static_cast<size_t>(std::min<Integer>(limit.integer(), kMaxBytes))
                                                 : SIZE_MAX;
}

void add_part(Items& parts, const MarkedText& text, size_t begin, size_t end) {
  check_bytes(parts.size() * sizeof(Value));
  parts.emplace_back(text.slice(begin, end));
}

Items split_at(const MarkedText& text, const Needle& separator, size_t most) {
  if (separator.size() == 0) reject("cannot split at an empty separator");
  Items parts;
  size_t begin = 0;
  for (size_t end = 0; parts.size() < most && (end = separator.find_in(text, begin)) != kNotFound;) {
    add_part(parts, text, std::exchange(begin, end + separator.size()), end);
  }
  add_part(parts, text, begin, text.size());
  return parts;
}

MarkedText reversed(const MarkedText& text) {
  MarkedText result;
  for (size_t begin = text.size(); begin > 0;) {
    const size_t end = begin;
    unicode::previous(text.str(), begin);
    result.append(text, begin, end);
    check_bytes(result.size());
  }
  return result;
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

bool starts_word(Case to, char32_t previous) {
  if (to == Case::title_filter) return is_space(previous) || std::u32string_view(U"-({[<").find(previous) != kNotFound;
  const std::string_view category = unicode::category(previous);
  return to == Case::title_method && category != "Lu" && category != "Ll" && category != "Lt";
}

}  // namespace

bool is_space(char32_t code) { return unicode::is_space(code) || (code >= 0x1C && code <= 0x1F); }

size_t find_text(std::string_view text, std::string_view part, size_t offset) {
  if (offset > text.size()) return kNotFound;
  if (part.empty()) return offset;
  const void* found = memmem(text.data() + offset, text.size() - offset, part.data(), part.size());
  return found == nullptr ? kNotFound : static_cast<const char*>(found) - text.data();
}

std::optional<double> parse_real(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  double value = 0;
  return stream >> value && stream.eof() ? std::optional(value) : std::nullopt;
}

MarkedText strip(const MarkedText& text, const Value& characters, bool left, bool right) {
  std::unordered_set<char32_t> listed;
  for (size_t offset = 0; characters.present() && offset < characters.str().size();) {
    listed.insert(unicode::next(characters.str(), offset));
  }
  const auto stripped = [&](char32_t code) { return characters.present() ? listed.contains(code) : is_space(code); };
  return text.slice(left ? unicode::skip(text.str(), 0, stripped) : 0,
                    right ? unicode::skip_back(text.str(), text.size(), stripped) : text.size());
}

Items split(const MarkedText& text, const Value& separator, const Value& limit) {
  const size_t most = read_limit(limit);
  if (separator.present()) return split_at(text, Needle(separator.text()), most);
  const std::string& source = text.str();
  Items parts;
  for (size_t begin = 0; (begin = unicode::skip(source, begin, is_space)) < source.size();) {
    const size_t end = unicode::skip(source, begin, [&](char32_t c) { return parts.size() == most || !is_space(c); });
    add_part(parts, text, std::exchange(begin, end), end);
  }
  return parts;
}

Items rsplit(const MarkedText& text, const Value& separator, const Value& limit) {
  const MarkedText mirror = reversed(text);
  Items parts =
      separator.present()
          ? split_at(mirror, Needle(separator.text()).mirrored(reversed(separator.text()).str()), read_limit(limit))
          : split(mirror, separator, limit);
  for (Value& part : parts) part = reversed(part.text());
  return {parts.rbegin(), parts.rend()};
}

Items split_lines(const MarkedText& text, bool keep_ends) {
  const std::string& source = text.str();
  Items lines;
  for (size_t begin = 0, next = 0; begin < source.size(); begin = next) {
    const size_t end = next = unicode::skip(source, begin, [](char32_t code) { return !is_line_break(code); });
    if (next < source.size() && unicode::next(source, next) == '\r' && source[next] == '\n') ++next;
    add_part(lines, text, begin, keep_ends ? next : end);
  }
  return lines;
}

MarkedText join(const MarkedText& separator, const Items& items) {
  MarkedText result;
  for (const Value& item : items) {
    if (&item != items.data()) result.append(separator);
    result.append(item.text());
    check_bytes(result.size());
  }
  return result;
}

MarkedText replace(const MarkedText& text, const MarkedText& from, const MarkedText& to, const Value& limit) {
  const Needle needle(from);
  MarkedText result;
  size_t done = 0;
  size_t at = 0;
  for (size_t left = read_limit(limit); left > 0 && (at = needle.find_in(text, at)) != kNotFound; --left) {
    result.append(text, done, at);
    result.append(to);
    check_bytes(result.size());
    done = at += from.size();
    if (from.size() == 0) {  // an empty string is found between all characters
      if (at == text.size()) break;
      unicode::next(text.str(), at);
    }
  }
  result.append(text, done);
  return result;
}

MarkedText change_case(const MarkedText& text, Case to) {
  MarkedText result;
  char32_t previous = 0;
  for (size_t offset = 0; offset < text.size();) {
    const size_t begin = offset;
    const char32_t code = unicode::next(text.str(), offset);
    const bool upper = to == Case::upper || (to != Case::lower && (begin == 0 || starts_word(to, previous)));
    std::string changed;
    (upper ? unicode::append_upper : unicode::append_lower)(changed, code);
    result.append(changed, text.marked(begin, offset));
    check_bytes(result.size());
    previous = code;
  }
  return result;
}

}  // namespace bitmill::jinja
