
// The folded parts of report.html and its wide tables. `byId` comes from viewer.js, which precedes
// this file in the same script.

// Open the part with this id and every fold around it, and scroll to it.
function reveal(id) {
  const part = byId(id);
  if (!part) return;
  for (let fold = part.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
  }
  part.scrollIntoView();
}

// A link to the fragment that the URL already has causes no "hashchange", so the click must do it.
for (const link of document.querySelectorAll('main a[href^="#model-"]')) {
  link.addEventListener("click", () => reveal(link.hash.slice(1)));
}

// Each table's box follows a hint, which shows while the table is wider than the box.
// A box changes its size when its fold opens, and when the window does.
const widthObserver = new ResizeObserver((changes) => {
  for (const { target: box } of changes) {
    box.previousElementSibling.hidden = box.scrollWidth <= box.clientWidth + 1;
  }
});
for (const box of document.querySelectorAll(".scroll")) widthObserver.observe(box);
