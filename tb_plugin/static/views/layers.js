/** @import { Dashboard } from "../dashboard.js" */
/** @import { Table } from "../heat_map.js" */
/** @import { View } from "../types.js" */
import { dropDown, filterBox, h } from "../dom.js";
import { saveCsv } from "../download.js";
import { HeatMap } from "../heat_map.js";
import { lineChart } from "../line_chart.js";

/** @type {[field: string, title: string, scale: "log" | "linear", help: string][]} */
const MEASURES = [
  [
    "relative_update",
    "Relative update",
    "log",
    "A row far darker than its neighbours hardly learns; a far brighter one changes fastest.",
  ],
  [
    "effective_learning_rate",
    "Effective rate",
    "log",
    "Each layer's step per unit of gradient; rows differ only under an adaptive optimizer.",
  ],
  [
    "realised_learning_rate",
    "Realised rate",
    "linear",
    "How far one real step took each layer down its gradient; below 0 it went uphill.",
  ],
  [
    "gradient_norm",
    "Gradient norm",
    "log",
    "A steady fade or rise from the bottom row to the top is a vanishing or exploding gradient.",
  ],
  [
    "weight_norm",
    "Weight norm",
    "log",
    "The size of each layer's weights; a row that keeps brightening is running away.",
  ],
  [
    "curvature_share",
    "Share of curvature",
    "linear",
    "Bright rows hold the sharpest direction, and so set the limit on the rate.",
  ],
  [
    "activation_variance",
    "Activation variance",
    "log",
    "A steady fade or rise from the top row to the bottom is a signal that dies or blows up.",
  ],
  [
    "activation_mean",
    "Activation mean",
    "linear",
    "The mean output of each layer; a row that drifts far from the others is saturating.",
  ],
  [
    "dead_share",
    "Share of dead units",
    "linear",
    "Bright rows have many units that are inactive or saturated on every row of the sample.",
  ],
  [
    "duplicate_share",
    "Share of duplicate units",
    "linear",
    "Bright rows have many units that repeat another, in weights and in gradient.",
  ],
];

/** A measure by layer and step, and one layer's curve. @param {Dashboard} dashboard @returns {View} */
export function layers(dashboard) {
  const measure = () => MEASURES.find(([field]) => field === dashboard.state.measure) ?? MEASURES[0];
  /** @type {Table | undefined} */
  let table;
  const runs = dropDown("Run", (run) => dashboard.set({ run }));
  const measures = dropDown("Measure", (field) => dashboard.set({ measure: field }));
  const filter = filterBox("Filter layers (regex)", dashboard.state.layerFilter, (layerFilter) =>
    dashboard.set({ layerFilter }),
  );
  const heatMap = new HeatMap(dashboard, () => [`layers ${measure()[0]}`, measure()[2]]);
  const row = () => table?.names.indexOf(dashboard.state.layer) ?? -1;
  const curve = lineChart(
    dashboard,
    () => {
      const [field, title, scale] = measure();
      const values =
        table?.values.map((cells) => ((cells[row()] ?? null) === null ? null : Number(cells[row()]))) ?? [];
      return {
        id: "layer",
        title: `${title} of ${dashboard.state.layer}`,
        help: "The row that is outlined above; click another row to see it here.",
        scale,
        fields: [field],
        steps: () => table?.steps.map(([, last]) => last) ?? [],
        lines: () => [
          {
            label: table && table.width > 1 ? `${title} (extreme of ${table.width} records)` : title,
            values,
            style: "solid",
          },
        ],
      };
    },
    () => (dashboard.chosen && row() >= 0 ? [dashboard.chosen] : []),
  );
  function download() {
    if (!table) return;
    const rows = table.steps.map((steps, column) => [
      ...steps,
      ...(table?.values[column] ?? []).map((cell) => (cell === null ? null : Number(cell))),
    ]);
    saveCsv(`${measure()[0]}.csv`, [["first_step", "last_step", ...table.names], ...rows]);
  }
  heatMap.card.actions.prepend(
    h("button", { class: "link", "aria-label": "Download the heat map as CSV", onclick: download }, "CSV"),
  );

  return {
    element: h(
      "div",
      { class: "view" },
      h("div", { class: "controls" }, runs.element, measures.element, filter.element),
      heatMap.card.element,
      curve.element,
    ),
    async update() {
      const run = dashboard.chosen;
      if (!run) return;
      const [field, title, , help] = measure();
      runs.show(
        dashboard.shown.map(({ name }) => [name, name]),
        run.name,
      );
      measures.show(
        MEASURES.map(([value, text]) => [value, text]),
        field,
      );
      filter.show(dashboard.state.layerFilter);
      // Until the new table is here, the old picture keeps its old title.
      table = dashboard.loaded === "records" ? await run.layers(field) : undefined;
      heatMap.card.title.textContent = title;
      heatMap.card.help.textContent = help;
      await heatMap.update(run, field, table);
      await curve.update();
    },
  };
}
