// Loads a network's weights where a placement says.
#pragma once

#include "placement/placement.h"

namespace bitmill {

/// Experts whose memory the system refuses to pin stay in the file, and `placement` then says so.
void load_placed(Network& network, const Checkpoint& checkpoint, Device& card, Device& cpu, Placement& placement,
                 LoadOptions options);

}  // namespace bitmill
