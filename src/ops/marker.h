// How the host learns, without waiting, how far a card has come in its queued work.
#pragma once

#include <memory>

namespace bitmill {

/// A place in the device's own stream. It must not outlive the device.
class Marker {
 public:
  virtual ~Marker() = default;
  /// Moves it behind the work that is queued so far.
  virtual void set() = 0;
  /// Throws if the card has faulted.
  virtual bool is_reached() = 0;
};

/// What a device derives from as well if its work may be unfinished when a call returns.
class HasMarkers {
 public:
  virtual ~HasMarkers() = default;
  /// Null if it turns out to need none.
  virtual std::unique_ptr<Marker> new_marker() = 0;
};

}  // namespace bitmill
