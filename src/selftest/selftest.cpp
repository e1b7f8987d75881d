#include "selftest/selftest.h"

#include <algorithm>
#include <chrono>
#include <mutex>

#include "backends/ref/ref_device.h"
#include "base/parallel.h"
#include "selftest/cases/cases.h"

namespace bitmill::selftest {
namespace {

bool matches(std::string_view name, std::string_view filter) {
  const size_t comma = filter.find(',');
  return name.find(filter.substr(0, comma)) != std::string_view::npos &&
         (comma == std::string_view::npos || matches(name, filter.substr(comma + 1)));
}

std::vector<Case> selected(std::vector<Case> cases, Cost largest, const std::string& filter) {
  std::erase_if(cases, [&](const Case& test) { return test.cost > largest || !matches(test.name, filter); });
  return cases;
}

/// A case keeps its data when others are added or left out.
uint64_t seed_of(const Case& test, uint64_t seed) {
  for (const char letter : test.name) seed = Random(seed + static_cast<uint8_t>(letter)).bits();
  return seed;
}

std::vector<Observation> observe(Device& device, Rig::Role role, const Case& test, uint64_t seed) {
  Rig rig(device, role, seed_of(test, seed));
  try {
    test.body(rig);
    return rig.finish();
  } catch (...) {
    // Queued work must end before its operands do, and its fault must not be left for the next case.
    device.synchronize({});
    throw;
  }
}

void judge(Device& device, const Case& test, uint64_t seed, Outcome& outcome) {
  const std::vector<Observation> got = observe(device, Rig::Role::tested, test, seed);
  const std::vector<Observation> expected = observe(*make_ref_device(), Rig::Role::reference, test, seed);
  invariant(!got.empty() && got.size() == expected.size(), "a case records the same results on every device");
  for (size_t i = 0; i < got.size() && outcome.verdict == Verdict::passed; ++i) {
    const Comparison comparison = compare(got[i], expected[i]);
    if (!comparison.failure.empty()) {
      outcome.verdict = Verdict::failed;
      outcome.message = comparison.failure;
    } else if (comparison.error * outcome.tolerance < outcome.error * got[i].tolerance || got[i].tolerance == 0) {
      continue;
    }
    outcome.error = comparison.error;
    outcome.tolerance = got[i].tolerance;
  }
}

}  // namespace

std::vector<Case> find_cases(Cost largest, const std::string& filter) {
  std::vector<Case> cases;
  for (const auto add :
       {add_embed_cases, add_matmul_cases, add_low_rank_cases, add_row_cases, add_column_cases, add_attention_cases,
        add_latent_cases, add_sparse_cases, add_stream_cases, add_delta_cases, add_mamba_cases, add_invariance_cases,
        add_sample_cases, add_logit_cases, add_speculation_cases, add_chain_cases}) {
    add(cases);
  }
  return selected(std::move(cases), largest, filter);
}

std::span<const Generator> generators() {
  static constexpr std::array kAll{Generator{"matmul", draw_matmul_case},       Generator{"experts", draw_experts_case},
                                   Generator{"embed", draw_embed_case},         Generator{"rows", draw_row_case},
                                   Generator{"attention", draw_attention_case}, Generator{"delta_net", draw_delta_case},
                                   Generator{"mamba", draw_mamba_case}};
  return kAll;
}

std::vector<Case> draw_cases(int64_t count, uint64_t seed, Cost largest, const std::string& filter) {
  Random random(seed);
  Chooser choose([&](int64_t end) { return random.below(end); });
  std::vector<Case> cases;
  for (int64_t i = 0; i < count; ++i) cases.push_back(generators()[i % generators().size()].draw(choose));
  return selected(std::move(cases), largest, filter);
}

Outcome run_case(Device& device, const Case& test, const RunOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  Outcome outcome{.name = test.name};
  try {
    if (options.compare) {
      judge(device, test, options.seed, outcome);
    } else {
      observe(device, Rig::Role::dry, test, options.seed);
    }
  } catch (const Skip& skip) {
    outcome.verdict = Verdict::skipped;
    outcome.message = skip.reason;
  } catch (const std::exception& error) {
    outcome.verdict = Verdict::failed;
    outcome.message = error.what();
  }
  outcome.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return outcome;
}

std::vector<Outcome> run_cases(Device& device, std::span<const Case> cases, const RunOptions& options) {
  std::vector<Outcome> outcomes(cases.size());
  std::mutex mutex;
  for (const bool exclusive : {false, true}) {
    const auto run = [&](int64_t i) {
      if (cases[i].exclusive != exclusive) return;
      outcomes[i] = run_case(device, cases[i], options);
      const std::scoped_lock lock(mutex);
      if (options.on_done) options.on_done(outcomes[i]);
    };
    parallel_for(std::ssize(cases), run, exclusive ? 1 : options.threads);
  }
  return outcomes;
}

}  // namespace bitmill::selftest
