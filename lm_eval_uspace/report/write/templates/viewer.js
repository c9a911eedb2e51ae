"use strict";
// The trace viewer. Model and user text reaches the page only through textContent.

const KINDS = [
  ["ambiguity", "230, 159, 0"],
  ["incompleteness", "86, 180, 233"],
  ["conflicting evidence", "204, 101, 167"],
  ["general", "0, 158, 115"],
];
// See Shown.signals in viewer.py.
const BYTES = 6, CONE_SCALE = 90, ENTROPY_SCALE = 20;
const CONE_LOW = 0.627, CONE_HIGH = 2.627, ENTROPY_HIGH = 4;

const byId = (id) => document.getElementById(id);
const traces = JSON.parse(byId("data").textContent);
let tokens = [];

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function verdict(trace) {
  const word = trace.right ? "right" : "wrong";
  return element("b", `${word} `, word);
}

function unpack(trace) {
  const bytes = Uint8Array.from(atob(trace.signals), (char) => char.charCodeAt(0));
  const positions = trace.positions.flatMap(([start, end]) =>
    Array.from({ length: end - start }, (_, i) => start + i));
  return trace.pieces.map((piece, i) => {
    const [a, b, c, d, cone, entropy] = bytes.subarray(i * BYTES, (i + 1) * BYTES);
    const position = positions[i], isReadout = position === trace.readout;
    const span = element("span", piece, isReadout ? "readout" : "");
    const shares = [a, b, c, d];
    return { span, position, isReadout, shares, cone: cone / CONE_SCALE, entropy: entropy / ENTROPY_SCALE };
  });
}

// Fixed scales, so that a shade means the same in every trace.
function strength(token, shade) {
  if (token.cone === 0) return 0; // The state was not usable.
  const cone = Math.max(0, token.cone - CONE_LOW) / (CONE_HIGH - CONE_LOW);
  return Math.min(1, shade === "entropy" ? token.entropy / ENTROPY_HIGH : cone * cone);
}

function colour(token, shade) {
  const kind = KINDS[token.shares.indexOf(Math.max(...token.shares))];
  return `rgba(${kind[1]}, ${(0.75 * strength(token, shade)).toFixed(2)})`;
}

function paint() {
  const shade = byId("shade").value;
  for (const token of tokens) token.span.style.backgroundColor = colour(token, shade);
  const strip = byId("strip"), pen = strip.getContext("2d"), step = tokens.length / strip.width;
  pen.clearRect(0, 0, strip.width, strip.height);
  for (let x = 0; x < strip.width; x++) {
    // A column stacks its tokens, grouped by colour, so a long trace shows each kind's share.
    const first = Math.floor(x * step);
    const own = tokens.slice(first, Math.max(first + 1, Math.floor((x + 1) * step)));
    own.map((token) => colour(token, shade)).sort().forEach((fill, i) => {
      pen.fillStyle = fill;
      pen.fillRect(x, (i * strip.height) / own.length, 1, strip.height / own.length);
    });
  }
  const readout = (tokens.findIndex((token) => token.isReadout) + 0.5) / step;
  pen.fillStyle = "#1c242c";
  pen.fillRect(Math.min(readout - 1, strip.width - 3), 0, 3, strip.height);
}

function describe(token) {
  if (!token) return;
  const shares = KINDS.map(([name], i) => `${name} ${token.shares[i]}%`).join(", ");
  const doubt = token.cone ? `${shares}; a_cone ${token.cone.toFixed(1)}` : "no usable state";
  const name = `Token ${(token.position + 1).toLocaleString("en")}${token.isReadout ? ", the read-out" : ""}`;
  byId("token").textContent = `${name}: ${doubt}; entropy ${token.entropy.toFixed(1)}`;
}

function goTo(token) {
  byId("tokens").scrollTop = token.span.offsetTop - byId("tokens").clientHeight / 2;
  describe(token);
}

function show(trace, button) {
  for (const other of byId("choices").querySelectorAll("button")) {
    other.setAttribute("aria-pressed", other === button);
  }
  for (const field of ["facts", "question", "gold"]) byId(field).textContent = trace[field];
  byId("answer").replaceChildren(verdict(trace), trace.answer);
  tokens = unpack(trace);
  const content = document.createDocumentFragment();
  const gap = (n) => n > 0 && content.append(element("div", `${n.toLocaleString("en")} tokens not shown`, "gap"));
  let next = 0;
  for (const token of tokens) {
    gap(token.position - next);
    content.append(token.span);
    next = token.position + 1;
  }
  gap(trace.total - next);
  paint();
  byId("tokens").replaceChildren(content);
  byId("tokens").scrollTop = 0;
  describe(tokens.find((token) => token.isReadout));
}

for (const [name, rgb] of KINDS) {
  const key = element("span", name);
  key.style.backgroundColor = `rgba(${rgb}, 0.55)`;
  byId("legend").append(key, " ");
}
traces.forEach((trace, i) => {
  if (trace.group !== traces[i - 1]?.group) byId("choices").append(element("h4", trace.group));
  const button = element("button", "");
  button.append(verdict(trace), trace.label);
  button.onclick = () => show(trace, button);
  byId("choices").append(button);
});
byId("shade").onchange = paint;
byId("jump").onclick = () => goTo(tokens.find((token) => token.isReadout));
byId("strip").onclick = (event) => {
  const share = Math.max(0, event.offsetX) / event.target.offsetWidth;
  goTo(tokens[Math.floor(share * tokens.length)]);
};
byId("tokens").onmouseover = (event) => describe(tokens.find((token) => token.span === event.target));
byId("choices").querySelector("button").click();
