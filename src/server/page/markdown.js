// The Markdown that chat models write, as DOM nodes. No text is ever parsed as HTML, and no image is fetched.

const MAX_DEPTH = 8;
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// A span stays on its line and has a bounded length, so that markers which never close take linear time.
const SPAN = new RegExp(
  [
    /(?<ticks>`{1,3})(?<code>.{1,999}?)\k<ticks>/,
    /\\(?<escaped>[\\`*_[\]#|~])/,
    /\*\*(?<strong>\S.{0,999}?)\*\*/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<mark>(?!\w)/,
    /!?\[(?<label>[^\]\n]{1,999})\]\((?<url>https?:\/\/[^\s)]{1,999})\)/,
  ].map((part) => part.source).join("|"),
  "g",
);

/** @type {(tag: string, ...children: (Node | string)[]) => HTMLElement} */
export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

/** @type {(text: string, depth: number) => DocumentFragment} */
function spans(text, depth) {
  const nodes = new DocumentFragment();
  let done = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    const { code, escaped, label, url, ...styled } = match.groups;
    const style = ["strong", "del", "em"].find((tag) => styled[tag]);
    nodes.append(text.slice(done, match.index));
    if (style) nodes.append(element(style, spans(styled[style], depth + 1)));
    else if (url) nodes.append(Object.assign(element("a", label), { href: url, title: url, target: "_blank" }));
    else nodes.append(escaped ?? element("code", code));
    done = match.index + match[0].length;
  }
  nodes.append(text.slice(done));
  return nodes;
}

/** @type {(text: string) => HTMLElement} */
function codeBlock(text) {
  const copy = element("button", "Copy");
  copy.onclick = () => navigator.clipboard.writeText(text);
  return element("pre", element("code", text), navigator.clipboard ? copy : "");
}

/** @type {(line: string, tag: string) => HTMLElement} */
function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", ...cells.map((cell) => element(tag, spans(cell.trim(), 0))));
}

/** @type {(line: string, spaces: number) => string} */
function dedent(line, spaces) {
  return line.slice(Math.min(spaces, line.length - line.trimStart().length));
}

/** @type {(lines: string[], depth: number) => DocumentFragment} */
function blocks(lines, depth) {
  const nodes = new DocumentFragment();
  let next = 0;
  /** @type {(belongs: (line: string) => boolean) => string[]} */
  const takeWhile = (belongs) => {
    const first = next;
    while (next < lines.length && belongs(lines[next])) next++;
    return lines.slice(first, next);
  };
  const startsTable = () => lines[next].includes("|") && TABLE_RULE.test(lines[next + 1] ?? "");
  const goesOn = (line) => line.trim() && !startsTable() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((r) => r.test(line));

  while (next < lines.length) {
    const isTable = startsTable();
    const line = lines[next++];
    const [fence, heading, item] = [FENCE, HEADING, ITEM].map((pattern) => line.match(pattern));
    if (fence) {
      const code = takeWhile((inner) => !inner.trimStart().startsWith(fence[2]));
      nodes.append(codeBlock(code.map((inner) => dedent(inner, fence[1].length)).join("\n")));
      next++;
    } else if (heading) {
      nodes.append(element(`h${Math.min(heading[1].length + 1, 6)}`, spans(heading[2], 0)));
    } else if (RULE.test(line)) {
      nodes.append(element("hr"));
    } else if (QUOTE.test(line) && depth < MAX_DEPTH) {
      const quoted = [line, ...takeWhile((inner) => QUOTE.test(inner))].map((inner) => inner.replace(QUOTE, ""));
      nodes.append(element("blockquote", blocks(quoted, depth + 1)));
    } else if (item && depth < MAX_DEPTH) {
      const tag = /\d/.test(item[2]) ? "OL" : "UL";
      if (nodes.lastChild?.tagName !== tag) nodes.append(Object.assign(element(tag), { start: parseInt(item[2]) }));
      const inner = takeWhile((more) => !more.trim() || more.search(/\S/) > item[1].length);
      const content = [line.slice(item[0].length), ...inner.map((more) => dedent(more, item[0].length))];
      nodes.lastChild.append(element("li", blocks(content, depth + 1)));
    } else if (isTable) {
      next++;
      const rows = takeWhile((inner) => inner.includes("|")).map((inner) => tableRow(inner, "td"));
      nodes.append(element("table", tableRow(line, "th"), ...rows));
    } else if (line.trim()) {
      nodes.append(element("p", spans([line, ...takeWhile(goesOn)].join("\n"), 0)));
    }
  }
  return nodes;
}

/** @type {(text: string) => DocumentFragment} */
export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}
