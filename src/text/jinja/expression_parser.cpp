// From the loosest binding to the tightest: `if`, `or`, `and`, `not`, comparisons, arithmetic, filters, signs,
// postfixes.
#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/limits.h"
#include "text/jinja/strings.h"

namespace bitmill::jinja {
namespace {

constexpr std::array<std::array<std::string_view, 4>, 4> kArithmeticLevels{
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
constexpr std::array<std::string_view, 7> kRelations = {"==", "!=", "<", "<=", ">", ">=", "in"};

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser_.depth_ > kMaxSyntaxDepth) {
    fail_at(parser_.peek().line, fmt::format("nested more than {} levels deep", kMaxSyntaxDepth));
  }
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!sees(text)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
}

std::string ExpressionParser::expect_name() {
  if (peek().kind != Token::Kind::name) fail_expecting("a name");
  return next().text;
}

void ExpressionParser::fail_expecting(std::string_view what) const {
  const std::string found = peek().kind == Token::Kind::end ? peek().text : fmt::format("'{:.40}'", peek().text);
  fail_at(peek().line, fmt::format("expected {}, found {}", what, found));
}

void ExpressionParser::add(Node& parent, Node child) const {
  parent.height = std::max(parent.height, child.height + 1);
  if (parent.height > kMaxChainLength)
    fail_at(peek().line, fmt::format("a chain of more than {} operations", kMaxChainLength));
  parent.children.push_back(std::move(child));
}

Node ExpressionParser::literal(Value value) const {
  Node node = make(Kind::literal);
  node.value = std::move(value);
  return node;
}

void ExpressionParser::parse_items(std::string_view closer, const std::function<void()>& item) {
  while (!accept(closer)) {
    item();
    if (!accept(",")) return expect(closer);
  }
}

Node ExpressionParser::parse_tuple(bool allow_conditional) {
  const auto parse_item = [&] { return allow_conditional ? parse_expression() : parse_or(); };
  Node first = parse_item();
  if (!sees(",")) return first;
  Node tuple = make(Kind::tuple, {}, std::move(first));
  while (accept(",") && !sees(")") && !sees("}}") && !sees("%}")) add(tuple, parse_item());
  return tuple;
}

Node ExpressionParser::parse_expression() {
  const Nesting nesting(*this);
  Node node = parse_or();
  while (accept("if")) {
    Node condition = parse_or();
    Node otherwise = accept("else") ? parse_expression() : literal({});
    node = make(Kind::conditional, {}, std::move(condition), std::move(node), std::move(otherwise));
  }
  return node;
}

Node ExpressionParser::parse_or() {
  Node node = parse_and();
  while (accept("or")) node = make(Kind::disjunction, {}, std::move(node), parse_and());
  return node;
}

Node ExpressionParser::parse_and() {
  Node node = parse_not();
  while (accept("and")) node = make(Kind::conjunction, {}, std::move(node), parse_not());
  return node;
}

Node ExpressionParser::parse_not() {
  if (!accept("not")) return parse_comparison();
  const Nesting nesting(*this);
  return make(Kind::negation, {}, parse_not());
}

Node ExpressionParser::parse_comparison() {
  Node node = make(Kind::comparison, {}, parse_arithmetic(0));
  while (std::ranges::any_of(kRelations, [&](auto op) { return sees(op); }) || (sees("not") && sees("in", 1))) {
    std::string op = next().text;
    if (op == "not") op += " " + next().text;
    add(node, make(Kind::named, std::move(op), parse_arithmetic(0)));
  }
  return std::move(node.children.size() == 1 ? node.children[0] : node);
}

Node ExpressionParser::parse_arithmetic(size_t level) {
  if (level == kArithmeticLevels.size()) return parse_unary(/*with_filters=*/true);
  Node node = parse_arithmetic(level + 1);
  while (std::ranges::any_of(kArithmeticLevels[level], [&](auto op) { return sees(op); })) {
    std::string op = next().text;
    node = make(Kind::arithmetic, std::move(op), std::move(node), parse_arithmetic(level + 1));
  }
  return node;
}

Node ExpressionParser::parse_unary(bool with_filters) {
  Node node;
  if (sees("-") || sees("+")) {
    const Nesting nesting(*this);
    // (x - 0) * sign refuses anything but a number and, unlike 0 - x, turns 0.0 into -0.0.
    const Integer sign = next().text == "-" ? -1 : 1;
    node = make(Kind::arithmetic, "-", parse_unary(/*with_filters=*/false), literal(Value::count(0)));
    node = make(Kind::arithmetic, "*", std::move(node), literal(sign));
  } else {
    node = parse_postfix(parse_primary());
  }
  while (with_filters) {
    if (accept("|")) {
      node = parse_filter(std::move(node));
    } else if (accept("is")) {
      node = parse_test(std::move(node));
    } else {
      break;
    }
  }
  return node;
}

Node ExpressionParser::parse_primary() {
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal(Value::none());
  if (peek().kind == Token::Kind::name) return make(Kind::variable, next().text);
  if (peek().kind == Token::Kind::integer || peek().kind == Token::Kind::real) return parse_number();
  if (peek().kind == Token::Kind::string) {
    MarkedText text;
    while (peek().kind == Token::Kind::string) text.append(next().text);
    return literal(std::move(text));
  }
  Node node;
  if (accept("(")) {
    node = sees(")") ? make(Kind::tuple) : parse_tuple();
    expect(")");
  } else if (accept("[")) {
    node = make(Kind::list);
    parse_items("]", [&] { add(node, parse_expression()); });
  } else if (accept("{")) {
    node = make(Kind::dict);
    parse_items("}", [&] {
      add(node, parse_expression());
      expect(":");
      add(node, parse_expression());
    });
  } else {
    fail_expecting("an expression");
  }
  return node;
}

Node ExpressionParser::parse_number() {
  const Token& token = next();
  const std::string& text = token.text;
  if (token.kind == Token::Kind::real) {
    if (const std::optional<double> real = parse_real(text)) return literal(*real);
  } else if (uint64_t whole = 0; std::from_chars(text.data(), text.data() + text.size(), whole).ec == std::errc()) {
    return literal(Integer{whole});
  }
  fail_at(token.line, fmt::format("the number {:.40} is too large", text));
}

Node ExpressionParser::parse_postfix(Node node) {
  while (true) {
    if (sees("(")) {
      node = parse_arguments(make(Kind::call, {}, std::move(node)));
    } else if (accept("[")) {
      node = parse_subscript(std::move(node));
    } else if (!accept(".")) {
      return node;
    } else if (peek().kind == Token::Kind::integer) {
      node = make(Kind::item, {}, std::move(node), parse_number());
    } else {
      node = make(Kind::attribute, {}, std::move(node));
      node.value = MarkedText(expect_name());
    }
  }
}

Node ExpressionParser::parse_subscript(Node object) {
  const auto bound = [&] { return sees(":") || sees("]") ? literal(Value::none()) : parse_expression(); };
  Node node = make(Kind::item, {}, std::move(object), bound());
  if (accept(":")) {
    node.kind = Kind::slice;
    add(node, bound());
    add(node, accept(":") ? bound() : literal(Value::none()));
  }
  expect("]");
  return node;
}

Node ExpressionParser::parse_filter(Node operand) {
  Node filter = make(Kind::filter, expect_name(), std::move(operand));
  return sees("(") ? parse_arguments(std::move(filter)) : std::move(filter);
}

Node ExpressionParser::parse_test(Node operand) {
  const bool negated = accept("not");
  Node test = make(Kind::test, expect_name(), std::move(operand));
  // One argument needs no brackets: `x is divisibleby 3`.
  const bool starts_value = peek().kind != Token::Kind::symbol || sees("[") || sees("{");
  if (sees("(")) {
    test = parse_arguments(std::move(test));
  } else if (starts_value && !sees("else") && !sees("or") && !sees("and")) {
    add(test, parse_postfix(parse_primary()));
  }
  return negated ? make(Kind::negation, {}, std::move(test)) : std::move(test);
}

Node ExpressionParser::parse_arguments(Node call) {
  expect("(");
  parse_items(")", [&] {
    const bool named = peek().kind == Token::Kind::name && sees("=", 1);
    if (!named && !sees("*") && !sees("**")) return add(call, parse_expression());
    std::string name = next().text;
    if (named) next();
    add(call, make(named ? Kind::named : Kind::spread, std::move(name), parse_expression()));
  });
  return call;
}

}  // namespace bitmill::jinja
