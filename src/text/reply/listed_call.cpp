#include "text/reply/listed_call.h"

#include "base/strings.h"

namespace bitmill::reply {

const ListMarkers* list_markers_of(CallForm form) {
  if (form == CallForm::kimi) return &kKimiCalls;
  return form == CallForm::deepseek || form == CallForm::deepseek_fenced ? &kDeepSeekCalls : nullptr;
}

std::string read_listed_name(Cursor& cursor, const ListMarkers& markers) {
  std::string_view name = trimmed(cursor.skip_to_any("<"));
  cursor.insist(cursor.take(markers.separator));
  if (name == "function" && !cursor.sees("{")) {  // the call's type, which R1 writes first
    cursor.skip(kSpace);
    name = cursor.skip_to_any(" \t\r\n`{<");
  }
  if (!cursor.take("```json")) cursor.take("```");
  if (&markers != &kKimiCalls) return std::string(name);

  // Kimi writes an id: "functions.NAME:NUMBER".
  constexpr std::string_view kNamespace = "functions.";
  if (name.starts_with(kNamespace)) name.remove_prefix(kNamespace.size());
  const size_t colon = name.find_last_not_of("0123456789");
  return std::string(colon != kNowhere && name[colon] == ':' ? name.substr(0, colon) : name);
}

}  // namespace bitmill::reply
