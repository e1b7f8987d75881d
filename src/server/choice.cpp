#include "server/choice.h"

#include <algorithm>

#include "text/unicode.h"

namespace bitmill::server {

Choice::Choice(const Tokenizer& tokenizer, const OutputOptions& options, std::string echo)
    : tokenizer_(&tokenizer),
      options_(&options),
      decoder_(tokenizer, {.starts_text = options.chat}),
      stops_(options.stops),
      parser_(options.format),
      output_{.reply = {.content = std::move(echo)}} {}

void Choice::push(const Drawn& drawn) {
  // A control token has no text, but clients still name it as a stop string.
  const bool ends =
      drawn.finish == Finish::end_token ||
      (tokenizer_->is_control(drawn.token) && std::ranges::count(options_->stops, tokenizer_->piece(drawn.token)) > 0);
  const bool last = ends || drawn.finish != Finish::not_yet;
  if (options_->logprobs && !ends) held_.push_back({drawn, decoded_});
  std::string text = ends ? "" : decode(drawn);
  if (last) text += decoder_.finish();
  decoded_ += unicode::count_characters(text);

  text = stops_.push(text);
  if (last) text += stops_.finish();
  released_ += unicode::count_characters(text);
  release_logprobs(last && stops_.matched() == nullptr);

  if (options_->chat) {
    parser_.push(text, output_.reply);
  } else {
    output_.reply.content += text;
  }
  const bool stopped = ends || stops_.matched() != nullptr || parser_.ended();
  if (!stopped && !last) return;
  parser_.finish(output_.reply, stopped ? TextEnd::ended : TextEnd::cut_off);
  finish_reason_ = !stopped ? "length" : parser_.has_called() ? "tool_calls" : "stop";
}

std::string Choice::decode(const Drawn& drawn) {
  const std::string_view piece = tokenizer_->piece(drawn.token);
  const bool is_marker = options_->chat && tokenizer_->is_control(drawn.token) && options_->format.has_marker(piece);
  return is_marker ? decoder_.finish().append(piece) : decoder_.push(drawn.token);
}

/// A token is listed if it starts before the stop string.
void Choice::release_logprobs(bool all) {
  for (; !held_.empty() && (all || held_.front().offset < released_); held_.pop_front()) {
    const auto& [drawn, offset] = held_.front();
    options_->chat ? output_.logprobs.add_to_chat(drawn, *tokenizer_)
                   : output_.logprobs.add_to_completion(drawn, *tokenizer_, offset);
  }
}

}  // namespace bitmill::server
