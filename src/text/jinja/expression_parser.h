// Parses Jinja's expressions by recursive descent. The parser of statements builds on it.
#pragma once

#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace bitmill::jinja {

class ExpressionParser {
 protected:
  using Kind = Node::Kind;

  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  [[nodiscard]] const Token& peek(size_t ahead = 0) const;
  const Token& next();
  /// Whether the token is this word or symbol.
  [[nodiscard]] bool sees(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string expect_name();
  [[noreturn]] void fail_expecting(std::string_view what) const;

  template <class... Children>
  Node make(Kind kind, std::string name = {}, Children... children) const {
    Node node{.kind = kind, .line = peek().line, .name = std::move(name)};
    (add(node, std::move(children)), ...);
    return node;
  }
  void add(Node& parent, Node child) const;
  [[nodiscard]] Node literal(Value value) const;

  /// Counts one level of recursion for as long as it lives.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --parser_.depth_; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;

   private:
    ExpressionParser& parser_;
  };

  /// Calls `item` for each entry of a comma-separated list, and steps over `closer`.
  void parse_items(std::string_view closer, const std::function<void()>& item);
  /// One expression, or several that commas make a tuple.
  Node parse_tuple(bool allow_conditional = true);
  Node parse_expression();
  /// From after the bar.
  Node parse_filter(Node operand);

 private:
  Node parse_or();
  Node parse_and();
  Node parse_not();
  Node parse_comparison();
  Node parse_arithmetic(size_t level);
  Node parse_unary(bool with_filters);
  Node parse_primary();
  Node parse_number();
  Node parse_postfix(Node node);
  Node parse_subscript(Node object);
  Node parse_test(Node operand);
  Node parse_arguments(Node call);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace bitmill::jinja
