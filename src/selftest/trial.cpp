#include "selftest/trial.h"

#include "base/error.h"
#include "selftest/selftest.h"

namespace bitmill::selftest {

void require_trial(Device& device) {
  for (const char* filter :
       {"matmul/mlx-4-g64-bf16/m1/", "matmul/Q6_K/m1/", "matmul/IQ4_XS/m1/", "attention/decode/,/at600/",
        "sample/all/m1/", "chain/model/s3/m1/,/experts/", "chain/model/s1/m35/"}) {
    const std::vector<Case> cases = find_cases(Cost::tiny, filter);
    invariant(!cases.empty(), "each filter of the trial names a case");
    const Outcome outcome = run_case(device, cases.front());
    if (outcome.verdict != Verdict::passed)
      fail(ErrorKind::device, "it failed the case {}: {}", outcome.name, outcome.message);
  }
}

}  // namespace bitmill::selftest
