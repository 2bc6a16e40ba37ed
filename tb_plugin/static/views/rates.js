/** @import { Dashboard } from "../dashboard.js" */
/** @import { View } from "../types.js" */
import { learningRate, loss, realisedRate, relativeUpdate } from "../charts.js";
import { chartGrid } from "../line_chart.js";

/** The rate as set, as the optimizer scales it, and as it turned out. @param {Dashboard} dashboard @returns {View} */
export function rates(dashboard) {
  return chartGrid(dashboard, [learningRate, realisedRate, relativeUpdate, loss]);
}
