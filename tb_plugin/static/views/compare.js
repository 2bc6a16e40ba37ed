/** @import { Dashboard } from "../dashboard.js" */
/** @import { Run } from "../run.js" */
/** @import { View } from "../types.js" */
import { loss } from "../charts.js";
import { dropDown, fill, h } from "../dom.js";
import { batchSize, NOT_MEASURED, number, whole, words } from "../format.js";
import { runLabel, verdictBadge, verdictRank } from "../labels.js";
import { lineChart } from "../line_chart.js";

/**
 * @typedef {object} TableColumn
 * @property {string} id
 * @property {string} title
 * @property {(run: Run) => string | number | null | undefined} value What the column sorts by.
 * @property {(run: Run, dashboard: Dashboard) => Node | string} [show]
 * @property {boolean} [prose]
 */

/** A field of the last record: an older value would hide that a run has since blown up. @param {string} id @param {string} title @returns {TableColumn} */
const gauge = (id, title) => ({ id, title, value: (run) => run.column(id).at(-1) });

/** @type {TableColumn[]} */
const COLUMNS = [
  {
    id: "run",
    title: "Run",
    prose: true,
    value: (run) => run.name,
    show: (run, dashboard) => runLabel(dashboard, run),
  },
  {
    id: "verdict",
    title: "Verdict",
    prose: true,
    value: ({ latest }) => latest && verdictRank(latest.verdict),
    show: ({ latest }) => (latest ? verdictBadge(latest.verdict) : NOT_MEASURED),
  },
  { id: "optimizer", title: "Optimizer", prose: true, value: ({ latest }) => latest?.setup.optimizer || null },
  {
    id: "batch_size",
    title: "Batch size",
    value: ({ latest }) => latest?.setup.batch_size,
    show: ({ latest }) => (latest ? batchSize(latest.setup) : NOT_MEASURED),
  },
  gauge("learning_rate", "Rate"),
  { ...gauge("step", "Step"), show: ({ latest }) => (latest ? whole(latest.step) : NOT_MEASURED) },
  gauge("loss", "Loss"),
  gauge("sharpness", "Sharpness"),
  {
    id: "cost",
    title: "Monitoring cost",
    value: (run) => run.last("cost"),
    show: (run) => (run.last("cost") === null ? NOT_MEASURED : `${(Number(run.last("cost")) * 100).toFixed(1)}%`),
  },
];

const NOT_CURVES = /^(step|wall_time|phase)$|_(error|residual|low|high|bound)$|^noise_scale$/;
const collator = new Intl.Collator("en", { numeric: true });

/** A sortable table of the runs, and any one measure of all of them. @param {Dashboard} dashboard @returns {View} */
export function compare(dashboard) {
  const table = h("table", { id: "comparison" });
  const measure = dropDown("Compare", (compared) => dashboard.set({ compared }));
  const charts = [
    lineChart(dashboard, () => loss),
    lineChart(dashboard, () => {
      const field = dashboard.state.compared;
      const help = "One line for each run; drag to zoom every chart, and double-click to zoom out.";
      const lines = (/** @type {Run} */ run) => [
        { label: words(field), values: run.column(field), style: /** @type {const} */ ("solid") },
      ];
      return {
        id: "compared",
        title: words(field),
        help,
        scale: field === "realised_learning_rate" ? "linear" : "log",
        fields: [field],
        lines,
      };
    }),
  ];
  charts[1].element.querySelector(".actions")?.prepend(measure.element);
  const help = h(
    "p",
    { class: "help" },
    "Values of each run's last record. Monitoring cost is the share of wall time spent measuring.",
  );
  return {
    element: h(
      "div",
      { class: "view" },
      h("section", { class: "card" }, h("header", {}, h("h3", {}, "Runs"), help), h("div", { class: "table" }, table)),
      h(
        "div",
        { class: "grid" },
        charts.map((chart) => chart.element),
      ),
    ),
    async update() {
      const head = h(
        "tr",
        {},
        COLUMNS.map((column) => heading(dashboard, column)),
      );
      fill(
        table,
        h("thead", {}, head),
        h(
          "tbody",
          {},
          sorted(dashboard).map((run) => row(dashboard, run)),
        ),
      );
      const fields = new Set([...dashboard.shown.flatMap((run) => [...run.columns.keys()]), dashboard.state.compared]);
      const options = [...fields].filter((field) => !NOT_CURVES.test(field)).sort();
      measure.show(
        options.map((field) => [field, words(field)]),
        dashboard.state.compared,
      );
      for (const chart of charts) await chart.update();
    },
  };
}

/** Runs without a value, or with NaN, come last in either direction. @param {Dashboard} dashboard */
function sorted({ shown, state: { sort } }) {
  const { value } = COLUMNS.find((column) => column.id === sort.column) ?? COLUMNS[0];
  const lacks = (/** @type {Run} */ run) => Number((value(run) ?? null) === null || Number.isNaN(value(run)));
  return shown.toSorted((a, b) => {
    const [x, y] = [value(a), value(b)];
    const order = typeof x === "string" ? collator.compare(x, String(y)) : Number(x) - Number(y);
    return lacks(a) - lacks(b) || (sort.descending ? -order : order) || 0;
  });
}

/** @param {Dashboard} dashboard @param {TableColumn} column */
function heading(dashboard, { id, title, prose }) {
  const { column, descending } = dashboard.state.sort;
  const onclick = () => dashboard.set({ sort: { column: id, descending: column === id && !descending } });
  const order = column === id && (descending ? "descending" : "ascending");
  return h(
    "th",
    { scope: "col", class: prose && "prose", "aria-sort": order },
    h("button", { "data-key": id, onclick }, title),
  );
}

/** @param {Dashboard} dashboard @param {Run} run */
function row(dashboard, run) {
  return h(
    "tr",
    {},
    COLUMNS.map((column) => {
      const value = column.value(run);
      const content = column.show?.(run, dashboard) ?? (typeof value === "string" ? value : number(value));
      const why = content === NOT_MEASURED && `Not measured. ${run.whyMissing(column.id)}`;
      return h("td", { class: column.prose && "prose", title: why }, content);
    }),
  );
}
