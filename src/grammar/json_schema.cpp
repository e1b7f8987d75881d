// The rules may match fewer values than are valid: properties come in the schema's order, and an object that names its
// properties gets no others.
#include "grammar/json_schema.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "grammar/pattern.h"
#include "text/exact_json.h"
#include "text/reply/literal.h"

namespace bitmill::grammar {
namespace {

using Expression = std::optional<std::string>;  // nothing if no value is valid

constexpr int64_t kMaxMultiples = 1000;
constexpr std::string_view kBareKey = "[A-Za-z_] [A-Za-z0-9_\\-]*";

/// Whether tags set the members of an object apart, which then has no braces and no commas.
bool is_tagged(Notation notation) {
  return notation == Notation::xml_object || notation == Notation::keyed_object || notation == Notation::atem_object;
}

bool has_bare_strings(Notation notation) { return notation == Notation::xml_value || notation == Notation::bare_value; }

Notation within(Notation notation) {
  if (notation == Notation::xml_object) return Notation::xml_value;
  if (is_tagged(notation)) return Notation::bare_value;
  return notation == Notation::gemma ? notation : Notation::json;
}

std::string gemma_string(const std::string& text) { return fmt::format("{0}{1}{0}", reply::kGemmaQuote, text); }

std::string gemma_key(const std::string& name) {
  return name.empty() || name.find_first_of(" \t\r\n,:{}[]<\"'") != std::string::npos ? gemma_string(name) : name;
}

std::string gemma_text(const OrderedJson& value) {
  if (!value.is_structured()) return value.is_string() ? gemma_string(value.get<std::string>()) : json_text(value);
  std::string text;
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (item != value.begin()) text += ',';
    if (value.is_object()) text += gemma_key(item.key()) + ':';
    text += gemma_text(*item);
  }
  return value.is_object() ? '{' + text + '}' : '[' + text + ']';
}

std::string constant_text(const OrderedJson& value, Notation notation) {
  if (is_tagged(notation) || notation == Notation::python_object) {
    refuse_keyword("const", "it stands for all the arguments of a call");
  }
  if (has_bare_strings(notation) && value.is_string()) return value.get<std::string>();
  return notation == Notation::gemma ? gemma_text(value) : json_text(value);
}

Expression number(const Schema& schema, bool whole) {
  const std::vector<Bound> bounds = schema.bounds();
  const Schema::Parts steps = schema.all("multipleOf");
  if (steps.empty()) return number_expression(bounds, whole);
  const double step = steps[0]->is_number() ? steps[0]->get<double>() : 0;
  if (steps.size() > 1 || step < 1 || step != std::floor(step))
    refuse_keyword("multipleOf", "it is not one whole number");
  if (step == 1) return number_expression(bounds, /*whole=*/true);

  long double low = -1e15;
  long double high = 1e15;
  for (const Bound& bound : bounds) bound.upper ? high = std::min(high, bound.value) : low = std::max(low, bound.value);
  if (low > high) return std::nullopt;
  if ((high - low) / step > kMaxMultiples) {
    refuse_keyword("multipleOf", fmt::format("`minimum` and `maximum` must leave at most {} multiples", kMaxMultiples));
  }
  std::vector<std::string> multiples;
  for (auto times = static_cast<int64_t>(std::ceil(low / step)); static_cast<double>(times) * step <= high; ++times) {
    const double value = static_cast<double>(times) * step;
    if (std::ranges::all_of(bounds, [&](const Bound& bound) { return bound.admits(value); })) {
      multiples.push_back(literal(std::to_string(static_cast<int64_t>(value))));
    }
  }
  return multiples.empty() ? Expression() : any_of(multiples);
}

class Writer {
 public:
  explicit Writer(Rules& rules) : rules_(rules), space_(rules.add(R"("" | " " | "\n" [ \t]{0,24})")) {}

  std::string root(const Schema& schema, Notation notation) && {
    const Expression name = rule(schema, notation);
    if (!name) fail(ErrorKind::invalid_argument, "no value is valid under the schema");
    return *name;
  }

 private:
  struct Entry {
    Expression name;
    bool used = false;  // by its own body, while that was being written
  };

  Expression rule(const Schema& schema, Notation notation) {
    const auto [place, is_new] = written_.try_emplace({schema.parts(), notation});
    Entry& entry = place->second;
    entry.used = !is_new;
    if (!is_new) return entry.name;
    entry.name = rules_.reserve();
    check_depth(++depth_);
    const Expression body = value(schema, notation);
    --depth_;
    if (!body && entry.used) refuse_keyword("$ref", "it leads back to a schema under which no value is valid");
    if (!body) return entry.name = std::nullopt;
    if (!entry.used) return entry.name = rules_.add(*body);
    rules_.define(*entry.name, *body);
    return entry.name;
  }

  Expression value(const Schema& schema, Notation notation) {
    std::vector<std::string> options;
    const auto add_line = [&](const Expression& option) {
      if (option) options.push_back(*option);
    };
    const auto add = [&](const Expression& option) {
      add_line(option && has_bare_strings(notation) ? fmt::format("({}) {}", *option, literal(value_end(notation)))
                                                    : option);
    };
    if (const std::vector<Schema> branches = schema.branches(); !branches.empty()) {
      for (const Schema& branch : branches) add_line(rule(branch, notation));
    } else if (const std::optional<Schema::Parts> constants = schema.constants()) {
      for (const OrderedJson* constant : *constants) add(literal(constant_text(*constant, notation)));
    } else {
      const unsigned types = schema.types();
      if ((types & kNull) != 0) add(literal("null"));
      if ((types & kBoolean) != 0) add(R"("true" | "false")");
      if ((types & kInteger) != 0) add(number(schema, (types & kFraction) == 0));
      if ((types & kString) != 0) add_line(string_expression(rules_, schema, notation));
      const Notation structure = has_bare_strings(notation) ? Notation::json : notation;
      if ((types & kArray) != 0) add(array(schema, structure));
      if ((types & kObject) != 0) add(object(schema, structure));
    }
    return options.empty() ? Expression() : any_of(options);
  }

  /// White space has a limit, or a model that does not want to go on would write it for ever.
  [[nodiscard]] std::string space(Notation notation) const { return notation == Notation::json ? space_ : ""; }

  [[nodiscard]] std::string comma(Notation notation) const {
    if (notation == Notation::python_object) return literal(", ");
    return is_tagged(notation) ? "" : R"("," )" + space(notation);
  }

  [[nodiscard]] std::string enclosed(const char* open, const Expression& inside, bool may_be_empty, const char* close,
                                     Notation notation) const {
    const std::string full =
        inside ? fmt::format("({0} {1} {0}){2}", space(notation), *inside, may_be_empty ? "?" : "") : "";
    if (is_tagged(notation)) return inside ? full : literal("");
    if (notation == Notation::python_object) return fmt::format(R"x("(" {} ")")x", full);
    return fmt::format("{} {} {}", literal(open), full, literal(close));
  }

  /// From `least` to `most` of them, and at least one, with commas between.
  std::string list(const std::string& item, int64_t least, int64_t most, Notation notation) {
    const std::string more =
        repeated(rules_.add(comma(notation) + " " + item), std::max<int64_t>(least - 1, 0), most - 1);
    return rules_.add(item + " " + more, std::min(std::max(least, most), kUnrolledRepeats) * 10);
  }

  Expression array(const Schema& schema, Notation notation) {
    const int64_t least = schema.least("minItems");
    int64_t most = schema.most("maxItems");
    std::vector<std::string> items;  // the leading ones, and then the one for all that follow
    for (size_t index = 0; index <= schema.leading_items() && (most < 0 || std::ssize(items) < most); ++index) {
      const Expression item = rule(schema.item(index), notation);
      if (item) items.push_back(*item);
      if (!item) most = std::ssize(items);
    }
    if (most >= 0 && least > most) return std::nullopt;
    const auto is_true = [](const OrderedJson* flag) { return *flag == true; };
    if ((most < 0 || most > 1) && std::ranges::any_of(schema.all("uniqueItems"), is_true))
      refuse_keyword("uniqueItems");

    Expression rest;
    for (int64_t index = std::ssize(items) - 1; index >= 0; --index) {
      if (rest) {
        rest =
            rules_.add(fmt::format("{} ({} {}){}", items[index], comma(notation), *rest, index + 1 < least ? "" : "?"));
      } else {
        rest = list(items[index], least - index, most < 0 ? -1 : most - index, notation);
      }
    }
    return enclosed("[", rest, least == 0, "]", notation);
  }

  static std::string member(const std::string& key, const std::string& content, Notation notation) {
    if (notation == Notation::python_object) return fmt::format(R"({} "=" {})", key, content);
    if (notation == Notation::keyed_object) {
      return fmt::format(R"("<arg_key>" {} "</arg_key>" "\n"? "<arg_value>" {} "/arg_value>" "\n"?)", key, content);
    }
    if (notation == Notation::atem_object) {
      return fmt::format(R"("<atem:parameter name=\"" {} "\">" {} "/atem:parameter>\n")", key, content);
    }
    if (notation != Notation::xml_object)
      return fmt::format(R"({} ":" {} {})", key, notation == Notation::json ? R"(" "?)" : "", content);
    return fmt::format(R"("<parameter=" {} ">\n" {} "</parameter>\n")", key, content);
  }

  Expression object(const Schema& schema, Notation notation) {
    if (schema.is_map()) return map(schema, notation);
    if (schema.has("propertyNames")) refuse_keyword("propertyNames", "it stands beside named properties");
    std::vector<std::string> names = schema.property_names();
    if (notation == Notation::gemma) std::ranges::sort(names);  // as its template writes them
    const std::set<std::string> required = schema.required();
    if (schema.least("minProperties") > std::max<int64_t>(std::ssize(required), 1)) refuse_keyword("minProperties");
    if (const int64_t most = schema.most("maxProperties"); most >= 0 && most < std::ssize(names)) {
      refuse_keyword("maxProperties");
    }

    Expression members;    // one or more of those from here on
    bool optional = true;  // whether all of them may be left out
    int64_t openings = 0;  // how many of them may come first; XGrammar tries all of those in each one's rule
    std::ranges::reverse(names);
    for (const std::string& name : names) {
      const bool needed = required.contains(name);
      const Expression content = rule(schema.property(name), within(notation));
      if (!content && needed) return std::nullopt;
      if (!content) continue;
      const std::string key = notation == Notation::json    ? json_text(name)
                              : notation == Notation::gemma ? gemma_key(name)
                                                            : name;
      std::string body = member(literal(key), *content, notation);
      if (members) body += fmt::format(" ({} {}){}", comma(notation), *members, optional ? "?" : "");
      if (members && !needed) body += " | " + *members;
      openings = needed ? 1 : openings + 1;
      members = rules_.add(body, openings);
      optional &= !needed;
    }
    optional &= schema.least("minProperties") == 0;
    return members || optional ? enclosed("{", members, optional, "}", notation) : Expression();
  }

  Expression map(const Schema& schema, Notation notation) {
    const int64_t least = schema.least("minProperties");
    const int64_t most = schema.most("maxProperties");
    if (least > 1) refuse_keyword("minProperties", "a grammar cannot keep keys apart");
    const Expression key = map_key(schema, notation);
    const Expression content = rule(schema.map_value(), within(notation));
    if (key && content && most != 0) {
      return enclosed("{", list(rules_.add(member(*key, *content, notation)), least, most, notation), least == 0, "}",
                      notation);
    }
    return least == 0 ? enclosed("{", std::nullopt, true, "}", notation) : Expression();
  }

  Expression map_key(const Schema& schema, Notation notation) {
    const Schema::Parts patterns = schema.all("patternProperties");
    if (notation != Notation::json) {
      if (!patterns.empty() || schema.has("propertyNames")) {
        refuse_keyword(patterns.empty() ? "propertyNames" : "patternProperties",
                       "this model writes keys without quotes");
      }
      return rules_.add(std::string(kBareKey), 2 * kLetterSize);
    }
    if (patterns.empty()) return rule(schema.map_key().with(string_), notation);
    if (patterns.size() > 1 || patterns[0]->size() != 1 || schema.has("propertyNames")) {
      refuse_keyword("patternProperties", "there must be just one rule for keys");
    }
    return R"("\"" )" + *pattern_expression(rules_, {patterns[0]->begin().key(), "patternProperties"}, "\"");
  }

  Rules& rules_;
  const std::string space_;
  const OrderedJson string_ = {{"type", "string"}};
  std::map<std::pair<Schema::Parts, Notation>, Entry> written_;
  int depth_ = 0;
};

}  // namespace

std::string schema_rule(Rules& rules, const OrderedJson& schema) {
  Schema::Document document{&schema};
  return Writer(rules).root(Schema(document, {&schema}), Notation::json);
}

std::string arguments_rule(Rules& rules, const OrderedJson& schema, Notation notation) {
  const OrderedJson object = {{"type", "object"}};
  const OrderedJson none = {{"properties", OrderedJson::object()}};
  Schema::Document document{&schema};
  return Writer(rules).root(Schema(document, {schema.is_null() ? &none : &schema, &object}), notation);
}

}  // namespace bitmill::grammar
