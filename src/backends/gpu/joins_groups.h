// What a runtime derives from as well if its GPU can sum with others.
#pragma once

#include <memory>
#include <string>

#include "ops/card.h"
#include "ops/marker.h"

namespace bitmill::gpu {

/// The methods are as `Card` has them.
class JoinsGroups : public HasMarkers {
 public:
  virtual std::string new_group() = 0;
  virtual std::unique_ptr<Communicator> join_group(const GroupPlace& place) = 0;
};

}  // namespace bitmill::gpu
