#include "server/dialects/block_writer.h"

#include <fmt/core.h>

namespace bitmill::server {

std::string BlockWriter::update(std::span<Answer> answers, size_t choice) {
  if (!std::exchange(begun_, true)) begin(answers[choice].usage());
  const Reply part = answers[choice].take();
  add(Block::reasoning, part.reasoning);
  add(Block::text, part.content);
  for (const ToolCall& call : part.calls) {
    close_block();
    add_call(call);
  }
  return take_events();
}

std::string BlockWriter::end(std::span<Answer> answers) {
  close_block(is_cut_off(answers[0]));
  finish(answers[0]);
  return take_events();
}

std::string BlockWriter::heartbeat() {
  keep_alive();
  return take_events();
}

Pieces BlockWriter::whole(std::span<Answer> answers) {
  close_block(is_cut_off(answers[0]));
  return finish(answers[0]);
}

void BlockWriter::send(std::string_view type, std::string_view fields) {
  events_ += fmt::format("event: {0}\ndata: {{\"type\":\"{0}\"{1}{2}}}\n\n", type, fields.empty() ? "" : ",", fields);
}

void BlockWriter::add(Block block, std::string_view more) {
  if (more.empty()) return;
  if (block_ != block) {
    close_block();
    open(block_ = block);
  }
  text_ += more;
  extend(block, more);
}

void BlockWriter::close_block(bool cut_off) {
  if (block_ != Block::none) close(std::exchange(block_, Block::none), std::exchange(text_, {}), cut_off);
}

}  // namespace bitmill::server
