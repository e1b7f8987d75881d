// A tree-walking interpreter. A loop's iteration, a macro's call and a capture each get a scope; an `if` does not.
#include "text/jinja/render.h"

#include <algorithm>
#include <map>

#include "text/jinja/builtins.h"
#include "text/jinja/deadline.h"
#include "text/jinja/lexer.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace bitmill::jinja {
namespace {

using Kind = Node::Kind;
using Variables = std::map<std::string, Value, std::less<>>;

struct Scope {
  std::shared_ptr<Scope> parent;
  Variables variables;
};
using ScopePtr = std::shared_ptr<Scope>;

ScopePtr inside(const ScopePtr& parent) { return std::make_shared<Scope>(Scope{parent, {}}); }

struct Namespace : Object {
  [[nodiscard]] Value attribute(std::string_view name) const override {
    const auto found = variables.find(name);
    return found == variables.end() ? Value::undefined(name) : found->second;
  }

  Variables variables;
};

struct Loop : Object {
  explicit Loop(Value list) : items(std::move(list)) { hold(items); }

  [[nodiscard]] Value attribute(std::string_view name) const override {
    const size_t length = items.length();
    if (name == "index") return Value::count(index + 1);
    if (name == "index0") return Value::count(index);
    if (name == "first") return index == 0;
    if (name == "last") return index + 1 == length;
    if (name == "length") return Value::count(length);
    if (name == "revindex") return Value::count(length - index);
    if (name == "revindex0") return Value::count(length - index - 1);
    if (name == "previtem" && index > 0) return items.items()[index - 1];
    if (name == "nextitem" && index + 1 < length) return items.items()[index + 1];
    if (name == "depth" || name == "depth0") return Value::count(name == "depth" ? 1 : 0);
    if (name != "cycle") return Value::undefined(name);
    return Value::function([turn = index](Arguments& arguments) {
      if (arguments.positional.empty()) reject("`loop.cycle` needs items");
      return arguments.positional[turn % arguments.positional.size()];
    });
  }

  Value items;
  size_t index = 0;
};

bool mentions(const Node& node, std::string_view variable) {
  return (node.kind == Kind::variable && node.name == variable) ||
         std::ranges::any_of(node.children, [&](const Node& child) { return mentions(child, variable); });
}

enum class Flow : uint8_t { onward, next_item, leave_loop };

class Renderer {
 public:
  explicit Renderer(const Value& variables)
      : variables_(variables), max_steps_(kBaseSteps + kStepsPerInputByte * variables.weight()) {}
  Renderer(const Renderer&) = delete;
  Renderer& operator=(const Renderer&) = delete;

  /// Only namespaces can form cycles or chains without end. Emptying them first frees both, with no deep recursion.
  ~Renderer() {
    for (const auto& space : namespaces_) space->variables.clear();
  }

  MarkedText run(const Node& root) {
    const Deadline deadline(kSecondsForBaseSteps * static_cast<double>(max_steps_) / kBaseSteps);
    try {
      return capture(root, inside(nullptr));
    } catch (const Error& error) {
      fail_at(line_, error.what(), error.kind());
    }
  }

 private:
  /// One node under way. An exception leaves `line_` at the node that threw.
  class Frame {
   public:
    Frame(Renderer& renderer, const Node& node) : renderer_(renderer), outer_line_(renderer.line_) {
      renderer_.line_ = node.line;
      renderer_.charge(kBytesPerStep);
      if (++renderer_.depth_ > kMaxStackDepth) reject("calls are nested more than {} levels deep", kMaxStackDepth);
    }
    ~Frame() {
      --renderer_.depth_;
      if (std::uncaught_exceptions() == renderer_.outer_exceptions_) renderer_.line_ = outer_line_;
    }
    Frame(const Frame&) = delete;
    Frame& operator=(const Frame&) = delete;

   private:
    Renderer& renderer_;
    int outer_line_;
  };

  void charge(size_t bytes) {
    steps_ += bytes / kBytesPerStep;
    if (steps_ > max_steps_) reject("the template is over its limit of {} steps", max_steps_);
    Deadline::check();
  }

  /// Charges for an operation that read `bytes` and gave `result`.
  Value charged(size_t bytes, Value result) {
    charge(bytes + result.weight());
    return result;
  }

  MarkedText capture(const Node& block, const ScopePtr& scope) {
    MarkedText out;
    execute(block, scope, out);
    return out;
  }

  Flow execute(const Node& node, const ScopePtr& scope, MarkedText& out) {
    const Frame frame(*this, node);
    switch (node.kind) {
      case Kind::block:
        for (const Node& child : node.children) {
          if (const Flow flow = execute(child, scope, out); flow != Flow::onward) return flow;
        }
        break;
      case Kind::output: {
        const MarkedText text = to_text(evaluate(node[0], scope));
        charge(text.size());
        check_bytes(out.size() + text.size());
        out.append(text);
        break;
      }
      case Kind::branch:
        for (size_t i = 0; i + 1 < node.children.size(); i += 2) {
          if (evaluate(node[i], scope).truthy()) return execute(node[i + 1], scope, out);
        }
        return execute(node.children.back(), scope, out);
      case Kind::loop: return run_loop(node, scope, out);
      case Kind::assign: assign(node[0], evaluate(node[1], scope), scope); break;
      case Kind::scope: {
        const ScopePtr inner = inside(scope);
        for (size_t i = 1; i < node.children.size(); ++i) assign(node[i][0], evaluate(node[i][1], scope), inner);
        return execute(node[0], inner, out);
      }
      case Kind::jump: return node.name == "break" ? Flow::leave_loop : Flow::next_item;
      default: broken_invariant("an expression stands for a statement");
    }
    return Flow::onward;
  }

  Items iterate(const Value& value) {
    Items items = value.iterate();
    charge(items.size() * sizeof(Value));
    return items;
  }

  Flow run_loop(const Node& node, const ScopePtr& scope, MarkedText& out) {
    const auto enter = [&](const Value& item) {
      ScopePtr inner = inside(scope);
      assign(node[0], item, inner);
      return inner;
    };
    Items items = iterate(evaluate(node[1], scope));
    if (!node[2].value.same_as(true)) {
      std::erase_if(items, [&](const Value& item) { return !evaluate(node[2], enter(item)).truthy(); });
    }
    const auto loop = std::make_shared<Loop>(Value::list(std::move(items)));
    bool completed_one = false;  // as in Jinja, an iteration that ends in a jump does not count
    for (size_t i = 0; i < loop->items.length(); ++i) {
      loop->index = i;
      const ScopePtr inner = enter(loop->items.items()[i]);
      inner->variables["loop"] = Value(loop);
      const Flow flow = execute(node[3], inner, out);
      if (flow == Flow::leave_loop) break;
      completed_one |= flow == Flow::onward;
    }
    return completed_one ? Flow::onward : execute(node[4], inside(scope), out);
  }

  void assign(const Node& target, Value value, const ScopePtr& scope) {
    if (target.kind == Kind::variable) {
      scope->variables[target.name] = std::move(value);
    } else if (target.kind == Kind::attribute) {
      const Value holder = evaluate(target[0], scope);
      auto* space = holder.is(Type::object) ? dynamic_cast<Namespace*>(&holder.object()) : nullptr;
      if (space == nullptr) reject("'{}' is not a namespace, so its attributes cannot be set", target[0].name);
      space->variables[target.name] = std::move(value);
    } else {
      const Items items = iterate(value);
      if (items.size() != target.children.size())
        reject("cannot unpack {} values into {}", items.size(), target.children.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target[i], items[i], scope);
    }
  }

  Value look_up(const std::string& name, const ScopePtr& innermost) {
    for (const Scope* scope = innermost.get(); scope != nullptr; scope = scope->parent.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    if (const Value* value = variables_.find(MarkedText(name))) return *value;
    return name == "namespace" ? Value::function(std::bind_front(&Renderer::make_namespace, this)) : find_global(name);
  }

  Value make_namespace(Arguments& arguments) {
    charge(16 * kBytesPerStep);  // it lives to the end
    const auto& space = namespaces_.emplace_back(std::make_shared<Namespace>());
    for (const auto& [name, value] : entries_from(arguments)) space->variables[name.str()] = value;
    return {space};
  }

  Value evaluate(const Node& node, const ScopePtr& scope) {
    const Frame frame(*this, node);
    switch (node.kind) {
      case Kind::literal: return node.value;
      case Kind::variable: return look_up(node.name, scope);
      case Kind::attribute: return get_attribute(evaluate(node[0], scope), node.value);
      case Kind::negation: return !evaluate(node[0], scope).truthy();
      case Kind::conjunction:
      case Kind::disjunction: {
        Value left = evaluate(node[0], scope);
        return left.truthy() == (node.kind == Kind::disjunction) ? std::move(left) : evaluate(node[1], scope);
      }
      case Kind::conditional: return evaluate(node[evaluate(node[0], scope).truthy() ? 1 : 2], scope);
      case Kind::comparison: return evaluate_comparison(node, scope);
      case Kind::capture: return capture(node[0], inside(scope));
      case Kind::macro: return make_macro(node, scope);
      case Kind::call:
      case Kind::filter:
      case Kind::test: return evaluate_call(node, scope);
      default: break;
    }
    Items operands;
    for (const Node& child : node.children) operands.push_back(evaluate(child, scope));
    return combine(node, std::move(operands));
  }

  Value combine(const Node& node, Items operands) {
    if (node.kind == Kind::list) return Value::list(std::move(operands));
    if (node.kind == Kind::tuple) return Value::list(std::move(operands), Type::tuple);
    if (node.kind == Kind::dict) {
      Entries entries;
      for (size_t i = 0; i < operands.size(); i += 2) entries.emplace_back(operands[i], operands[i + 1]);
      return charged(0, Value::dict(std::move(entries)));
    }
    const Value& first = operands[0];
    if (node.kind == Kind::arithmetic) return charged(0, arithmetic(node.name, first, operands[1]));
    charge(operands[1].weight() + (first.is(Type::string) ? first.weight() : 0));
    if (node.kind == Kind::item) return get_item(first, operands[1]);
    charge(first.is_sequence() ? first.length() * sizeof(Value) : 0);
    return get_slice(first, operands[1], operands[2], operands[3]);
  }

  bool evaluate_comparison(const Node& node, const ScopePtr& scope) {
    Value left = evaluate(node[0], scope);
    for (size_t i = 1; i < node.children.size(); ++i) {
      Value right = evaluate(node[i][0], scope);
      const bool searches = node[i].name.ends_with("in") && !right.is(Type::dict);
      charge(searches ? right.weight() : std::min(left.weight(), right.weight()));
      if (!relation(node[i].name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Arguments evaluate_arguments(const Node& call, const ScopePtr& scope) {
    Arguments arguments;
    for (const Node& node : std::span(call.children).subspan(1)) {
      const Value value = evaluate(node.kind == Kind::named || node.kind == Kind::spread ? node[0] : node, scope);
      if (node.kind == Kind::named) {
        arguments.named.emplace_back(node.name, value);
      } else if (node.kind != Kind::spread) {
        arguments.positional.push_back(value);
      } else if (node.name == "*") {
        for (Value& item : iterate(value)) arguments.positional.push_back(std::move(item));
      } else {
        for (const auto& [name, item] : value.entries()) arguments.named.emplace_back(name.str(), item);
      }
    }
    return arguments;
  }

  Value evaluate_call(const Node& node, const ScopePtr& scope) {
    const Value subject = evaluate(node[0], scope);
    Arguments arguments = evaluate_arguments(node, scope);
    charge(arguments.weight());
    if (node.kind == Kind::test) return find_test(node.name)(subject, arguments);
    if (node.kind == Kind::call) return charged(subject.weight(), subject.object().call(arguments));
    const bool reads = node.name != "length" || subject.is(Type::string);  // loops ask for `messages | length`
    return charged(reads ? subject.weight() : 0, find_filter(node.name)(subject, arguments));
  }

  /// The scope holds the macro, so the macro must not hold the scope.
  Value make_macro(const Node& macro, const ScopePtr& scope) {
    return Value::function([this, &macro, home = std::weak_ptr(scope)](Arguments& arguments) -> Value {
      if (home.expired()) reject("a macro is called after the block that defined it has ended");
      const ScopePtr inner = inside(home.lock());
      bind_parameters(macro, arguments, inner);
      return capture(macro[0], inner);
    });
  }

  void bind_parameters(const Node& macro, Arguments& arguments, const ScopePtr& scope) {
    const std::span parameters = std::span(macro.children).subspan(1);
    charge(parameters.size() * kBytesPerStep);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Node& parameter = parameters[i];
      const size_t named = arguments.named.size();
      Value value = i < arguments.positional.size() ? arguments.positional[i] : arguments.take(parameter.name);
      if (i >= arguments.positional.size() && arguments.named.size() == named) {
        value = parameter.children.empty() ? Value::undefined(parameter.name) : evaluate(parameter[0], scope);
      }
      scope->variables[parameter.name] = std::move(value);
    }
    Items& extra = arguments.positional;
    extra.erase(extra.begin(), extra.begin() + std::ssize(parameters.first(std::min(extra.size(), parameters.size()))));
    if (Value caller = arguments.take("caller"); caller.defined()) scope->variables["caller"] = std::move(caller);
    const auto [takes_more, takes_named] = extras_of(macro);
    if (!extra.empty() && !takes_more) reject("the macro takes at most {} arguments", parameters.size());
    if (!arguments.named.empty() && !takes_named) reject("unexpected argument '{}'", arguments.named[0].first);
    if (takes_more) scope->variables["varargs"] = Value::list(std::exchange(extra, {}), Type::tuple);
    if (takes_named) scope->variables["kwargs"] = Value::dict(entries_from(arguments));
  }

  /// A macro takes extra arguments if its body reads them.
  std::pair<bool, bool> extras_of(const Node& macro) {
    const auto [entry, is_new] = macro_extras_.try_emplace(&macro);
    if (is_new) entry->second = {mentions(macro, "varargs"), mentions(macro, "kwargs")};
    return entry->second;
  }

  const Value& variables_;
  std::vector<std::shared_ptr<Namespace>> namespaces_;
  std::map<const Node*, std::pair<bool, bool>> macro_extras_;
  uint64_t max_steps_;
  uint64_t steps_ = 0;
  int depth_ = 0;
  int line_ = 0;
  int outer_exceptions_ = std::uncaught_exceptions();
};

}  // namespace

MarkedText render(const Node& root, const Value& variables) { return Renderer(variables).run(root); }

}  // namespace bitmill::jinja
