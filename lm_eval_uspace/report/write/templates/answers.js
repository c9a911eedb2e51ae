
// The table of all answers, and one answer's own view. See answers.py for the data.

const PAGE_ROWS = 25, ALIASES_IN_VIEW = 6, DOUBLE_CLICK_MS = 250;
const VERDICTS = new Map([[1, "right"], [0, "wrong"], [null, "none"]]);
const SIGNS = { right: "\u2713", wrong: "\u2717", none: "\u2013" };
const STATUSES = {
  truncated: "It hit the token budget, so it is not scored.",
  no_marker: "It never ended its thinking, so it is not scored.",
  multi_marker: "It ended its thinking more than once, so it is not scored.",
  no_answer: "No answer could be read from it, so it is not scored.",
  non_finite: "The model's numbers were not finite, so it is not scored.",
  ungraded: "It has no verdict yet.",
};

const data = JSON.parse(byId("data").textContent);
const answers = data.rows.map(([cell, id, status, right, scores, asked, text = "", reason], index) => {
  const [model, task, seed] = data.cells[cell];
  const [question, golds, goldCount, hasGold] = data.questions[asked] ?? ["", [], 0];
  return {
    model, task, seed, id, status, scores, question, golds, goldCount, hasGold, text,
    verdict: VERDICTS.get(right), reason: data.reasons[reason] ?? "", trace: data.traces[index],
  };
});
let matching = answers, firstRow = 0, opening;

const shortened = (text, limit) => (text.length > limit ? `${text.slice(0, limit)}...` : text);
// Without accents, case and punctuation, since a typed quote or dash is seldom the text's own.
const folded = (text) => text.replace(/[\u00b4\u02bc`]/g, "'").normalize("NFKD").replace(/\p{Pd}/gu, " ").replace(/[\p{M}\p{P}]/gu, "").toLowerCase();
const shownValue = (value) => (value === null ? "n/a" : String(Number.isInteger(value) ? value : Number(value.toPrecision(4))));
const nameOf = (one) => [one.model, one.task, one.seed && `seed ${one.seed}`, `item ${one.id}`].filter(Boolean).join(", ");

// By name and not by place, so that a link still holds in a later report of the same run.
function linkOf({ model, task, seed, id }) {
  return `#${new URLSearchParams({ answer: id, model, task, seed })}`;
}

function anchor(one) {
  const link = Object.assign(element("a", shortened(one.question, 160) || `Item ${one.id}`), { href: linkOf(one) });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openAnswer(one);
  };
  return link;
}

// An open answer is one step of the history, so that Back closes it. Closing takes that step away.
function openAnswer(one) {
  history.pushState({ isOurs: true }, "", linkOf(one));
  showAnswer(one);
}

function verdictOf(one) {
  const word = one.verdict === "none" ? one.status.replace("_", " ") : one.verdict;
  return element("b", `${SIGNS[one.verdict]} ${word}`, one.verdict);
}

function termButton(k) {
  const button = element("button", data.scores[k][1], "term");
  button.setAttribute("popovertarget", `term-${k}`);
  return button;
}

function filter() {
  const words = folded(byId("search").value).split(/\s+/).filter(Boolean);
  const wanted = ["model", "task", "verdict", "status"]
    .filter((field) => byId(field).selectedIndex > 0)
    .map((field) => [field, byId(field).value]);
  matching = answers.filter((one) => wanted.every(([field, value]) => one[field] === value)
    && words.every((word) => (one.searched ??= folded([one.id, one.question, one.text, ...one.golds].join("\n"))).includes(word)));
  const k = Number(byId("sort").value), sign = Number(byId("order").value);
  // An answer without the score comes last in either order.
  matching.sort(({ scores: { [k]: a } }, { scores: { [k]: b } }) =>
    (a === null) - (b === null) || sign * ((a > b) - (a < b)));
  byId("sorted").replaceChildren(termButton(k));
  byId("sorted").setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  showPage(0);
}

function showPage(first) {
  if (first < 0 || (first && first >= matching.length)) return;
  firstRow = first;
  const shown = matching.slice(first, first + PAGE_ROWS), k = Number(byId("sort").value);
  byId("rows").replaceChildren(...shown.map((one) => {
    const row = element("tr"), texts = element("td", "", "words"), verdict = element("td", "", "words");
    const link = anchor(one);
    texts.append(link, element("p", shortened(one.text, 160)));
    if (data.cells.length > 1) texts.append(element("small", nameOf(one)));
    verdict.append(verdictOf(one));
    row.append(texts, verdict, element("td", shownValue(one.scores[k])));
    row.onclick = (event) => {
      clearTimeout(opening);
      if (event.target === link || event.detail > 1 || !getSelection().isCollapsed) return;
      // It may be the first click of two that select a word.
      opening = setTimeout(() => openAnswer(one), DOUBLE_CLICK_MS);
    };
    return row;
  }));
  byId("count").textContent = shown.length
    ? `${counted(first + 1)} to ${counted(first + shown.length)} of ${counted(matching.length)} answers`
    : "No answer matches.";
  // A disabled button would drop the keyboard's focus.
  byId("earlier").setAttribute("aria-disabled", first === 0);
  byId("later").setAttribute("aria-disabled", first + PAGE_ROWS >= matching.length);
}

function showGold({ golds, goldCount, hasGold }) {
  // An item with only aliases has no one gold, so no alias may pass for it.
  const inView = hasGold ? golds.slice(0, 1) : golds.slice(0, ALIASES_IN_VIEW), rest = golds.slice(inView.length);
  const opener = hasGold || goldCount < 2 ? "" : `One of ${counted(goldCount)} accepted: `;
  byId("gold").replaceChildren(goldCount ? opener + inView.join("; ") : "None is known here.");
  if (goldCount > inView.length) {
    const more = element("details"), cut = goldCount > golds.length ? "; ..." : "";
    more.append(element("summary", `${counted(goldCount - inView.length)} more that count as right`), rest.join("; ") + cut);
    byId("gold").append(more);
  }
}

function showAnswer(one) {
  byId("about").textContent = nameOf(one);
  byId("question").textContent = one.question || "Not known here.";
  byId("answer").textContent = one.text || "No text is known here.";
  showGold(one);
  byId("reason").replaceChildren(verdictOf(one), `. ${[STATUSES[one.status], one.reason].filter(Boolean).join(" ")}`);
  byId("link").href = linkOf(one);
  byId("scores").replaceChildren(...one.scores.flatMap((value, k) => {
    const name = element("dt");
    name.append(termButton(k));
    return value === null ? [] : [name, element("dd", shownValue(value))];
  }));
  // All outside an open dialog is inert, and the meanings must be readable from within it.
  byId("detail").append(byId("meanings"));
  if (!byId("detail").open) byId("detail").showModal();
  byId("trace").hidden = !one.trace;
  if (one.trace) showTrace(one.trace);
  byId("detail").scrollTop = 0;
}

function followLink() {
  const asked = new URLSearchParams(location.hash.slice(1));
  if (!asked.has("answer")) {
    byId("detail").close();
    const part = byId(location.hash.slice(1));
    if (part instanceof HTMLDetailsElement) part.open = true;
    return;
  }
  const one = answers.find((own) => own.id === asked.get("answer")
    && ["model", "task", "seed"].every((field) => own[field] === asked.get(field)));
  if (one) return showAnswer(one);
  byId("answers").open = true;
  byId("count").textContent = "The answer that this link names is not on this page.";
  byId("answers").scrollIntoView();
}

for (const field of ["model", "task", "verdict", "status"]) {
  const values = [...new Set(answers.map((one) => one[field]))].sort();
  byId(field).append(new Option("all", ""), ...values.map((value) => new Option(value, value)));
}
byId("sort").append(...data.scores.map(([key, name], k) => new Option(name, k, false, key === "ulens")));
for (const id of ["search", "model", "task", "verdict", "status", "sort", "order"]) byId(id).oninput = filter;
for (const [id, step] of [["earlier", -PAGE_ROWS], ["later", PAGE_ROWS]]) {
  byId(id).onclick = () => {
    const before = firstRow;
    showPage(firstRow + step);
    if (firstRow !== before) byId("count").scrollIntoView();
  };
}
for (const [heading, indexes] of data.picks) {
  const list = element("ul");
  for (const index of indexes) {
    list.append(element("li"));
    list.lastChild.append(verdictOf(answers[index]), " ", anchor(answers[index]));
  }
  byId("picks").append(element("h3", heading), list);
}
byId("detail").onclose = () => {
  if (byId("detail").open) return; // Another answer has been opened since.
  document.body.append(byId("meanings"));
  if (!location.hash.startsWith("#answer=")) return;
  if (history.state?.isOurs) history.back();
  else history.replaceState(null, "", location.href.split("#")[0]);
};
// A click beside an open meaning only closes it, and must not reach what lies beneath.
let wasOpen = false;
addEventListener("pointerdown", (event) => {
  const meaning = document.querySelector(":popover-open");
  wasOpen = Boolean(meaning) && !meaning.contains(event.target);
}, true);
addEventListener("click", (event) => {
  if (wasOpen && event.detail) {
    event.preventDefault();
    event.stopPropagation();
  }
  wasOpen = false;
}, true);
addEventListener("hashchange", followLink);
filter();
followLink();
