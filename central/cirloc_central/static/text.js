// Numbers, times and names as text. Names come from users' files, so they never become markup.

export const $ = (id) => document.getElementById(id);

export function element(kind, textContent = "", className = "") {
  return Object.assign(document.createElement(kind), { textContent, className });
}

// Left alone, an unchanged text costs no layout and stays selected.
export function setText(node, text, className = node.className) {
  if (node.textContent !== text) node.textContent = text;
  if (node.className !== className) node.className = className;
}

// Each of `rows` is a list of cells, and a cell is [text, class].
export function fillTable(body, rows) {
  while (body.rows.length > rows.length) body.lastChild.remove();
  rows.forEach((cells, index) => {
    const row = body.children[index] ?? body.insertRow();
    while (row.cells.length > cells.length) row.lastChild.remove();
    cells.forEach(([text, className = ""], i) => setText(row.cells[i] ?? row.insertCell(), text, className));
  });
}

export function onRowClick(body, act) {
  body.onclick = ({ target }) => target.closest("tr") && act(target.closest("tr").sectionRowIndex);
}

const formats = [0, 1, 2].map((digits) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits, signDisplay: "negative" }));

export const number = (value, digits = 0) => (Number.isFinite(value) ? formats[digits].format(value) : "–");

// Without this, a name that runs from right to left would reverse the numbers after it.
export const isolated = (name) => `\u2068${name}\u2069`;

export function duration(ms) {
  const s = ms / 1000;
  return s < 120 ? `${s < 3 ? Number(s.toPrecision(2)) : number(s)} s` : s < 7200 ? `${number(s / 60)} min` : `${number(s / 3600)} h`;
}

// As 2027-01-15T08:00:00, in the browser's time zone.
export function localTime(ms) {
  return new Date(ms - 60000 * new Date(ms).getTimezoneOffset()).toISOString().slice(0, 19);
}

// With the date only if that is not today.
export function shortTime(ms) {
  const [date, time] = localTime(ms).split("T");
  return localTime(Date.now()).startsWith(date) ? time : `${date} ${time}`;
}
