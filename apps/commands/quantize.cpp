// `bitmill quantize`: writes a float model as a quantized GGUF file or MLX folder.
#include "apps/command.h"
#include "apps/open_checkpoint.h"
#include "apps/terminal.h"
#include "base/error.h"
#include "base/printable.h"
#include "convert/convert.h"
#include "models/weight_store.h"

namespace bitmill::cli {
namespace {

class Quantize final : public Command {
 public:
  void declare(Options& options) override {
    add_model_argument(options, model_);
    options.add("OUT", output_, "The GGUF file to write, or for MLX a new folder").required = true;
    options.add("--format", format_, "A GGUF mix such as Q4_K_M, Q6_K or Q8_0, or mlx-2, -3, -4, -5, -6 or -8")
        .required = true;
    options.add("--group", group_, "For MLX, the weights that share a scale: 32, 64 (the default) or 128");
    options.add("--imatrix", imatrix_, "For GGUF, an importance matrix from `imatrix` or llama-imatrix").once();
    options.add("-t,--threads", threads_, "CPU threads (default: all cores)", {0, 1024});
  }

  void run() override {
    convert::Job job{.output = output_, .target = convert::parse_target(format_, group_), .threads = threads_};
    if (imatrix_ && job.target.mix == nullptr) fail(ErrorKind::invalid_argument, "only GGUF formats take --imatrix");
    if (imatrix_) job.importance = read_imatrix(*imatrix_);
    const auto screen = [&](const Checkpoint& outline) { convert::require_convertible(outline, job.target); };
    const Checkpoint checkpoint = open_checkpoint(model_, /*weights=*/true, screen);
    const CtrlC ctrl_c;  // unwinding removes a temporary file that has a name
    ProgressBar bar("quantizing");
    job.progress = [&](int64_t done, int64_t total) {
      if (CtrlC::pressed()) throw std::runtime_error("interrupted");
      bar.update(done, total, fmt::format("{} of {} million weights", done / 1'000'000, total / 1'000'000));
    };
    // Held back, so that a failure is one line.
    std::vector<std::string> notes;
    job.note = [&](std::string_view text) { notes.push_back("note: " + printable(text)); };
    const convert::Summary summary = convert::write_quantized(checkpoint, job);
    bar.clear();

    for (const std::string& line : notes) note(line);
    std::string formats;
    for (const auto& [name, count] : summary.tensors)
      formats += fmt::format("{}{} {}", formats.empty() ? "" : ", ", count, name);
    const double bits =
        8.0 * static_cast<double>(summary.bytes) / static_cast<double>(std::max<int64_t>(summary.weights, 1));
    note(fmt::format("wrote {}: {}, {:.2f} bits a weight; tensors: {}", printable(output_), memory_text(summary.bytes),
                     bits, formats));
  }

 private:
  std::string model_;
  std::string output_;
  std::string format_;
  std::optional<std::string> imatrix_;
  std::optional<int> group_;
  int threads_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_quantize() { return std::make_unique<Quantize>(); }

}  // namespace bitmill::cli
