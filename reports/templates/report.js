// Filters the page, and sorts and exports each table that has a data-name.
"use strict";
const SHOWN_ROWS = Number(document.body.dataset.shownRows);
const filter = document.getElementById("filter");
const collator = new Intl.Collator("en", { numeric: true });
const textOf = (node) => node.textContent.replace(/\s+/g, " ").trim();
const matches = (text, words) => words.every((word) => text.includes(word));
const wanted = () => filter.value.toLowerCase().split(/\s+/).filter(Boolean);
const numberIn = (text) => (text === "" ? NaN : Number(text.replaceAll(",", "")));

// A spreadsheet runs a cell that begins like a formula, and turns 1E5 or 3-4 into a number or date.
function asText(text) {
  const isTempting = /^[=+\-@\t\r]|^[\d\s.,:/%+eE-]*\d[\d\s.,:/%+eE-]*$|^(true|false)$/i.test(text);
  return `"${isTempting ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

class Table {
  constructor(element) {
    this.element = element;
    this.heads = [...element.tHead.rows[0].cells];
    this.rows = [...element.tBodies[0].children].map((row) => {
      const cells = [...row.children].map(textOf);
      return { row, cells, text: cells.join(" ").toLowerCase() };
    });
    this.count = document.createElement("span");
    const bar = document.createElement("p");
    const button = document.createElement("button");
    bar.className = "quiet";
    button.textContent = "Export CSV";
    button.addEventListener("click", () => this.download());
    bar.append(button, " ", this.count);
    element.parentElement.before(bar);
    this.heads.forEach((head, column) => {
      head.tabIndex = 0;
      head.addEventListener("click", () => this.sort(column));
      head.addEventListener("keydown", (event) => event.key === "Enter" && this.sort(column));
    });
  }

  isNumber(column) {
    return this.heads[column].classList.contains("number");
  }

  // Only a screenful of a long table is in the document.
  show() {
    const words = wanted();
    this.matching = this.rows.filter((entry) => matches(entry.text, words));
    const shown = this.matching.slice(0, SHOWN_ROWS).map((entry) => entry.row);
    shown.forEach((row) => (row.hidden = false));
    this.element.tBodies[0].replaceChildren(...shown);
    const first = shown.length < this.matching.length ? `; the first ${shown.length} are shown` : "";
    this.count.textContent = `${this.matching.length} of ${this.rows.length} rows${first}`;
  }

  sort(column) {
    const sign = this.heads[column].ariaSort === "ascending" ? -1 : 1;
    this.heads.forEach((head) => (head.ariaSort = null));
    this.heads[column].ariaSort = sign > 0 ? "ascending" : "descending";
    const order = this.isNumber(column) ? (a, b) => numberIn(a) - numberIn(b) : collator.compare;
    this.rows.sort(({ cells: { [column]: a } }, { cells: { [column]: b } }) =>
      a === "" || b === "" ? (a === "") - (b === "") : sign * order(a, b),
    );
    this.show();
  }

  download() {
    const cell = (text, column) =>
      text === "" ? "" : this.isNumber(column) ? String(numberIn(text)) : asText(text);
    const lines = [this.heads.map((head) => asText(textOf(head)))];
    for (const entry of this.matching) lines.push(entry.cells.map(cell));
    // The mark tells a spreadsheet that this is UTF-8.
    const text = "\ufeff" + lines.map((cells) => cells.join(",") + "\r\n").join("");
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    link.download = `${this.element.dataset.name}.csv`;
    link.click();
  }
}

const tables = [...document.querySelectorAll("table[data-name]")].map((one) => new Table(one));
const blocks = [...document.querySelectorAll("[data-filter]")];

function apply() {
  const words = wanted();
  tables.forEach((table) => table.show());
  for (const block of blocks) block.hidden = !matches(block.dataset.filter.toLowerCase(), words);
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector("article:not([hidden])");
  }
}

filter.hidden = false;
filter.addEventListener("input", apply);
apply();
