// `bitmill serve`: the OpenAI API over HTTP.
#include "apps/command.h"
#include "apps/model_options.h"
#include "apps/output.h"
#include "base/environment.h"
#include "base/strings.h"
#include "server/server.h"

namespace bitmill::cli {
namespace {

class Serve final : public Command {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    model_.declare_template(options);
    model_.declare_speculation(options);
    options.add("--host", server_.host, "The address to listen on; 0.0.0.0 lets other machines connect");
    options.add("--port", server_.port, "The port; 0 picks a free one", {0, 65535});
    options.add("--api-key", server_.api_key, "The bearer token that clients must send (default: $BITMILL_API_KEY)");
    options.add("--alias", server_.alias, "The model's name in responses (default: from MODEL)");
    options.add("--parallel", server_.parallel, "Sequences that run at once", {1, 1024});
    options.add("--max-queue", server_.max_queue, "Sequences that may wait; further requests get a 429", {0, 65536});
    options.add("--cache-tokens", server_.cache_tokens,
                "Tokens in the KV cache of all sequences (default: a context for each, if memory allows)", {0});
    options.add("--max-body", server_.max_body_mib, "The largest request, in MiB", {1, 128});
    options.add("--idle-timeout", server_.idle_seconds, "Seconds that a client may keep us waiting", {1, 86400});
    options.flag("--log-requests", server_.log_requests, "Write a line for each request: counts and times, no text");
  }

  void run() override {
    if (std::string key = environment({"BITMILL_API_KEY"}); !server_.api_key && !key.empty()) server_.api_key = key;
    if (server_.api_key) server_.api_key = std::string(trimmed(*server_.api_key));
    // An unset shell variable must not open the server to everyone.
    if (server_.api_key && server_.api_key->empty()) throw UsageError("the API key is empty");
    if (server_.host.empty()) throw UsageError("--host is empty");
    server_.log = note;
    server::serve(model_.model, model_.complete(), server_);
  }

 private:
  ModelArguments model_;
  server::ServerOptions server_;
};

}  // namespace

std::unique_ptr<Command> make_serve() { return std::make_unique<Serve>(); }

}  // namespace bitmill::cli
