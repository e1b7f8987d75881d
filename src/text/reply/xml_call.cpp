// Nothing is escaped in a value, so it may hold any of the tags, and models also leave closing tags out. What follows
// a tag tells the two apart. The reading in which the call is well formed always wins.
#include "text/reply/xml_call.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "base/strings.h"
#include "text/reply/literal.h"

namespace bitmill::reply {
namespace {

constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";
constexpr std::string_view kCallOpen = "<tool_call>";
constexpr std::string_view kCallClose = "</tool_call>";

/// Finds where one value ends.
class ValueReader {
 public:
  ValueReader(Cursor& cursor, const Schema& schema, const std::set<std::string>& given)
      : cursor_(cursor), schema_(schema), given_(given), begin_(cursor.position()) {}

  std::string_view read() && {
    on_own_line_ = cursor_.take_here("\n") || cursor_.take_here("\r\n");
    const size_t first = cursor_.position();
    for (bool done = false; !done && cursor_.ok();) {
      cursor_.skip_to_any("<");
      const bool at_end = cursor_.at_end();
      cursor_.insist(!at_end || cursor_.at_end_of_turn());  // a value that is cut off has no end
      done = at_end || ends_at_tag();
    }
    cursor_.insist(end_.has_value());
    if (!cursor_.ok()) return {};
    cursor_.move_to(end_->resume);
    std::string_view text = cursor_.between(first, end_->text);
    const std::string_view line_break = first - begin_ == 2 && text.ends_with("\r\n") ? "\r\n" : "\n";
    return text.ends_with(line_break) ? text.substr(0, text.size() - line_break.size()) : text;
  }

 private:
  struct End {
    size_t text;
    size_t resume;
  };

  /// Steps over the tag at the cursor, and returns whether the search is over.
  bool ends_at_tag() {
    const size_t tag = cursor_.position();
    const bool starts_line = tag == begin_ || cursor_.between(tag - 1, tag) == "\n";
    if (cursor_.take_here(kParameterClose)) return ends_at_closing_tag(tag);
    if (cursor_.take_here(kParameterOpen)) {
      const std::string key = read_tag_name(cursor_);
      if (key.empty()) return false;
      const bool in_place = starts_line || !on_own_line_;
      const bool expected = !given_.contains(key) && (schema_.has_property(key) || !schema_.has_properties());
      if (in_place) may_end({tag, tag});
      if (in_place && expected && functions_ == 0) return true;
      ++parameters_;
    } else if (cursor_.take_here(kFunctionOpen)) {
      ++functions_;
    } else if (cursor_.take_here(kCallOpen)) {
      ++calls_;
      if (starts_line && cursor_.sees(kFunctionOpen)) may_end({tag, tag});
    } else if (cursor_.take_here(kFunctionClose)) {
      if (std::exchange(functions_, std::max(functions_ - 1, 0)) > 0) return false;
      const size_t after = cursor_.position();
      const bool closed = cursor_.take(kCallClose);
      const bool over = sees_next_call_or_end();
      cursor_.move_to(after);
      if (closed || over || starts_line) may_end({tag, tag});
      return over;
    } else if (cursor_.take_here(kCallClose)) {
      if (std::exchange(calls_, std::max(calls_ - 1, 0)) > 0) return false;
      const bool over = sees_next_call_or_end();
      if (over || starts_line) may_end({tag, tag});
      return over;
    } else {
      cursor_.next();
    }
    return false;
  }

  bool ends_at_closing_tag(size_t tag) {
    const End end{tag, cursor_.position()};
    const bool nested = std::exchange(parameters_, std::max(parameters_ - 1, 0)) > 0 || functions_ > 0;
    const bool closes_function = cursor_.take(kFunctionClose);
    const bool well_formed =
        (!closes_function && cursor_.sees(kParameterOpen)) || cursor_.sees(kCallClose) || sees_next_call_or_end();
    cursor_.move_to(end.resume);
    if (well_formed && !nested) end_ = end;
    if (well_formed || closes_function) may_end(end);
    return well_formed && !nested;
  }

  bool sees_next_call_or_end() {
    return cursor_.sees(kCallOpen) || cursor_.sees(kFunctionOpen) || cursor_.at_end_of_turn();
  }

  /// The first such place counts, unless a `</parameter>` turns up that leaves no doubt.
  void may_end(End end) {
    if (!end_) end_ = end;
  }

  Cursor& cursor_;
  const Schema& schema_;
  const std::set<std::string>& given_;
  size_t begin_;
  bool on_own_line_ = false;
  std::optional<End> end_;
  // Tags that have been opened within the value, as in a text that shows a call.
  int calls_ = 0;
  int functions_ = 0;
  int parameters_ = 0;
};

}  // namespace

std::string read_tag_name(Cursor& cursor) {
  const std::string_view name = cursor.skip_to_any("<>\n");
  return cursor.take_here(">") ? std::string(trimmed(name, " \t\"'")) : std::string();
}

OrderedJson read_xml_arguments(Cursor& cursor, const Schema& schema) {
  std::vector<std::pair<std::string, OrderedJson>> members;
  std::set<std::string> given;
  while (cursor.take(kParameterOpen)) {
    const std::string key = read_tag_name(cursor);
    cursor.insist(!key.empty());
    given.insert(key);
    const std::string_view text = ValueReader(cursor, schema, given).read();
    members.emplace_back(key, schema.member(key).read(text));
  }
  return make_object(std::move(members));
}

}  // namespace bitmill::reply
