#include "session/answer.h"

#include <fmt/core.h>

#include <random>

#include "text/unicode.h"

namespace bitmill {

std::string random_id() {
  thread_local std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}", source(), source(), source());
}

Answer::Answer(std::shared_ptr<const AnswerSetup> setup)
    : setup_(std::move(setup)),
      decoder_(setup_->tokenizer, setup_->decoding),
      echo_decoder_(setup_->tokenizer, {.starts_text = true}),
      parser_(setup_->format),
      usage_{.prompt_tokens = setup_->prompt_tokens} {
  if (!setup_->echo) return;
  reply_.content = setup_->echo->text;
  characters_ = unicode::count_characters(reply_.content);
  if (setup_->logprobs) echo_token({setup_->echo->first_token});
}

void Answer::push(const Drawn& drawn) {
  drawn.throw_if_failed();
  if (drawn.of_prompt) return echo_token({drawn.token, drawn.logprob, drawn.top});
  if (setup_->echo && setup_->echo->alone) {
    stop_ = StopReason::max_tokens;
    return;
  }
  count_token(drawn);
  const bool ends = drawn.finish == Finish::end_token;
  const bool last = drawn.finish != Finish::not_yet;
  // Those who score an echoed prompt find its end by counting back the tokens that they asked for.
  if (setup_->logprobs && (!ends || setup_->echo)) {
    held_.emplace_back(bytes_, ScoredToken{drawn.token, drawn.logprob, drawn.top, characters_});
  }
  std::string text = ends ? "" : decode(drawn.token);
  if (last) text += decoder_.finish();
  bytes_ += text.size();
  characters_ += unicode::count_characters(text);

  const size_t earlier_calls = reply_.calls.size();
  const size_t earlier_reasoning = reply_.reasoning.size();
  parser_.push(text, reply_);
  if (last || parser_.ended()) {
    parser_.finish(reply_, ends || parser_.ended() ? TextEnd::ended : TextEnd::cut_off);
    if (ends || parser_.ended()) {
      stop_ = parser_.has_called()           ? StopReason::tool_calls
              : parser_.stopped() != nullptr ? StopReason::stop_string
                                             : StopReason::end_token;
    } else {
      stop_ = drawn.finish == Finish::context_full ? StopReason::context_full : StopReason::max_tokens;
    }
  }
  for (size_t i = earlier_calls; i < reply_.calls.size(); ++i) reply_.calls[i].id = "call_" + random_id();
  if (reply_.reasoning.size() > earlier_reasoning) usage_.reasoning_tokens = usage_.generated_tokens;

  // A token is listed if it starts before the stop string.
  const bool all = stop_ && (parser_.stopped() == nullptr || setup_->echo);
  for (; !held_.empty() && (all || held_.front().first < parser_.settled()); held_.pop_front()) {
    scored_.push_back(std::move(held_.front().second));
  }
}

void Answer::echo_token(ScoredToken scored) {
  scored.offset = echoed_;
  echoed_ += unicode::count_characters(echo_decoder_.push(scored.token));
  scored_.push_back(std::move(scored));
}

void Answer::count_token(const Drawn& drawn) {
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (++usage_.generated_tokens == 1) {
    usage_.cached_tokens = drawn.cached_tokens;
    usage_.prompt_seconds = seconds;
  }
  usage_.decode_seconds = seconds - usage_.prompt_seconds;
}

/// A control token has no text, unless the parser is looking for it.
std::string Answer::decode(int32_t token) {
  const std::string_view piece = setup_->tokenizer.piece(token);
  const bool is_marker = !setup_->format.raw && setup_->tokenizer.is_control(token) && setup_->format.has_marker(piece);
  return is_marker ? decoder_.finish().append(piece) : decoder_.push(token);
}

}  // namespace bitmill
