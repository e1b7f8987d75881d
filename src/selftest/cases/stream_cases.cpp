// The ops on several residual streams.
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

constexpr DType kF32 = DType::f32;

void run_streams(Rig& rig, int64_t rows, int64_t streams, int64_t width) {
  const auto all = [&](float mean = 0) { return rig.normal(kF32, rows, streams * width, 1, mean); };
  const auto check = [&](const char* name, const auto& op) {
    rig.run(op);
    rig.expect(name, op.y, kF32Tolerance);
  };
  const RmsScale norm = rig.rms_scale(streams * width);
  const Tensor own = rig.writable(all());
  const Tensor one = rig.normal(kF32, rows, width);
  const Tensor gates = rig.normal(kF32, rows, streams, 2);
  check("norm", NormStreams{all(), rig.output(kF32, rows, streams * width), norm, streams});
  check("norm in place", NormStreams{own, own, norm, streams});
  check("mix", MixStreams{all(), all(), rig.output(kF32, rows, width)});
  check("write", WriteStreams{one, gates, rig.output(kF32, rows, streams * width)});
  check("add", WriteStreams{one, gates, own, 2, true});
  // Near zero the root would magnify the rounding of the sum.
  for (const float mean : {-1.0F, 1.0F})
    check("match", MatchStreams{all(2), all(mean), rig.output(kF32, rows, streams)});
}

}  // namespace

void add_stream_cases(std::vector<Case>& cases) {
  const auto add = [&](int64_t rows, int64_t streams, int64_t width, Placement placement) {
    cases.push_back({fmt::format("streams/m{}/s{}/d{}/", rows, streams, width) + tag(placement),
                     cost_of(16 * kWorkPerValue * rows * streams * width), [=](Rig& rig) {
                       rig.place(placement);
                       run_streams(rig, rows, streams, width);
                     }});
  };
  add(5, 3, 38, Placement::strided);
  add(2, 2, 200, Placement::misaligned);
  add(1, 4, 2560, Placement::plain);
  add(70, 4, 4096, Placement::plain);
}

}  // namespace bitmill::selftest
