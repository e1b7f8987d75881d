// Usage: grammar_bench TOKENIZER ANSWERS < CASES
// Compiles constraints, and writes random replies under them, with no model. Each line of input is a JSON object with
// `json_schema`, `regex` or `grammar`, or with the `parameters` of a required tool and the `template` that decides its
// syntax. Each line of output has the processor time of compiling and of a token's mask, and the replies that ended.
#include <algorithm>
#include <bit>
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/error.h"
#include "grammar/compiler.h"
#include "io/checkpoint.h"
#include "text/exact_json.h"
#include "text/reply/parser.h"

namespace bitmill {
namespace {

constexpr int kMaxTokens = 1000;

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

class Walker {
 public:
  explicit Walker(const Tokenizer& tokenizer)
      : tokenizer_(tokenizer), compiler_(tokenizer), mask_((tokenizer.vocab_size() + 31) / 32) {
    for (int32_t id = 0; id < tokenizer.vocab_size(); ++id) {
      for (const std::string_view closer : {"\"", "]", "}", ",", "<|\"|>", "\n</parameter>\n", "</function>"}) {
        if (tokenizer.piece(id) == closer) closers_.push_back(id);
      }
    }
    std::ranges::copy(tokenizer.end_tokens(), std::back_inserter(closers_));
  }

  Json run(const OrderedJson& request, int answers) {
    using Kind = OutputConstraint::Kind;
    OutputConstraint constraint;
    ReplyFormat format{.raw = true};
    if (request.contains("json_schema")) constraint = {Kind::json_schema, json_text(request["json_schema"])};
    if (request.contains("regex")) constraint = {Kind::regex, request["regex"].get<std::string>()};
    if (request.contains("grammar")) constraint = {Kind::gbnf, request["grammar"].get<std::string>()};
    if (request.contains("parameters")) {
      constraint = {.call_required = true, .required_tool = "f"};
      format = {.calls = call_form_of(request.at("template").get<std::string>()),
                .tools = {make_tool("f", request["parameters"])}};
      format.tools[0].strict = true;
    }
    const double start = processor_seconds();
    const Grammar grammar = compiler_.compile(constraint, format, tokenizer_.end_tokens());
    Json result = {{"compile_s", processor_seconds() - start}, {"replies", Json::array()}};
    if (!grammar.start()) fail(ErrorKind::invalid_argument, "the line has no constraint");
    mask_seconds_ = slowest_ = masks_ = 0;
    for (int i = 0; i < answers; ++i) {
      const std::optional<Reply> reply = write(*grammar.start(), format);
      if (reply) result["replies"].push_back(reply->calls.size() == 1 ? reply->calls[0].arguments : reply->content);
    }
    result["mask_us"] = mask_seconds_ * 1e6 / std::max(masks_, 1.0);
    result["slowest_mask_us"] = slowest_ * 1e6;
    return result;
  }

 private:
  std::optional<Reply> write(TokenConstraint& constraint, const ReplyFormat& format) {
    StreamDecoder decoder(tokenizer_, {.show_control = true});
    ReplyParser parser(format);
    Reply reply;
    for (int step = 0; step < kMaxTokens; ++step) {
      std::ranges::fill(mask_, ~0U);
      const double start = processor_seconds();
      constraint.fill_mask(mask_);
      const double seconds = processor_seconds() - start;
      mask_seconds_ += seconds;
      slowest_ = std::max(slowest_, seconds);
      ++masks_;
      const int32_t token = draw();
      if (std::ranges::count(tokenizer_.end_tokens(), token) > 0) {
        parser.push(decoder.finish(), reply);
        parser.finish(reply, TextEnd::ended);
        return reply;
      }
      constraint.accept(token);
      parser.push(decoder.push(token), reply);
    }
    return std::nullopt;
  }

  /// Tokens that close something are favoured, or no string would ever end.
  int32_t draw() {
    std::ranges::shuffle(closers_, random_);
    const auto closer =
        std::ranges::find_if(closers_, [&](int32_t id) { return (mask_[id / 32] >> id % 32 & 1) != 0; });
    if (closer != closers_.end() && random_() % 3 == 0) return *closer;
    int allowed = 0;
    for (const uint32_t word : mask_) allowed += std::popcount(word);
    if (allowed == 0) fail(ErrorKind::unsupported, "the grammar has led to a dead end");
    int rank = static_cast<int>(random_() % allowed);
    int32_t word = 0;
    for (; rank >= std::popcount(mask_[word]); ++word) rank -= std::popcount(mask_[word]);
    uint32_t bits = mask_[word];
    for (; rank > 0; --rank) bits &= bits - 1;
    return word * 32 + std::countr_zero(bits);
  }

  Tokenizer tokenizer_;
  GrammarCompiler compiler_;
  std::vector<uint32_t> mask_;
  std::vector<int32_t> closers_;
  std::mt19937 random_{1};
  double mask_seconds_ = 0;
  double slowest_ = 0;
  double masks_ = 0;
};

}  // namespace
}  // namespace bitmill

int main(int argc, char** argv) {
  using namespace bitmill;
  if (argc != 3) {
    std::cerr << "usage: grammar_bench TOKENIZER ANSWERS < CASES\n";
    return 2;
  }
  Walker walker{Tokenizer(Checkpoint(argv[1]))};
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << walker.run(parse_exact_json(line, "the line"), std::stoi(argv[2])) << '\n';
    } catch (const Error& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
}
