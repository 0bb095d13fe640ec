// The Markdown that models write, as DOM nodes. HTML in it stays text, and an image becomes a link,
// so a reply can neither run nor fetch anything. A text that is cut off anywhere still renders.

import { actionButton, element } from "./dom.js";

const MAX_DEPTH = 16; // of lists and quotes, and of spans; what lies deeper stays text

// ---- Spans ----

// The bounds on lengths keep the time linear in a text that never closes what it opens.
const SPANS = [
  [/\\([!-/:-@[-`{-~])/y, (match) => match[1]],
  [/(?<!`)(`{1,8})(?!`)([^]{1,1000}?)(?<!`)\1(?!`)/y, (match) => codeSpan(match[2])],
  [
    /!?\[([^[\]]{0,500})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y,
    (match, depth) => link(match[2], spans(match[1] || match[2], depth)) ?? match[0],
  ],
  [/<(https?:\/\/[^\s<>]{1,2000})>/y, (match) => link(match[1], [match[1]]) ?? match[0]],
  [/https?:\/\/[^\s<>]{0,2000}[\w/=]/y, (match) => link(match[0], [match[0]]) ?? match[0]],
  [/\*\*\*(?=[^\s*])([^]{0,999}?[^\s*])\*\*\*/y, nested("strong", "em")],
  [/\*\*(?=[^\s*])([^]{0,999}?\S)\*\*(?!\*)/y, nested("strong")],
  [/(?<!\w)__(?=[^\s_])([^]{0,999}?\S)__(?!\w)/y, nested("strong")],
  [/(?<![\d*])\*(?=[^\s*])([^]{0,999}?(?:[^\s*]|\S\*\*))\*(?!\*)/y, nested("em")],
  [/(?<!\w)_(?=[^\s_])([^]{0,999}?[^\s_])_(?!\w)/y, nested("em")],
  [/~~(?=[^\s~])([^]{0,999}?\S)~~/y, nested("del")],
];

function nested(...tags) {
  return (match, depth) =>
    tags.reduceRight((inner, tag) => [element(tag, {}, inner)], spans(match[1], depth))[0];
}

function codeSpan(code) {
  return element("code", {}, [code.replace(/^ ([^]+) $/, "$1")]);
}

function link(href, children) {
  const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return /^(https?:\/\/|mailto:)/i.test(href) ? element("a", properties, children) : null;
}

function spanAt(text, at, depth) {
  for (const [pattern, build] of SPANS) {
    pattern.lastIndex = at;
    const match = pattern.exec(text);
    if (match) return { end: at + match[0].length, node: build(match, depth + 1) };
  }
  return null;
}

function spans(text, depth = 0) {
  const nodes = [];
  const opener = /[\\`![<*_~]|https?:/g;
  let done = 0;
  for (let found; depth < MAX_DEPTH && (found = opener.exec(text)); ) {
    const span = spanAt(text, found.index, depth);
    if (span) {
      nodes.push(text.slice(done, found.index), span.node);
      done = opener.lastIndex = span.end;
    }
  }
  return [...nodes, text.slice(done)];
}

// ---- Blocks ----

// Each reader gets the lines and the index of one. It gives a node and the index after it, or null.

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, most) => line.slice(Math.min(indentOf(line), most));

function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

function readCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closer = new RegExp(`^ {0,${indent.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const end = endOfRun(lines, at + 1, (line) => !closer.test(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
  const caption = [element("span", {}, [language]), actionButton("Copy", "copy-code")];
  const node = element("figure", {}, [
    element("figcaption", {}, caption),
    element("pre", {}, [element("code", {}, [code.join("\n")])]),
  ]);
  return [node, end + 1];
}

function readHeading(lines, at) {
  const match = HEADING.exec(lines[at]);
  // The page itself has the first level.
  return match && [element(`h${Math.min(match[1].length + 1, 6)}`, {}, spans(match[2])), at + 1];
}

function readRule(lines, at) {
  return RULE.test(lines[at]) ? [element("hr"), at + 1] : null;
}

function readQuote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at ? [element("blockquote", {}, blocks(inner, depth + 1)), end] : null;
}

// Models indent by any amount, so all that lies deeper than an item's marker belongs to it.
function readList(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const list = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
  for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(lines[at] ?? "")) {
    const end = endOfRun(lines, at + 1, (line) => isBlank(line) || indentOf(line) > item[1].length);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    list.append(element("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [list, at];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  const isDivider = (line) => cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));
  return lines[at].includes("|") && lines[at + 1]?.includes("|") && isDivider(lines[at + 1]);
}

function readTable(lines, at) {
  if (!startsTable(lines, at)) return null;
  const alignOf = (cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right");
  const aligns = cellsOf(lines[at + 1]).map(alignOf);
  const row = (tag, line) => {
    const cellOf = (text, i) => element(tag, { className: aligns[i] ?? "" }, spans(text));
    return element("tr", {}, cellsOf(line).map(cellOf));
  };
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  const rows = lines.slice(at + 2, end).map((line) => row("td", line));
  const parts = [element("thead", {}, [row("th", lines[at])]), element("tbody", {}, rows)];
  return [element("div", { className: "table" }, [element("table", {}, parts)]), end];
}

function readParagraph(lines, at) {
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));
  const goesOn = (line, i) => !isBlank(line) && !startsBlock(line) && !startsTable(lines, i);
  const end = endOfRun(lines, at + 1, goesOn);
  return [element("p", {}, spans(lines.slice(at, end).join("\n").trim())), end];
}

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  for (let at = 0; (at = endOfRun(lines, at, isBlank)) < lines.length; ) {
    const [node, end] = READERS.reduce((found, read) => found ?? read(lines, at, depth), null);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}
