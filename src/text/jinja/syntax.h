// The syntax tree of a template.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace bitmill::jinja {

struct Node {
  /// Each comment lists the children, and after a colon what `name` is.
  enum class Kind : uint8_t {
    literal,      // holds `value`
    variable,     // : its name
    list,         // items...
    tuple,        // items...
    dict,         // key, value, key, value...
    attribute,    // object; the name is in `value`, or in `name` for the target of an assignment
    item,         // object, key
    slice,        // object, start, stop, step
    call,         // function, arguments...
    filter,       // operand, arguments...: the filter
    test,         // operand, arguments...: the test
    named,        // value: the argument or parameter; a parameter with no default has no child
    spread,       // value: "*" or "**"
    arithmetic,   // left, right: the operator
    comparison,   // first, then a `named` for each operator and its right side
    negation,     // operand
    conjunction,  // left, right
    disjunction,  // left, right
    conditional,  // condition, then, otherwise
    capture,      // block; its value is the block's output
    macro,        // block, parameters...

    block,   // statements...
    output,  // value
    branch,  // condition, block, condition, block..., otherwise
    loop,    // target, items, condition, block, otherwise
    assign,  // target, value
    scope,   // block, assignments...
    jump,    // : "break" or "continue"
  };

  Kind kind = Kind::block;
  int line = 0;
  int height = 0;
  std::string name;
  Value value;
  std::vector<Node> children;

  const Node& operator[](size_t index) const { return children[index]; }
};

/// Throws `bad_file` for a syntax error, and `unsupported` for a tag, filter or test that is not known.
Node parse(std::string_view source);

}  // namespace bitmill::jinja
