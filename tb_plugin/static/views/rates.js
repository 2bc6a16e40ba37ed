/** @import { Dashboard } from "../dashboard.js" */
/** @import { View } from "../types.js" */
import { learningRate, realisedRate, relativeUpdate } from "../charts.js";
import { h } from "../dom.js";
import { chartGrid, lineChart } from "../line_chart.js";

const MAX_CHARTS = 8;

/** The rate as set, as the optimizer scales it, and as it turned out. @param {Dashboard} dashboard @returns {View} */
export function rates(dashboard) {
  const together = chartGrid(dashboard, [learningRate, relativeUpdate]);
  // A realised rate can be negative, so it needs a linear axis, which runs with different rates cannot share.
  const apart = Array.from({ length: MAX_CHARTS }, (_, place) =>
    lineChart(
      dashboard,
      () => ({ ...realisedRate, id: `realised-${place}`, title: `Realised rate of ${dashboard.shown[place]?.name}` }),
      () => dashboard.shown.slice(place, place + 1),
    ),
  );
  together.element.append(...apart.map((chart) => chart.element));
  const more = h("p", { class: "help" }, `Realised rates are shown for the first ${MAX_CHARTS} ticked runs.`);
  return {
    element: h("div", { class: "view" }, together.element, more),
    async update() {
      more.hidden = dashboard.shown.length <= MAX_CHARTS;
      for (const [place, chart] of apart.entries()) chart.element.hidden = place >= dashboard.shown.length;
      for (const chart of [together, ...apart]) await chart.update();
    },
  };
}
