"use strict";
// The trace viewer, which shows one answer token by token in the dialog of report.html.
// answers.js follows this file in the same script, and calls `showTrace`.
// Model and user text reaches the page only through textContent.

const byId = (id) => document.getElementById(id);
const counted = (n) => n.toLocaleString("en");

// Create an HTML element with this text and class.
function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const KINDS = ["ambiguity", "incompleteness", "conflicting evidence", "general uncertainty"];
// `byte` and `scale` undo `_pack_signals` in viewer.py. A token below `least` is never marked.
const SIGNALS = [
  { name: "entropy", byte: 5, scale: 20, least: 1, about: "the model was least sure what to write" },
  { name: "surprise", byte: 6, scale: 20, least: 1, about: "the token that was written was least likely" },
  { name: "A-cone", byte: 4, scale: 90, least: 1.7, about: "the hidden state leans most to words of doubt" },
];
const BYTES = 7; // For each token. The first four are its shares of KINDS, in percent.
const NONE = 255; // The byte for a missing value.
// How many tokens are highlighted, so that a few stand out however long the trace is.
const MARKED_SHARE = 0.08;
const FEWEST_MARKED = 3;
const MOST_MARKED = 120;

let shownTrace = null;
let tokens = [];
let places = []; // The indexes of the highlighted tokens, in reading order.
let chosen = 0; // The index of the selected token.

// Turn a trace from `_pack_trace` in viewer.py into a list of tokens, each with its <span>.
function unpack(trace) {
  const bytes = Uint8Array.from(atob(trace.signals), (char) => char.charCodeAt(0));
  const positions = trace.stretches.flatMap(([start, end]) =>
    Array.from({ length: end - start }, (_, i) => start + i));
  return trace.pieces.map((piece, i) => {
    const tokenBytes = bytes.subarray(i * BYTES, (i + 1) * BYTES);
    const values = SIGNALS.map(({ byte, scale }) => (tokenBytes[byte] === NONE ? null : tokenBytes[byte] / scale));
    const isReadout = positions[i] === trace.readout;
    const span = element("span", piece, isReadout ? "readout" : "");
    return { piece, span, isReadout, values, position: positions[i], shares: [...tokenBytes.subarray(0, 4)] };
  });
}

// Show a trace's tokens in the dialog, with a note in place of each stretch that is left out.
function showTrace(trace) {
  shownTrace = trace;
  tokens = unpack(trace);
  const content = document.createDocumentFragment();
  const gap = (count) => {
    if (count > 0) content.append(element("div", `${counted(count)} tokens not shown`, "gap"));
  };
  let next = 0;
  for (const token of tokens) {
    gap(token.position - next);
    content.append(token.span);
    next = token.position + 1;
  }
  gap(trace.total - next);
  byId("tokens").replaceChildren(content);
  const known = [...SIGNALS.keys()].filter((k) => tokens.some((token) => token.values[k] !== null));
  byId("signal").replaceChildren(...known.map((k) => new Option(SIGNALS[k].name, k)));
  byId("jump").hidden = trace.readout === null;
  chosen = 0;
  mark();
}

// Highlight the tokens where the selected signal is highest, in the text and in the strip above it.
// The top third get the class "most", and the others "some".
function mark() {
  const k = Number(byId("signal").value);
  const signal = SIGNALS[k];
  const count = Math.min(MOST_MARKED, Math.max(FEWEST_MARKED, Math.round(MARKED_SHARE * tokens.length)));
  const ranked = [...tokens.keys()]
    .filter((i) => tokens[i].values[k] >= signal.least)
    .sort((a, b) => tokens[b].values[k] - tokens[a].values[k])
    .slice(0, count);
  // Tokens whose values read alike get the same colour, so the legend tells the two apart.
  const shown = (i) => tokens[i].values[k].toFixed(2);
  const lastOfTopThird = ranked[Math.ceil(ranked.length / 3) - 1];
  const strongest = ranked.filter((i) => Number(shown(i)) >= Number(shown(lastOfTopThird))).length;
  for (const token of tokens) token.span.classList.remove("some", "most");
  byId("strip").replaceChildren(...ranked.map((i, rank) => {
    const level = rank < strongest ? "most" : "some";
    const tick = element("i", "", level);
    tokens[i].span.classList.add(level);
    tick.style.left = `${(99.5 * i) / tokens.length}%`;
    return tick;
  }));
  places = [...ranked].sort((a, b) => a - b);
  const key = ranked.length
    ? [`Marked: where ${signal.about}. `, element("span", `${signal.name} ${shown(lastOfTopThird)} or more`, "most"), " "]
    : [`No place is marked, since ${signal.name} stays below ${signal.least} on every token of this answer.`];
  if (ranked.length > strongest) key.push(element("span", `from ${shown(ranked.at(-1))} to under ${shown(lastOfTopThird)}`, "some"));
  byId("key").replaceChildren(...key, ` ${shownTrace.remarks}`);
  choose(ranked[0] ?? 0);
}

// Select the token at `index`, scroll to it, and describe its signals beneath the text.
function choose(index) {
  tokens[chosen].span.classList.remove("chosen");
  chosen = Math.max(0, Math.min(tokens.length - 1, index));
  const token = tokens[chosen];
  const box = byId("tokens");
  const top = token.span.offsetTop;
  token.span.classList.add("chosen");
  if (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 30) {
    box.scrollTop = top - box.clientHeight / 2;
  }
  const facts = SIGNALS.flatMap(({ name }, k) =>
    (token.values[k] === null ? [] : `${name} ${token.values[k].toFixed(1)}`));
  if (token.shares[0] !== NONE) facts.push(KINDS.map((kind, i) => `${kind} ${token.shares[i]}%`).join(", "));
  byId("token").replaceChildren(
    `Token ${counted(token.position + 1)} of ${counted(shownTrace.total)}${token.isReadout ? ", the read-out" : ""}: `,
    element("b", JSON.stringify(token.piece)),
    `. ${facts.join("; ")}`,
  );
}

// The next and the previous highlighted token. Both wrap around at the ends.
const nextPlace = () => places.find((i) => i > chosen) ?? places[0] ?? chosen;
const previousPlace = () => places.findLast((i) => i < chosen) ?? places.at(-1) ?? chosen;
// For each key, a function that returns the index of the token to select.
const MOVES = {
  ArrowLeft: () => chosen - 1, ArrowRight: () => chosen + 1,
  ArrowUp: previousPlace, ArrowDown: nextPlace,
  PageUp: () => chosen - 100, PageDown: () => chosen + 100,
  Home: () => 0, End: () => tokens.length - 1,
};

byId("signal").onchange = mark;
byId("previous-place").onclick = () => choose(previousPlace());
byId("next-place").onclick = () => choose(nextPlace());
byId("jump").onclick = () => choose(tokens.findIndex((token) => token.isReadout));
byId("strip").onclick = (event) => {
  const { left, width } = event.currentTarget.getBoundingClientRect();
  choose(Math.floor(((event.clientX - left) / width) * tokens.length));
};
byId("tokens").onclick = (event) => {
  const index = tokens.findIndex((token) => token.span === event.target);
  if (index >= 0) choose(index);
};
byId("tokens").onkeydown = (event) => {
  if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  choose(MOVES[event.key]());
};
