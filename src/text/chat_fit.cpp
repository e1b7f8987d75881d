// Templates drop what they do not expect without a word. To see that, the conversation is rendered a second time with
// a numbered tag in place of each text.
#include "text/chat_fit.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace bitmill::text {
namespace {

using Messages = std::vector<Message>;

/// What is wrong with a prompt, as bits.
enum Fault : unsigned {
  kRejected = 1U << 0U,
  kLostSystem = 1U << 1U,
  kLostCall = 1U << 2U,
  kLostResult = 1U << 3U,
  kLostPreamble = 1U << 4U,  // what the assistant wrote before its calls
  kLostName = 1U << 5U,
  kLostText = 1U << 6U,
};

constexpr std::string_view kTag = "zq7";  // letters and digits pass through every filter and escape

bool is_system(const Message& message) { return message.role == "system" || message.role == "developer"; }

void append_paragraph(std::string& text, std::string_view more) {
  if (!text.empty() && !more.empty()) text += "\n\n";
  text += more;
}

/// Text that cannot close the tag around it.
std::string as_json(const std::string& text) {
  std::string json;
  for (const char c : nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)) {
    json += c == '/' && json.ends_with('<') ? "\\/" : std::string(1, c);
  }
  return json;
}

/// Most templates write no ids, so the order is all that pairs a result with its call.
void sort_results(Messages& messages) {
  for (auto calling = messages.begin(); calling != messages.end(); ++calling) {
    if (calling->tool_calls.size() < 2) continue;
    std::map<std::string_view, size_t> places;
    for (const ToolCall& call : calling->tool_calls) places.try_emplace(call.id, places.size());
    const auto end = std::find_if(calling + 1, messages.end(), [](auto& message) { return message.role != "tool"; });
    std::multimap<size_t, Message> sorted;
    for (auto result = calling + 1; result != end; ++result) {
      const auto place = places.find(result->tool_call_id);
      sorted.emplace(place != places.end() ? place->second : places.size(), *result);
    }
    std::ranges::transform(sorted, calling + 1, [](auto& entry) { return std::move(entry.second); });
  }
}

struct Losses {
  unsigned faults = 0;
  size_t first_message = 0;
};

Fault fault_of_losing(const Message& message) {
  if (is_system(message)) return kLostSystem;
  if (message.role == "tool") return kLostResult;
  return message.tool_calls.empty() ? kLostText : kLostPreamble;
}

Losses find_losses(const Messages& messages, const Renderer& render) {
  std::vector<Losses> unless_found;  // by tag
  Messages tagged;
  for (const Message& message : messages) {
    const auto tag = [&](std::string_view text, Fault fault) {
      if (trimmed(text).empty()) return std::string(text);
      unless_found.push_back({fault, tagged.size()});
      return fmt::format("{}{}x", kTag, unless_found.size() - 1);
    };
    Message copy{.role = message.role,
                 .content = tag(message.content, fault_of_losing(message)),
                 .reasoning = message.reasoning.empty() ? "" : "x",  // which templates leave out on purpose
                 .tool_call_id = message.tool_call_id,
                 .name = message.role == "user" ? tag(message.name, kLostName) : message.name,
                 .fields = message.fields};
    for (const ToolCall& call : message.tool_calls) copy.tool_calls.push_back({tag(call.name, kLostCall), "", call.id});
    tagged.push_back(std::move(copy));
  }

  std::string prompt;
  try {
    prompt = lowercase(render(tagged).str());
  } catch (const Error&) {
    return {};  // a template that checks what the texts say is also one that reads them
  }
  size_t latest_message = 0;
  for (size_t at = prompt.find(kTag); at != std::string::npos; at = prompt.find(kTag, at + 1)) {
    size_t index = unless_found.size();
    std::from_chars(prompt.data() + at + kTag.size(), prompt.data() + prompt.size(), index);
    if (index >= unless_found.size()) continue;
    // Gemma 4's template puts a preamble behind the results of its calls, and then closes the turn.
    const bool misplaced =
        unless_found[index].faults == kLostPreamble && latest_message > unless_found[index].first_message;
    if (!misplaced) unless_found[index].faults = 0;
    latest_message = unless_found[index].first_message;
  }
  Losses all;
  for (const Losses& one : unless_found) {
    if (all.faults == 0) all.first_message = one.first_message;
    all.faults |= one.faults;
  }
  return all;
}

Messages merge_system_messages(const Messages& messages) {
  const auto first = std::ranges::find_if(messages, is_system);
  if (first == messages.end()) return messages;
  Messages merged{{.role = first->role, .fields = first->fields}};
  for (const Message& message : messages) {
    is_system(message) ? append_paragraph(merged[0].content, message.content) : merged.push_back(message);
  }
  return merged;
}

Messages rename_calls(Messages messages, const std::function<std::string(const ToolCall&, size_t)>& id_of) {
  std::map<std::string, std::string> ids;  // some clients use theirs again in each turn
  size_t count = 0;
  for (Message& message : messages) {
    for (ToolCall& call : message.tool_calls) call.id = ids[call.id] = id_of(call, count++);
    if (message.role != "tool") continue;
    if (!ids.contains(message.tool_call_id)) ids[message.tool_call_id] = id_of({message.name}, count++);
    message.tool_call_id = ids[message.tool_call_id];
  }
  return messages;
}

/// Mistral's templates insist on ids of nine characters.
Messages number_calls(const Messages& messages) {
  return rename_calls(messages, [](const ToolCall&, size_t number) { return fmt::format("call{:05x}", number); });
}

/// For templates that want the user and the assistant to alternate.
Messages join_turns(const Messages& messages) {
  Messages joined;
  for (const Message& message : messages) {
    Message* last = joined.empty() ? nullptr : &joined.back();
    if (last == nullptr || last->role != message.role || message.role == "tool" || !last->tool_calls.empty()) {
      joined.push_back(message);
      continue;
    }
    const bool new_speaker = message.role == "user" && !message.name.empty() && message.name != last->name;
    append_paragraph(last->content, new_speaker ? message.name + ": " + message.content : message.content);
    append_paragraph(last->reasoning, message.reasoning);
    last->tool_calls = message.tool_calls;
  }
  return joined;
}

/// Llama 3's templates hold one call a message. Each call is then followed by its own result.
Messages separate_calls(const Messages& messages) {
  Messages separated;
  for (size_t i = 0; i < messages.size();) {
    const Message& message = messages[i++];
    if (message.tool_calls.size() < 2) {
      separated.push_back(message);
      continue;
    }
    std::multimap<std::string_view, const Message*> results;
    for (; i < messages.size() && messages[i].role == "tool"; ++i) {
      results.emplace(messages[i].tool_call_id, &messages[i]);
    }
    Message turn = message;
    for (const ToolCall& call : message.tool_calls) {
      turn.tool_calls = {call};
      separated.push_back(std::exchange(turn, {.role = message.role}));
      if (const auto result = results.lower_bound(call.id); result != results.end() && result->first == call.id) {
        separated.push_back(*results.extract(result).mapped());
      }
    }
    for (const auto& [id, result] : results) separated.push_back(*result);
  }
  return separated;
}

/// For a template that knows no tools. The form is that of Hermes, which most models have seen.
Messages spell_out_calls(const Messages& messages) {
  Messages spelled = messages;
  for (Message& message : spelled) {
    for (const ToolCall& call : std::exchange(message.tool_calls, {})) {
      append_paragraph(message.content, fmt::format("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>",
                                                    as_json(call.name), call.arguments));
    }
    if (message.role == "tool")
      message = {"user", "<tool_response>\n" + as_json(message.content) + "\n</tool_response>"};
  }
  return join_turns(spelled);
}

Messages give_system_text_to_user(const Messages& messages) {
  Messages changed = messages;
  for (Message& message : changed) {
    if (is_system(message)) message.role = "user";
  }
  return join_turns(changed);
}

/// Before a call, Harmony's template takes reasoning or a preamble, and writes either as reasoning, in the present
/// turn.
Messages join_reasoning_to_preambles(const Messages& messages) {
  Messages joined = messages;
  bool in_present_turn = true;
  for (size_t i = joined.size(); i-- > 0;) {
    Message& message = joined[i];
    in_present_turn &= message.role != "user";
    if (message.tool_calls.empty() || message.content.empty()) continue;
    std::string text = std::exchange(message.reasoning, {});
    append_paragraph(text, message.content);
    if (in_present_turn) message.content = std::move(text);
  }
  return joined;
}

Messages separate_preambles(const Messages& messages) {
  Messages separated;
  for (Message message : messages) {
    if (!message.tool_calls.empty() && !trimmed(message.content).empty()) {
      separated.push_back({message.role, std::exchange(message.content, {})});
    }
    separated.push_back(std::move(message));
  }
  return separated;
}

/// For templates that have no place for one.
Messages move_preambles_to_results(const Messages& messages) {
  Messages moved = messages;
  for (size_t i = 0; i + 1 < moved.size(); ++i) {
    if (moved[i].tool_calls.empty() || trimmed(moved[i].content).empty() || moved[i + 1].role != "tool") continue;
    append_paragraph(moved[i + 1].content, "(Before the call, you wrote: " + std::exchange(moved[i].content, {}) + ")");
  }
  return moved;
}

Messages spell_out_names(const Messages& messages) {
  Messages named = messages;
  for (Message& message : named) {
    if (message.role == "user" && !message.name.empty()) {
      message.content = std::exchange(message.name, {}) + ": " + message.content;
    }
  }
  return named;
}

struct Remedy {
  unsigned faults;  // that it may cure
  Messages (*apply)(const Messages&);
  bool must_cure = false;  // or else it is undone
};

/// A rejection does not say why, so the mildest come first.
constexpr std::array kRemedies{
    Remedy{kRejected | kLostSystem, merge_system_messages},
    Remedy{kRejected, number_calls},
    Remedy{kRejected, join_turns},
    Remedy{kRejected | kLostCall, separate_calls},
    Remedy{kRejected, join_reasoning_to_preambles, true},
    Remedy{kRejected | kLostCall | kLostResult, spell_out_calls},
    Remedy{kRejected | kLostSystem, give_system_text_to_user},
    Remedy{kLostPreamble, separate_preambles},
    Remedy{kLostPreamble, move_preambles_to_results},
    Remedy{kLostPreamble, spell_out_calls},
    Remedy{kLostName, spell_out_names},
};

struct Attempt {
  Attempt(Messages given, const Renderer& render) : messages(std::move(given)) {
    try {
      prompt = render(messages);
      losses = find_losses(messages, render);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::invalid_argument) throw;
      rejection = error.what();
      losses.faults = kRejected;
    }
  }

  [[nodiscard]] bool rejected() const { return losses.faults == kRejected; }

  Messages messages;
  MarkedText prompt;
  Losses losses;
  std::string rejection;
};

[[noreturn]] void fail_to_render(const Message& lost) {
  fail(ErrorKind::invalid_argument, "the chat template leaves a message of the role '{}' out of the prompt", lost.role);
}

}  // namespace

MarkedText render_whole(std::vector<Message> messages, const Renderer& render) {
  sort_results(messages);
  Attempt best(std::move(messages), render);
  const std::string first_rejection = best.rejection;
  for (const auto& [faults, apply, must_cure] : kRemedies) {
    if ((best.losses.faults & faults) == 0) continue;
    Messages changed = apply(best.messages);
    if (changed == best.messages) continue;
    if (Attempt next(std::move(changed), render); (best.rejected() && !must_cure) || !next.rejected())
      best = std::move(next);
  }
  if (best.rejected()) throw Error(ErrorKind::invalid_argument, first_rejection);
  if (best.losses.faults != 0) fail_to_render(best.messages[best.losses.first_message]);
  return std::move(best.prompt);
}

Messages with_names_as_ids(const Messages& messages) {
  return rename_calls(
      messages, [](const ToolCall& call, size_t number) { return fmt::format("functions.{}:{}", call.name, number); });
}

Messages with_tools_explained(const Messages& messages, std::span<const std::string> tools) {
  Messages explained = messages;
  sort_results(explained);
  explained = spell_out_calls(explained);
  if (!is_system(explained[0])) explained.insert(explained.begin(), Message{"system"});
  std::string lesson = "You can call these tools:\n";
  for (const std::string& tool : tools) lesson += tool + "\n";
  lesson +=
      "\nTo call one, write this and then wait for its result:\n"
      "<tool_call>\n{\"name\": NAME, \"arguments\": OBJECT}\n</tool_call>";
  append_paragraph(explained[0].content, lesson);
  return explained;
}

void require_question_in_prompt(const Renderer& render) {
  const Messages question{{"user", "?"}};
  if (find_losses(question, render).faults != 0) fail_to_render(question[0]);
}

}  // namespace bitmill::text
