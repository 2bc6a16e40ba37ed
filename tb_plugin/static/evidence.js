/** @import { Dashboard } from "./dashboard.js" */
/** @import { Run } from "./run.js" */
/** @import { Finding } from "./types.js" */

/** The view and chart that show the evidence for each code. For the heat map, the measure too. */
const EVIDENCE = new Map([
  ["learning_rate_too_high", ["stability", "ratio"]],
  ["learning_rate_too_low", ["stability", "ratio"]],
  ["step_size_collapsed", ["rates", "rate"]],
  ["batch_too_small", ["stability", "noise"]],
  ["unshuffled_data", ["stability", "loss-by-mode"]],
  ["stale_batch_statistics", ["stability", "loss-by-mode"]],
  ["unscaled_targets", ["overview", "loss"]],
  ["non_finite_data", ["overview", "loss"]],
  ["saddle_point", ["spectrum", "density"]],
  ["ill_conditioned", ["spectrum", "density"]],
  ["unscaled_inputs", ["layers", "heat-map", "curvature_share"]],
  ["weights_not_updated", ["layers", "heat-map", "relative_update"]],
  ["symmetric_units", ["layers", "heat-map", "duplicate_share"]],
  ["dead_units", ["layers", "heat-map", "dead_share"]],
  ["vanishing_gradients", ["layers", "heat-map", "gradient_norm"]],
  ["exploding_gradients", ["layers", "heat-map", "gradient_norm"]],
]);

/** Goes to a finding's step and layer. @param {Dashboard} dashboard @param {Run} run @param {Finding} finding */
export function showEvidence(dashboard, run, { code, step, layer }) {
  const usual = EVIDENCE.get(code);
  // An optimizer without a step rule has no ratio.
  const known = usual?.[1] === "ratio" && run.last("stability_ratio") === null ? undefined : usual;
  const [view, chart, measure] = known ?? (layer ? ["layers", "heat-map"] : ["overview", "loss"]);
  dashboard.destination = chart;
  dashboard.set({
    view,
    run: run.name,
    marked: { run: run.name, step, code, layer },
    range: null,
    ...(view === "spectrum" && { spectrumStep: step }),
    ...(view === "layers" && { measure: measure ?? dashboard.state.measure, layer: layer ?? "", layerFilter: "" }),
  });
}
