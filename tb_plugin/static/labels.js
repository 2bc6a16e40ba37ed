/** @import { Dashboard } from "./dashboard.js" */
/** @import { Run } from "./run.js" */
import { h } from "./dom.js";
import { words } from "./format.js";

/** Each verdict has a sign of its own, so that none rests on colour alone. */
const VERDICTS = new Map([
  ["diverging", { tone: "error", sign: "✕", meaning: "The loss has blown up." }],
  ["stalled", { tone: "warning", sign: "!", meaning: "The loss is not falling, though it should be." }],
  ["unknown", { tone: "unknown", sign: "?", meaning: "The records so far cannot decide." }],
  ["noise_limited", { tone: "good", sign: "✓", meaning: "Healthy: gradient noise sets the pace." }],
  ["edge_of_stability", { tone: "good", sign: "✓", meaning: "Healthy: curvature sits at the optimizer's limit." }],
  ["stable", { tone: "good", sign: "✓", meaning: "Healthy: the steps are stable." }],
]);
const SEVERITIES = ["error", "warning", "info"];

/** @param {string} verdict */
export function describe(verdict) {
  return VERDICTS.get(verdict) ?? { tone: "unknown", sign: "?", meaning: "" };
}

/** 0 for the gravest. @param {string} verdict */
export function verdictRank(verdict) {
  return [...VERDICTS.keys()].indexOf(VERDICTS.has(verdict) ? verdict : "unknown");
}

/** 0 for the gravest. @param {string} severity */
export function severityRank(severity) {
  return SEVERITIES.indexOf(SEVERITIES.includes(severity) ? severity : "warning");
}

/** @param {string} verdict */
export function verdictBadge(verdict) {
  const { tone, sign, meaning } = describe(verdict);
  return h(
    "span",
    { class: `badge ${tone}`, title: meaning },
    h("i", { "aria-hidden": "true" }, sign),
    h("b", {}, words(verdict)),
  );
}

/** @param {string} verdict */
export function verdictIcon(verdict) {
  const { tone, sign } = describe(verdict);
  return h("span", { class: `sign ${tone}`, role: "img", title: words(verdict), "aria-label": words(verdict) }, sign);
}

/** A run's colour and name. @param {Dashboard} dashboard @param {Run} run */
export function runLabel(dashboard, run) {
  const swatch = h("i", { class: "swatch", style: `background: var(${dashboard.colour(run)})` });
  return h("span", { class: "run" }, swatch, h("span", { class: "name" }, run.name));
}
