// Anthropic's Messages API.
#pragma once

#include "server/dialects/dialect.h"

namespace bitmill::server::anthropic {

Reader read_message, count_tokens;
ErrorWriter error_json;

std::unique_ptr<Writer> make_writer(const Target& target);

}  // namespace bitmill::server::anthropic
