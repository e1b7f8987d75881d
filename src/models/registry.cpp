// The registry: a row for each file in families/, which exports the one function FILE_families.
#include "models/family.h"

#define BITMILL_FAMILY_FILES(ROW) \
  ROW(llama)                      \
  ROW(smollm3)                    \
  ROW(ministral3)                 \
  ROW(dflash)                     \
  ROW(qwen)                       \
  ROW(qwen3_5)                    \
  ROW(qwen4)                      \
  ROW(deepseek)                   \
  ROW(gemma3)                     \
  ROW(gemma4)                     \
  ROW(phi3)                       \
  ROW(gpt_oss)                    \
  ROW(nemotron_h)                 \
  ROW(lfm2)                       \
  ROW(laguna)                     \
  ROW(muse_glimmer)               \
  ROW(gpt2)                       \
  ROW(clip)                       \
  ROW(whisper)                    \
  ROW(bert)

namespace bitmill {

#define BITMILL_DECLARE(file) std::vector<Family> file##_families();
BITMILL_FAMILY_FILES(BITMILL_DECLARE)

const std::vector<Family>& all_families() {
  static const std::vector<Family> all = [] {
    std::vector<Family> list;
#define BITMILL_APPEND(file) \
  for (const Family& family : file##_families()) list.push_back(family.completed());
    BITMILL_FAMILY_FILES(BITMILL_APPEND)
    return list;
  }();
  return all;
}

}  // namespace bitmill
