// What the stand-in's device makes and its command buffers use.
#pragma once

#include <memory>

#include "metal/stand_in/compiler.h"
#include "metal/stand_in/objects.h"

namespace stand_in {

struct Storage {
  std::byte* data = nullptr;
  uint64_t bytes = 0;
  uint64_t gpu_address = 0;  // no host address
  bool owned = false;
};

class Buffer final : public Object {
 public:
  /// Without `data`, it allocates.
  Buffer(void* data, uint64_t bytes);
  ~Buffer() override;
  Reply receive(Message& message) override;

  /// Commands do not keep it alive.
  [[nodiscard]] std::weak_ptr<const Storage> storage() const { return storage_; }

 private:
  std::shared_ptr<const Storage> storage_;
};

struct Pipeline final : Object {
  Pipeline(Compiled initial, uint64_t threads) : function(std::move(initial)), most_threads(threads) {}
  Reply receive(Message& message) override;

  Compiled function;
  uint64_t most_threads;
};

Object* make_queue();

}  // namespace stand_in
