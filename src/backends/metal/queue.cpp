#include "backends/metal/queue.h"

#include <utility>

#include "base/error.h"

namespace bitmill::metal {

Queue::Queue(Id device) : queue_(methods().new_queue(device)) {
  if (!queue_) fail(ErrorKind::device, "Metal cannot make a command queue");
}

Queue::~Queue() { drain(); }

void Queue::encode(const Method<Id()>& new_encoder, const std::function<void(Id)>& body) {
  if (!open_.commands) {
    Id commands = methods().command_buffer(queue_.get());
    if (commands == nullptr) fail(ErrorKind::device, "Metal cannot make a command buffer");
    open_.commands.reset(methods().retain(commands));
  }
  Id encoder = new_encoder(open_.commands.get());
  if (encoder == nullptr) fail(ErrorKind::device, "Metal cannot make a command encoder");
  body(encoder);
  methods().end_encoding(encoder);
}

void Queue::run(std::shared_ptr<const Chain> chain) {
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  if (open_.has_chain) commit();
  encode(methods().compute_encoder, [&](Id encoder) { chain->encode(encoder); });
  open_.in_use.push_back(std::move(chain));
  open_.has_chain = true;
}

void Queue::copy(SharedRegion from, UInteger from_offset, SharedRegion to, UInteger to_offset, UInteger bytes) {
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  encode(methods().blit_encoder, [&](Id encoder) {
    methods().copy(encoder, from->buffer.get(), from_offset, to->buffer.get(), to_offset, bytes);
  });
  open_.in_use.push_back(std::move(from));
  open_.in_use.push_back(std::move(to));
}

void Queue::fill_zero(SharedRegion to, UInteger offset, UInteger bytes) {
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  encode(methods().blit_encoder, [&](Id encoder) { methods().fill(encoder, to->buffer.get(), {offset, bytes}, 0); });
  open_.in_use.push_back(std::move(to));
}

void Queue::commit() {
  if (open_.commands) {
    methods().commit(open_.commands.get());
    committed_.push_back(std::exchange(open_, {}));
  }
  retire(0);
}

void Queue::retire(Ticket ticket) {
  for (; !committed_.empty(); committed_.pop_front(), ++retired_) {
    Id commands = committed_.front().commands.get();
    if (retired_ < ticket) methods().wait(commands);
    const UInteger status = methods().status(commands);
    if (status != kStatusCompleted && status != kStatusError) return;
    if (status == kStatusError && failure_.empty())
      failure_ = "the GPU failed: " + text_of_error(methods().error(commands));
  }
}

Queue::Ticket Queue::submit() {
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  commit();
  return retired_ + std::ssize(committed_);
}

void Queue::wait(Ticket ticket) {
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  retire(ticket);
  if (!failure_.empty()) fail(ErrorKind::device, "metal: {}", std::exchange(failure_, {}));
}

void Queue::drain() {
  const Ticket ticket = submit();
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  retire(ticket);
}

bool Queue::is_idle() {
  const Pool pool;
  const std::scoped_lock lock(mutex_);
  retire(0);
  return !open_.commands && committed_.empty();
}

}  // namespace bitmill::metal
