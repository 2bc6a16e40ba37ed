/** @import { Run } from "./run.js" */
import { h } from "./dom.js";

/** @typedef {string | number | null | undefined} Cell */

/** @param {string} name @param {string} type @param {string} text */
function save(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {Cell} cell */
function csvCell(cell) {
  if (typeof cell !== "string") return String(cell ?? "");
  // A spreadsheet runs a cell that starts like a formula, quoted or not.
  const text = /^\s*[=+\-@＝＋－＠]|^[\t\r\n]/.test(cell) ? `'${cell}` : cell;
  return `"${text.replaceAll('"', '""')}"`;
}

/** @param {string} name @param {Cell[][]} rows */
export function saveCsv(name, rows) {
  // The byte-order mark makes Excel read the file as UTF-8.
  save(name, "text/csv", `\ufeff${rows.map((row) => `${row.map(csvCell).join(",")}\r\n`).join("")}`);
}

/** @param {string} name @param {unknown} data */
export function saveJson(name, data) {
  /** @param {string} _ @param {unknown} value */
  const keepNonFinite = (_, value) => (typeof value === "number" && !Number.isFinite(value) ? String(value) : value);
  save(name, "application/json", JSON.stringify(data, keepNonFinite));
}

/** One row for each record, never thinned. @param {Run[]} runs */
export function downloadCsv(runs) {
  const fields = [...new Set(runs.flatMap((run) => [...run.columns.keys()]))];
  const rows = runs.flatMap((run) =>
    run
      .spread(run.verdicts)
      .map((verdict, index) => [run.name, verdict, ...fields.map((field) => run.column(field)[index])]),
  );
  saveCsv("convergence.csv", [["run", "verdict", ...fields], ...rows]);
}

/** @param {Run[]} runs */
export function downloadJson(runs) {
  const described = runs.map((run) => ({
    name: run.name,
    verdict: run.latest?.verdict ?? "unknown",
    findings: run.latest?.findings ?? [],
    setup: run.latest?.setup ?? null,
    interventions: run.interventions,
    notes: Object.fromEntries(run.notes),
    skipped: run.skipped,
    columns: { ...Object.fromEntries(run.columns), verdict: run.spread(run.verdicts) },
  }));
  saveJson("convergence.json", { version: 1, runs: described });
}
