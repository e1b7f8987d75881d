// `repr` and JSON share one walk over containers.
#include "text/jinja/print.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <list>

#include "text/unicode.h"

namespace bitmill::jinja {
namespace {

std::string spell_real(double value, bool json) {
  if (std::isnan(value)) return json ? "NaN" : "nan";
  if (std::isinf(value) && json) return value < 0 ? "-Infinity" : "Infinity";
  const std::string text = fmt::format("{}", value);  // the shortest that reads back, with Python's use of exponents
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

bool needs_escape_in_repr(char32_t code) {
  const char category = unicode::category(code)[0];
  return code != ' ' && (category == 'C' || category == 'Z');
}

std::string escape_for_repr(uint32_t code) {
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string escape_for_json(uint32_t code) {
  if (code == '\b') return "\\b";
  if (code == '\f') return "\\f";
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return escape_for_json(0xD800 + ((code - 0x10000) >> 10)) + escape_for_json(0xDC00 + (code & 0x3FF));
}

class Printer {
 public:
  /// Null for `repr`.
  explicit Printer(const JsonStyle* json) : json_(json) {}

  MarkedText run(const Value& value) && {
    print(value, 0);
    return std::move(out_);
  }

 private:
  void print(const Value& value, int level) {
    const bool json = json_ != nullptr;
    switch (value.type()) {
      case Type::none: return out_.append(json ? "null" : "None");
      case Type::boolean: return out_.append(value.truthy() ? (json ? "true" : "True") : (json ? "false" : "False"));
      case Type::integer: return out_.append(fmt::format("{}", value.integer()));
      case Type::real:
        return out_.append(value.long_digits().empty() ? spell_real(value.real(), json) : value.long_digits());
      case Type::string: return out_.append(quote(value.str()), value.text().has_marks());
      case Type::list:
      case Type::tuple: return print_list(value, level);
      case Type::dict: return print_dict(value.entries(), level);
      default:
        if (json || value.defined()) value.reject_as("something that can be printed");
        out_.append("Undefined");
    }
  }

  [[nodiscard]] std::string quote(std::string_view text) const {
    const auto has = [&](char c) { return text.find(c) != std::string_view::npos; };
    const char mark = json_ != nullptr || (has('\'') && !has('"')) ? '"' : '\'';
    std::string result(1, mark);
    for (size_t offset = 0; offset < text.size();) {
      check_bytes(result.size());
      const char32_t code = unicode::next(text, offset);
      if (code == '\\' || code == static_cast<char32_t>(mark)) {
        result += {'\\', static_cast<char>(code)};
      } else if (code == '\n' || code == '\r' || code == '\t') {
        result += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
      } else if (json_ != nullptr && (code < ' ' || (json_->ascii && code > '~'))) {
        result += escape_for_json(code);
      } else if (json_ == nullptr && needs_escape_in_repr(code)) {
        result += escape_for_repr(code);
      } else {
        unicode::append(result, code);
      }
    }
    return result += mark;
  }

  void break_line(int level) {
    if (json_ == nullptr || !json_->indent) return;
    out_.append("\n");
    for (int i = 0; i < level; ++i) {
      out_.append(*json_->indent, /*marked=*/true);
      check_bytes(out_.size());
    }
  }

  void print_each(size_t count, int level, const std::function<void(size_t)>& print_item) {
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_.append(json_ != nullptr ? json_->item_separator : ", ", /*marked=*/true);
      break_line(level + 1);
      print_item(i);
      check_bytes(out_.size());
    }
    if (count > 0) break_line(level);
  }

  void print_list(const Value& list, int level) {
    const bool round = json_ == nullptr && list.is(Type::tuple);
    out_.append(round ? "(" : "[");
    print_each(list.length(), level, [&](size_t i) { print(list.items()[i], level + 1); });
    if (round && list.length() == 1) out_.append(",");
    out_.append(round ? ")" : "]");
  }

  void print_dict(Entries entries, int level) {
    if (json_ != nullptr && json_->sort_keys) {
      std::list sorted(entries.begin(), entries.end());  // its sort is safe with keys such as NaN
      sorted.sort([](const auto& a, const auto& b) { return compare(a.first, b.first) < 0; });
      entries.assign(sorted.begin(), sorted.end());
    }
    out_.append("{");
    print_each(entries.size(), level, [&](size_t i) {
      const auto& [key, value] = entries[i];
      print(json_ == nullptr || key.is(Type::string) ? key : Value(to_json(key, {})), level + 1);
      out_.append(json_ != nullptr ? json_->key_separator : ": ", /*marked=*/true);
      print(value, level + 1);
    });
    out_.append("}");
  }

  const JsonStyle* json_;
  MarkedText out_;
};

/// Reads up to three digits.
int read_width(std::string_view format, size_t& offset) {
  int width = 0;
  for (int i = 0; i < 3 && offset < format.size() && format[offset] >= '0' && format[offset] <= '9'; ++i) {
    width = width * 10 + (format[offset++] - '0');
  }
  return width;
}

/// One `%[0][width][.precision]kind`, from after the percent sign.
MarkedText format_field(const std::string& format, size_t& offset, const Value& value) {
  const bool zeros = format[offset] == '0';
  const int width = read_width(format, offset);
  const bool precise = format[offset] == '.';
  const int precision = precise ? read_width(format, ++offset) : 6;
  const char kind = format[offset++];
  if (kind == 'f')
    return MarkedText(fmt::format(fmt::runtime(zeros ? "{:0{}.{}f}" : "{:{}.{}f}"), value.real(), width, precision));
  if (precise || std::string_view("disr").find(kind) == std::string_view::npos) {
    reject("the format \"{}\" is not supported", format);
  }
  if (kind == 'd' || kind == 'i') {
    const Integer number = value.is_integer() ? value.integer() : truncate(value.real());
    return MarkedText(fmt::format(fmt::runtime(zeros ? "{:0{}}" : "{:{}}"), number, width));
  }
  const MarkedText text = kind == 's' ? to_text(value) : to_repr(value);
  MarkedText padded(std::string(width - std::min<size_t>(width, unicode::count_characters(text.str())), ' '));
  padded.append(text);
  return padded;
}

}  // namespace

MarkedText to_text(const Value& value) {
  if (!value.defined()) return {};
  return value.is(Type::string) ? value.text() : to_repr(value);
}

MarkedText to_repr(const Value& value) { return Printer(nullptr).run(value); }

MarkedText to_json(const Value& value, const JsonStyle& style) { return Printer(&style).run(value); }

MarkedText escape(const Value& value) {
  MarkedText text = to_text(value);
  if (value.is_markup()) return text;
  constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string result;
  for (const char& c : text.str()) {
    const size_t special = std::string_view("&<>'\"").find(c);
    result += special == std::string_view::npos ? std::string_view(&c, 1) : kEntities[special];
  }
  return {std::move(result), text.has_marks()};
}

MarkedText format_percent(const MarkedText& format, const Value& values) {
  const Items items = values.is(Type::tuple) ? values.items() : Items{values};
  const std::string& source = format.str();
  MarkedText result;
  size_t used = 0;
  size_t offset = 0;
  for (size_t at = 0; (at = source.find('%', offset)) != std::string::npos;) {
    result.append(format, offset, at);
    offset = at + 1;
    if (source[offset] == '%') {
      result.append(format, at, offset++);
    } else {
      if (used == items.size()) reject("too few values for the format \"{}\"", source);
      result.append(format_field(source, offset, items[used++]));
    }
    check_bytes(result.size());
  }
  if (used < items.size()) reject("too many values for the format \"{}\"", source);
  result.append(format, offset);
  return result;
}

MarkedText format_braces(const MarkedText& format, Arguments& arguments) {
  const std::string& source = format.str();
  MarkedText result;
  size_t used = 0;
  size_t offset = 0;
  for (size_t at = 0; (at = source.find_first_of("{}", offset)) != std::string::npos;) {
    result.append(format, offset, at);
    if (source[at + 1] == source[at]) {
      result.append(format, at, at + 1);
      offset = at + 2;
      continue;
    }
    const size_t close = source.find('}', at);
    if (close == std::string::npos || close == at) reject("the format \"{}\" has a lone brace", source);
    const std::string field = source.substr(at + 1, close - at - 1);
    size_t index = field.empty() ? used++ : SIZE_MAX;
    const bool by_place =
        std::from_chars(field.data(), field.data() + field.size(), index).ptr == field.data() + field.size();
    const auto named = std::ranges::find_if(arguments.named, [&](const auto& pair) { return pair.first == field; });
    if (by_place ? index >= arguments.positional.size() : named == arguments.named.end()) {
      reject("the format field {{{}}} has no value, or is not supported", field);
    }
    result.append(to_text(by_place ? arguments.positional[index] : named->second));
    check_bytes(result.size());
    offset = close + 1;
  }
  result.append(format, offset);
  return result;
}

}  // namespace bitmill::jinja
