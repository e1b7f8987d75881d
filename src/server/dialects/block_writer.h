// For the dialects whose message is a list of blocks, each of which a stream opens, fills and closes.
#pragma once

#include <string>
#include <string_view>

#include "server/dialects/dialect.h"

namespace bitmill::server {

/// A whole response takes the same steps as a stream, and drops the events.
class BlockWriter : public Writer {
 public:
  std::string update(std::span<Answer> answers, size_t choice) final;
  std::string end(std::span<Answer> answers) final;
  std::string heartbeat() final;
  void collect(std::span<Answer> answers, size_t choice) final { update(answers, choice); }
  Pieces whole(std::span<Answer> answers) final;

 protected:
  enum class Block { none, reasoning, text };

  virtual void begin(const Usage& usage) = 0;
  virtual void open(Block block) = 0;
  virtual void extend(Block block, std::string_view more) = 0;
  virtual void close(Block block, std::string_view text, bool cut_off) = 0;
  virtual void add_call(const ToolCall& call) = 0;
  /// An event that says nothing, since some clients do not count a comment as a sign of life. It may precede `begin`.
  virtual void keep_alive() = 0;
  /// Returns the whole response.
  virtual std::string finish(const Answer& answer) = 0;

  /// `fields` is the inside of a JSON object, which gets the `type` too.
  void send(std::string_view type, std::string_view fields = {});
  std::string take_events() { return std::exchange(events_, {}); }

 private:
  void add(Block block, std::string_view more);
  void close_block(bool cut_off = false);

  bool begun_ = false;
  Block block_ = Block::none;
  std::string text_;  // of that block
  std::string events_;
};

}  // namespace bitmill::server
