// What /metrics shows, in Prometheus' text format.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "engine/engine.h"

namespace bitmill::server {

class Histogram {
 public:
  void add(double seconds);
  [[nodiscard]] std::string text(std::string_view name, std::string_view help) const;

 private:
  static constexpr std::array kBounds{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,  0.25,
                                      0.5,   1.0,    2.5,   5.0,  10.0,  30.0, 60.0, 300.0};
  std::array<int64_t, kBounds.size()> within_{};
  int64_t count_ = 0;
  double sum_ = 0;
};

struct Metrics {
  std::map<std::pair<std::string_view, int>, int64_t> responses;  // by route, which is a literal, and status
  int64_t connections = 0;
  int64_t body_bytes = 0;
  int64_t held = 0;
  EngineStats engine;  // of all models together
  Histogram first_token;
  Histogram per_token;
  Histogram duration;

  /// For a change in one engine.
  void update(const EngineStats& before, const EngineStats& now);
  [[nodiscard]] std::string text() const;
};

}  // namespace bitmill::server
