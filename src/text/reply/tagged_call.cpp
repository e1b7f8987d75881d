#include "text/reply/tagged_call.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "text/reply/literal.h"

namespace bitmill::reply {
namespace {

bool sees_end(Cursor& cursor, const ArgumentTags& tags) { return cursor.sees(tags.end) || cursor.at_end_of_turn(); }

/// Nothing is escaped in a value, so its closing tag counts only where the call can go on from it.
std::string_view read_value(Cursor& cursor, const ArgumentTags& tags) {
  const size_t begin = cursor.position();
  while (cursor.ok()) {
    cursor.skip_to_any("<");
    const size_t end = cursor.position();
    if (!cursor.take_here(tags.value.close)) {
      cursor.next();
    } else if (cursor.sees(tags.key.open) || sees_end(cursor, tags)) {
      return cursor.between(begin, end);
    }
  }
  return {};
}

}  // namespace

OrderedJson read_tagged_arguments(Cursor& cursor, const ArgumentTags& tags, const Schema& schema) {
  std::vector<std::pair<std::string, OrderedJson>> members;
  while (cursor.take(tags.key.open)) {
    const std::string key(trimmed(cursor.skip_to_any("<\"")));
    cursor.insist(!key.empty() && cursor.take_here(tags.key.close));
    cursor.insist(tags.value.open.empty() || cursor.take(tags.value.open));
    members.emplace_back(key, schema.member(key).read(read_value(cursor, tags)));
  }
  cursor.insist(sees_end(cursor, tags));
  return make_object(std::move(members));
}

}  // namespace bitmill::reply
