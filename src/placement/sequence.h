// Programs that run one after another.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "ops/device.h"

namespace bitmill {

class ProgramSequence final : public Program {
 public:
  void add(std::unique_ptr<Program> program) { programs_.push_back(std::move(program)); }
  void run() override {
    for (const auto& program : programs_) program->run();
  }

 private:
  std::vector<std::unique_ptr<Program>> programs_;
};

}  // namespace bitmill
