// Parses Jinja's statements. Tags that are only shorthand become simpler nodes: a macro is an assignment of a function,
// and a filter block is the output of a filtered capture.

#include "text/jinja/builtins.h"
#include "text/jinja/expression_parser.h"

namespace bitmill::jinja {
namespace {

class Parser : ExpressionParser {
 public:
  explicit Parser(std::string_view source) : ExpressionParser(lex(source)) {}

  Node run() {
    Node block = parse_block();
    if (accept("{%")) fail_expecting("the start of a statement");
    return block;
  }

 private:
  /// Up to a tag that ends or continues the enclosing statement.
  Node parse_block() {
    const Nesting nesting(*this);
    Node block = make(Kind::block);
    while (peek().kind != Token::Kind::end) {
      if (peek().kind == Token::Kind::text) {
        add(block, make(Kind::output, {}, literal(MarkedText(next().text))));
      } else if (accept("{{")) {
        add(block, make(Kind::output, {}, parse_tuple()));
        expect("}}");
      } else if (peek(1).text.starts_with("end") || sees("else", 1) || sees("elif", 1)) {
        break;
      } else {
        expect("{%");
        add(block, parse_statement());
        expect("%}");
      }
    }
    return block;
  }

  /// From the end of one tag to the word of the next.
  Node parse_body() {
    accept(":");
    expect("%}");
    Node block = parse_block();
    accept("{%");
    return block;
  }

  Node parse_body_until(std::string_view end) {
    Node block = parse_body();
    expect(end);
    return block;
  }

  /// The body of a macro or a capture, which `break` and `continue` cannot leave.
  Node parse_closed_body(Kind kind, std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Node node = make(kind, {}, parse_body_until(end));
    in_loop_ = was_in_loop;
    return node;
  }

  Node parse_statement() {
    const int line = peek().line;
    std::string tag = expect_name();
    if (tag == "if") return parse_if();
    if (tag == "for") return parse_for();
    if (tag == "set") return parse_set();
    if (tag == "with") return parse_with();
    if (tag == "call") return parse_call();
    if (tag == "filter") return make(Kind::output, {}, parse_capture(/*filtered=*/true, "endfilter"));
    if (tag == "generation") return make(Kind::scope, {}, parse_body_until("endgeneration"));
    if (tag == "macro") {
      Node name = make(Kind::variable, expect_name());
      return make(Kind::assign, {}, std::move(name), parse_macro(parse_parameters(), "endmacro"));
    }
    if (tag != "break" && tag != "continue") {
      fail_at(line, fmt::format("the tag '{}' is not supported", tag), ErrorKind::unsupported);
    }
    if (!in_loop_) fail_at(line, fmt::format("'{}' is outside a loop", tag));
    return make(Kind::jump, std::move(tag));
  }

  Node parse_if() {
    Node branch = make(Kind::branch);
    do {
      add(branch, parse_tuple(/*allow_conditional=*/false));
      add(branch, parse_body());
    } while (accept("elif"));
    add(branch, accept("else") ? parse_body() : make(Kind::block));
    expect("endif");
    return branch;
  }

  Node parse_for() {
    Node loop = make(Kind::loop, {}, parse_targets());
    expect("in");
    add(loop, parse_tuple(/*allow_conditional=*/false));
    add(loop, accept("if") ? parse_expression() : literal(true));
    if (sees("recursive")) fail_at(peek().line, "recursive loops are not supported", ErrorKind::unsupported);
    const bool was_in_loop = std::exchange(in_loop_, true);
    add(loop, parse_body());
    in_loop_ = was_in_loop;
    add(loop, accept("else") ? parse_body() : make(Kind::block));
    expect("endfor");
    return loop;
  }

  Node parse_target() {
    const Nesting nesting(*this);
    if (accept("(")) {
      Node targets = parse_targets();
      expect(")");
      return targets;
    }
    Node variable = make(Kind::variable, expect_name());
    if (!accept(".")) return variable;
    return make(Kind::attribute, expect_name(), std::move(variable));
  }

  Node parse_targets() {
    Node first = parse_target();
    if (!sees(",")) return first;
    Node tuple = make(Kind::tuple, {}, std::move(first));
    while (accept(",") && !sees("in") && !sees(")")) add(tuple, parse_target());
    return tuple;
  }

  Node parse_set() {
    Node assign = make(Kind::assign, {}, parse_targets());
    add(assign, accept("=") ? parse_tuple() : parse_capture(accept("|"), "endset"));
    return assign;
  }

  /// The filters come first in the source, and the block that they apply to after them.
  Node parse_capture(bool filtered, std::string_view end) {
    std::vector<Node> filters;
    for (; filtered; filtered = accept("|")) filters.push_back(parse_filter({}));
    Node node = parse_closed_body(Kind::capture, end);
    for (Node& filter : filters) {
      node = make(Kind::filter, filter.name, std::move(node));
      for (size_t i = 1; i < filter.children.size(); ++i) add(node, std::move(filter.children[i]));
    }
    return node;
  }

  Node parse_with() {
    std::vector<Node> assignments;
    while (!sees("%}")) {
      if (!assignments.empty()) expect(",");
      Node target = parse_target();
      expect("=");
      assignments.push_back(make(Kind::assign, {}, std::move(target), parse_expression()));
    }
    Node scope = make(Kind::scope, {}, parse_body_until("endwith"));
    for (Node& assignment : assignments) add(scope, std::move(assignment));
    return scope;
  }

  std::vector<Node> parse_parameters() {
    std::vector<Node> parameters;
    expect("(");
    parse_items(")", [&] {
      parameters.push_back(make(Kind::named, expect_name()));
      if (accept("=")) add(parameters.back(), parse_expression());
    });
    return parameters;
  }

  Node parse_macro(std::vector<Node> parameters, std::string_view end) {
    Node macro = parse_closed_body(Kind::macro, end);
    for (Node& parameter : parameters) add(macro, std::move(parameter));
    return macro;
  }

  Node parse_call() {
    std::vector<Node> parameters = sees("(") ? parse_parameters() : std::vector<Node>();
    Node call = parse_expression();
    if (call.kind != Kind::call) fail_at(call.line, "expected a call after 'call'");
    add(call, make(Kind::named, "caller", parse_macro(std::move(parameters), "endcall")));
    return make(Kind::output, {}, std::move(call));
  }

  bool in_loop_ = false;
};

/// Jinja puts up with an unknown filter or test directly under a condition, until it is reached. So do we, since
/// templates use that to serve several engines.
void check_names(const Node& node, bool conditional) {
  using Kind = Node::Kind;
  try {
    if (!conditional && node.kind == Kind::filter) find_filter(node.name);
    if (!conditional && node.kind == Kind::test) find_test(node.name);
  } catch (const Error& error) {
    fail_at(node.line, error.what(), error.kind());
  }
  if (node.kind == Kind::branch || node.kind == Kind::conditional) conditional = true;
  if (node.kind == Kind::macro || node.kind == Kind::capture || node.kind == Kind::scope) conditional = false;
  for (size_t i = 0; i < node.children.size(); ++i)
    check_names(node[i], conditional && (node.kind != Kind::loop || i < 2));
}

}  // namespace

Node parse(std::string_view source) {
  Node root = Parser(source).run();
  check_names(root, false);
  return root;
}

}  // namespace bitmill::jinja
