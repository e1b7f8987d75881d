// Serves one model through the OpenAI API.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "bitmill/model.h"

namespace bitmill::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0: any that is free
  std::optional<std::string> api_key;
  std::string alias;         // the model's name in responses; empty: from MODEL
  int64_t parallel = 32;     // sequences that run at once
  int64_t max_queue = 256;   // and that may wait beside them
  int64_t cache_tokens = 0;  // as in `EngineOptions`
  int64_t max_body_mib = 16;
  int64_t idle_seconds = 75;  // longer than load balancers keep an idle connection, so that they close it first
  bool log_requests = false;
  std::function<void(std::string_view line)> log;  // called by several threads
};

/// Returns after SIGTERM or SIGINT, once the requests under way have their answers. Throws if the model cannot be
/// loaded or the device fails.
void serve(std::string_view model, const ModelOptions& model_options, const ServerOptions& options);

}  // namespace bitmill::server
