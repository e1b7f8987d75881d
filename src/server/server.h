// Serves models through the APIs of OpenAI, Anthropic and Ollama.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/model.h"

namespace bitmill::server {

constexpr int64_t kMaxParallel = 1024;

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0: any that is free
  std::vector<std::string> api_keys;
  std::vector<std::string> cors_origins;   // of the pages that may use it; "*" is any
  std::vector<std::string> allowed_hosts;  // beside the names that no page can point at this machine
  std::string alias;                       // the model's name in responses; empty: from MODEL
  int64_t parallel = 0;                    // sequences that run at once; 0: from the memory
  int64_t max_queue = 256;                 // and that may wait beside them
  int64_t cache_tokens = 0;                // as in `EngineOptions`
  int64_t max_loaded = 0;                  // models; 0: as many as fit
  int64_t max_body_mib = 16;
  int64_t idle_seconds = 75;  // longer than load balancers keep an idle connection, so that they close it first
  bool log_requests = false;
  std::function<void(std::string_view line)> log;  // called by several threads
};

/// Returns after SIGTERM or SIGINT, once the requests under way have their answers. Throws if a model is bad,
/// the first cannot be loaded, or the device fails.
void serve(const std::vector<std::string>& models, const ModelOptions& model_options, const ServerOptions& options);

}  // namespace bitmill::server
