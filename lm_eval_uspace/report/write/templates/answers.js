
// The searchable table of all answers in report.html, and the dialog that shows one of them.
// `answer_table` in answers.py describes the data. `byId`, `counted`, `element` and `showTrace`
// come from viewer.js and `reveal` from folds.js, which precede this file in the same script.

const PAGE_ROWS = 25;
const ALIASES_IN_VIEW = 6;
const DOUBLE_CLICK_MS = 250;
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
// One object for each answer, with the indexes in its row replaced by what they refer to.
const answers = data.rows.map(([cell, id, status, right, scores, prediction, asked, text = "", reason], index) => {
  const [model, task, seed] = data.cells[cell];
  const [question, golds, goldCount, hasGold] = data.questions[asked] ?? ["", [], 0];
  return {
    model, task, seed, id, status, scores, question, golds, goldCount, hasGold, text, prediction,
    verdict: VERDICTS.get(right), reason: data.reasons[reason] ?? "", trace: data.traces[index],
  };
});
// Every id and every model's name, in lower case.
const names = new Set(answers.flatMap((answer) => [answer.id.toLowerCase(), answer.model.toLowerCase()]));
let matching = answers; // The answers that pass the search and the filters.
let firstRow = 0; // The index in `matching` at which the shown page starts.
let opening; // The timer that opens a clicked row.

const shortened = (text, limit) => (text.length > limit ? `${text.slice(0, limit)}...` : text);
// Normalise text for the search.
// Accents, case and punctuation go, since a typed quote or dash is seldom the text's own.
const folded = (text) => text.replace(/[\u00b4\u02bc`]/g, "'").normalize("NFKD").replace(/\p{Pd}/gu, " ").replace(/[\p{M}\p{P}]/gu, "").toLowerCase();
// Format a score, with four significant digits unless it is a whole number.
const shownValue = (value) => (value === null ? "n/a" : String(Number.isInteger(value) ? value : Number(value.toPrecision(4))));
const nameOf = (answer) => [answer.model, answer.task, answer.seed && `seed ${answer.seed}`, `item ${answer.id}`].filter(Boolean).join(", ");

// Return the URL fragment that opens an answer.
// The answer is named by its id, so that a link still holds in a later report of the same run.
function linkOf({ model, task, seed, id }) {
  return `#${new URLSearchParams({ answer: id, model, task, seed })}`;
}

// Return a link that opens an answer. With a modifier key, the browser handles it as usual.
function anchor(answer) {
  const link = Object.assign(element("a", shortened(answer.question, 160) || `Item ${answer.id}`), { href: linkOf(answer) });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openAnswer(answer);
  };
  return link;
}

// Open an answer's dialog.
// An open answer is one step of the history, so that Back closes it. Closing takes that step away.
function openAnswer(answer) {
  history.pushState({ isOurs: true }, "", linkOf(answer));
  showAnswer(answer);
}

// Return an element with an answer's verdict or, if it has none, its status.
function verdictOf(answer) {
  const word = answer.verdict === "none" ? answer.status.replace("_", " ") : answer.verdict;
  return element("b", `${SIGNS[answer.verdict]} ${word}`, answer.verdict);
}

// Return a button that shows the definition of the score with index `k`.
function termButton(k) {
  const button = element("button", data.scores[k][1], "term");
  button.setAttribute("popovertarget", `term-${k}`);
  return button;
}

const isNamed = (answer, term) => answer.id.toLowerCase() === term || answer.model.toLowerCase() === term;

// Split the typed search into terms, in lower case. An id or a name with spaces stays one term.
function searchTerms() {
  const typed = byId("search").value.trim().toLowerCase();
  const terms = names.has(typed) ? [typed] : typed.split(/\s+/);
  return terms.filter(Boolean).map((term) => ({ term, words: folded(term).split(/\s+/).filter(Boolean) }));
}

// Return whether an answer matches one term of the search.
// A whole id or model name does not match a longer one, so that "12" does not find the id 112.
function matches(answer, { term, words }) {
  if (isNamed(answer, term)) return true;
  // Normalising is slow, so it is done on the first search and then kept.
  answer.texts ??= folded([answer.question, answer.text, answer.prediction, ...answer.golds].join("\n"));
  answer.names ??= folded([answer.id, answer.model, answer.task].join("\n"));
  if (names.has(term)) return words.length > 0 && words.every((word) => answer.texts.includes(word));
  return words.every((word) => answer.texts.includes(word) || answer.names.includes(word));
}

// Apply the search, the filters and the sort order, and show the first page of the result.
function filter() {
  const terms = searchTerms();
  const wanted = ["model", "task", "verdict", "status"]
    .filter((field) => byId(field).selectedIndex > 0)
    .map((field) => [field, byId(field).value]);
  matching = answers.filter((answer) => wanted.every(([field, value]) => answer[field] === value)
    && terms.every((term) => matches(answer, term)));
  for (const answer of matching) answer.timesNamed = terms.filter(({ term }) => isNamed(answer, term)).length;
  const k = Number(byId("sort").value);
  const sign = Number(byId("order").value);
  // An answer that the search names comes first, and one without the score last in either order.
  matching.sort((first, second) => {
    if (first.timesNamed !== second.timesNamed) return second.timesNamed - first.timesNamed;
    const a = first.scores[k];
    const b = second.scores[k];
    if (a === b) return 0;
    if (a === null) return 1;
    if (b === null) return -1;
    return a > b ? sign : -sign;
  });
  byId("sorted").replaceChildren(termButton(k));
  byId("sorted").setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  showPage(0);
}

// Show the matching answers from the index `first` on. An index out of range is ignored.
function showPage(first) {
  if (first < 0 || (first && first >= matching.length)) return;
  firstRow = first;
  const shown = matching.slice(first, first + PAGE_ROWS);
  const k = Number(byId("sort").value);
  byId("rows").replaceChildren(...shown.map((answer) => {
    const row = element("tr");
    const texts = element("td", "", "words");
    const verdict = element("td", "", "words");
    const link = anchor(answer);
    texts.append(link, element("p", answer.prediction ? `Prediction: ${answer.prediction}` : shortened(answer.text, 160)));
    if (data.cells.length > 1) texts.append(element("small", nameOf(answer)));
    verdict.append(verdictOf(answer));
    row.append(texts, verdict, element("td", shownValue(answer.scores[k])));
    row.onclick = (event) => {
      clearTimeout(opening);
      if (event.target === link || event.detail > 1 || !getSelection().isCollapsed) return;
      // It may be the first click of two that select a word.
      opening = setTimeout(() => openAnswer(answer), DOUBLE_CLICK_MS);
    };
    return row;
  }));
  byId("count").textContent = shown.length
    ? `${counted(first + 1)} to ${counted(first + shown.length)} of ${counted(matching.length)} answers`
    : `No answer matches${data.is_sample ? " in this sample. items.csv has every answer" : ""}.`;
  // A disabled button would drop the keyboard's focus.
  byId("earlier").setAttribute("aria-disabled", first === 0);
  byId("later").setAttribute("aria-disabled", first + PAGE_ROWS >= matching.length);
}

// Show an item's gold in the dialog, with the other accepted answers folded beneath it.
function showGold({ golds, goldCount, hasGold }) {
  // An item with only aliases has no one gold, so no alias may pass for it.
  const inView = hasGold ? golds.slice(0, 1) : golds.slice(0, ALIASES_IN_VIEW);
  const rest = golds.slice(inView.length);
  const opener = hasGold || goldCount < 2 ? "" : `One of ${counted(goldCount)} accepted: `;
  byId("gold").replaceChildren(goldCount ? opener + inView.join("; ") : "None is known here.");
  if (goldCount > inView.length) {
    const more = element("details");
    const cut = goldCount > golds.length ? "; ..." : "";
    more.append(element("summary", `${counted(goldCount - inView.length)} more that count as right`), rest.join("; ") + cut);
    byId("gold").append(more);
  }
}

// Fill the dialog with an answer, and show it.
function showAnswer(answer) {
  byId("about").textContent = nameOf(answer);
  byId("question").textContent = answer.question || "Not known here.";
  byId("answer").textContent = answer.text || answer.prediction || "No text is known here.";
  showGold(answer);
  byId("reason").replaceChildren(verdictOf(answer), `. ${[STATUSES[answer.status], answer.reason].filter(Boolean).join(" ")}`);
  byId("link").href = linkOf(answer);
  byId("scores").replaceChildren(...answer.scores.flatMap((value, k) => {
    const name = element("dt");
    name.append(termButton(k));
    return value === null ? [] : [name, element("dd", shownValue(value))];
  }));
  // All outside an open dialog is inert, and the meanings must be readable from within it.
  byId("detail").append(byId("meanings"));
  if (!byId("detail").open) byId("detail").showModal();
  byId("trace").hidden = !answer.trace;
  if (answer.trace) showTrace(answer.trace);
  byId("detail").scrollTop = 0;
}

// Open the answer or the section that the URL's fragment names.
function followLink() {
  const asked = new URLSearchParams(location.hash.slice(1));
  if (!asked.has("answer")) {
    byId("detail").close();
    reveal(location.hash.slice(1));
    return;
  }
  const answer = answers.find((candidate) => candidate.id === asked.get("answer")
    && ["model", "task", "seed"].every((field) => candidate[field] === asked.get(field)));
  if (answer) return showAnswer(answer);
  byId("answers").open = true;
  byId("count").textContent = "The answer that this link names is not on this page.";
  byId("answers").scrollIntoView();
}

// Fill the controls and the lists of picks, and attach their handlers.
for (const field of ["model", "task", "verdict", "status"]) {
  const values = [...new Set(answers.map((answer) => answer[field]))].sort();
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
