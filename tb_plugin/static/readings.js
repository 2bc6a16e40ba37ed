/** @import { Dashboard } from "./dashboard.js" */
/** @import { Drawn } from "./line_chart.js" */
import { h } from "./dom.js";
import { NOT_MEASURED, number, whole, withError, words } from "./format.js";
import { runLabel } from "./labels.js";
import { nearest } from "./thin.js";

/**
 * The tooltip: each run's nearest record, unthinned.
 * @param {Dashboard} dashboard @param {Drawn[]} drawn @param {number} step
 * @param {string[]} fields Those whose notes are shown.
 */
export function readings(dashboard, drawn, step, fields) {
  const labels = [...new Set(drawn.flatMap(({ lines }) => lines.map((line) => line.label)))];
  const bandLabel = drawn.find(({ band }) => band)?.band?.label;
  const remarks = /** @type {HTMLElement[]} */ ([]);
  const rows = drawn.map(({ run, steps, lines, band, indices, stops }) => {
    const place = nearest(stops, step);
    const index = indices[place];
    for (const action of run.interventions) {
      if (action.step <= steps[index] && action.step > (stops[place - 1] ?? -Infinity) && remarks.length < 3) {
        remarks.push(h("p", {}, `${run.name}: ${words(action.kind)} at step ${whole(action.step)}`));
      }
    }
    for (const note of new Set(fields.map((field) => run.notesAt(index)[field]))) {
      if (note && remarks.length < 3) remarks.push(h("p", {}, `${run.name}: ${note}`));
    }
    const cells = labels.map((label) => {
      const line = lines.find((one) => one.label === label);
      return withError(line?.values[index] ?? undefined, line?.errors?.[index]);
    });
    if (bandLabel) {
      const [low, high] = [band?.low[index] ?? null, band?.high[index] ?? null];
      cells.push(high === null ? NOT_MEASURED : `${number(low)} to ${number(high)}`);
    }
    return h(
      "tr",
      {},
      h("th", {}, runLabel(dashboard, run)),
      [whole(steps[index]), ...cells].map((text) => h("td", {}, text)),
    );
  });
  const head = h(
    "tr",
    {},
    ["Run", "Step", ...labels, bandLabel && "Band"].map((text) => text && h("th", {}, text)),
  );
  return [h("table", {}, h("thead", {}, head), h("tbody", {}, rows)), ...remarks];
}
