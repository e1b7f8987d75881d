// The two tables that make the program `bitmill serve` alone, on the CPU, and a device that fails when it is told to.
#include <atomic>
#include <csignal>

#include "apps/command.h"
#include "backends/cpu/cpu_device.h"
#include "backends/devices.h"
#include "base/error.h"
#include "ops/altered_device.h"

namespace bitmill {
namespace {

std::atomic<int> last_signal = 0;

/// After SIGUSR1 one step runs out of memory, and after SIGUSR2 the device is broken for good.
class FailingDevice final : public AlteredDevice {
 public:
  explicit FailingDevice(std::unique_ptr<Device> cpu)
      : AlteredDevice(*cpu, [inner = cpu.get()](const Op& op) { inner->run({&op, 1}, {}); }), cpu_(std::move(cpu)) {
    for (const int number : {SIGUSR1, SIGUSR2}) std::signal(number, [](int caught) { last_signal = caught; });
  }

  [[nodiscard]] bool is_asynchronous() const override { return true; }  // so that steps are queued ahead, as on a GPU
  void upload(void* to, const void* from, int64_t bytes) override {
    if (int once = SIGUSR1; last_signal.compare_exchange_strong(once, 0))
      fail(ErrorKind::out_of_memory, "no memory left");
    if (last_signal == SIGUSR2) fail(ErrorKind::device, "the device is broken");
    cpu_->upload(to, from, bytes);
  }

 private:
  std::unique_ptr<Device> cpu_;
};

}  // namespace

std::unique_ptr<Device> open_device(std::string_view name, int threads) {
  std::unique_ptr<Device> cpu = make_cpu_device({.threads = threads});
  return name == "failing" ? std::make_unique<FailingDevice>(std::move(cpu)) : std::move(cpu);
}

namespace cli {

std::unique_ptr<Command> make_serve();

std::span<const CommandEntry> command_table() {
  static const std::vector<CommandEntry> table = {{"serve", "Serve a model on the CPU", make_serve}};
  return table;
}

}  // namespace cli
}  // namespace bitmill
