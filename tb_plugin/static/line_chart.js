/** @import { Dashboard } from "./dashboard.js" */
/** @import { Run } from "./run.js" */
/** @import { Column, View } from "./types.js" */
import { fill, h } from "./dom.js";
import { Card, keyEntry } from "./plot.js";
import { readings } from "./readings.js";
import { StepAxis } from "./step_axis.js";
import { compose } from "./traces.js";

const HEIGHT = 230;

/**
 * @typedef {object} Line
 * @property {string} label
 * @property {Column} values
 * @property {"solid" | "dashed" | "dotted" | "points" | "bounds"} style
 * @property {Column} [errors] Shown with the value in the tooltip.
 * @property {boolean} [reference] It is no measurement, so it alone does not make a chart.
 */

/** @typedef {{ label: string, low: Column, high: Column }} Band */

/**
 * @typedef {object} Spec
 * @property {string} id
 * @property {string} title
 * @property {string} help How to read the chart, in one sentence.
 * @property {"log" | "linear"} scale
 * @property {string[]} fields The fields whose notes explain a gap.
 * @property {(run: Run) => Line[]} lines
 * @property {(run: Run) => Band} [band]
 * @property {(run: Run) => { line: Line, steps: number[] } | undefined} [trail] A line with steps of its own.
 * @property {{ value: number, label: string }} [level] A horizontal line that holds for every run.
 * @property {(run: Run) => boolean} [applies] The card is hidden when it applies to no run.
 * @property {(run: Run) => number[]} [steps] For lines that are not one value for each record.
 * @property {number} [version] For such lines, a number that changes when they do.
 */

/**
 * What is drawn of a run. `indices` are its records with a measurement, and `stops` their steps.
 * @typedef {{ run: Run, steps: number[], lines: Line[], band: Band | undefined, indices: number[], stops: number[] }} Drawn
 */

/** @param {Column} values */
const measured = (values) => values.some((value) => value !== null);

/**
 * Values against steps, in one colour for each run.
 * @param {Dashboard} dashboard
 * @param {() => Spec} current Its `title` must change whenever its lines do for the same records.
 * @param {() => Run[]} chooseRuns
 * @returns {View}
 */
export function lineChart(dashboard, current, chooseRuns = () => dashboard.shown) {
  const card = new Card(dashboard, current().id, current().title, current().help);
  const isLog = card.addScaleSwitch(() => [`${current().id} ${current().fields[0]}`, current().scale]);
  /** @type {Drawn[]} */
  let drawn = [];
  /** @type {number[] | undefined} */
  let stops;
  const stepAxis = new StepAxis(card, {
    steps: () => (stops ??= [...new Set(drawn.flatMap((each) => each.stops))].sort((a, b) => a - b)),
    describe: (step) => readings(dashboard, drawn, step, current().steps ? [] : current().fields),
  });

  async function update() {
    const [spec, log] = [current(), isLog()];
    const runs = chooseRuns().filter((run) => spec.applies?.(run) ?? true);
    card.element.hidden = !runs.length;
    card.title.textContent = spec.title;
    card.help.textContent = spec.help;
    const { ignoreOutliers, marked } = dashboard.state;
    const versions = runs.map((run) => [run.name, run.version]);
    if (!card.needsDrawing([spec.title, spec.version, versions, log, dashboard.range, ignoreOutliers, marked])) return;

    stops = undefined;
    drawn = runs
      .map((run) => {
        const lines = spec.lines(run).filter((line) => measured(line.values));
        const [steps, band] = [spec.steps?.(run) ?? run.steps, spec.band?.(run)];
        const indices = [...steps.keys()].filter((index) =>
          lines.some((line) => !line.reference && line.values[index] !== null),
        );
        return {
          run,
          steps,
          lines,
          band: band && measured(band.high) ? band : undefined,
          indices,
          stops: indices.map((index) => steps[index]),
        };
      })
      .filter(({ indices }) => indices.length);
    const notes = notesOn(spec, runs, drawn);
    if (!drawn.length) {
      card.showText("Not measured");
      card.showNotes(notes);
      return;
    }
    const { traces, layout, key, caveats } = compose(dashboard, spec, drawn, log);
    fill(
      card.key,
      [...key].map(([label, style]) => keyEntry(style, label)),
    );
    card.showNotes([...caveats, ...notes]);
    await stepAxis.plot(traces, { height: HEIGHT, ...layout });
  }
  return { element: card.element, update };
}

/**
 * Why a run is missing from the chart, and the caveats on those that are in it. Runs with the same note share a line.
 * @param {Spec} spec @param {Run[]} runs @param {Drawn[]} drawn
 */
function notesOn(spec, runs, drawn) {
  /** @type {Map<string, Set<string>>} */
  const groups = new Map();
  for (const run of runs) {
    const reason = run.whyMissing(...spec.fields);
    const notes = drawn.some((each) => each.run === run)
      ? spec.fields.flatMap((field) => run.caveats(field))
      : [drawn.length ? `Not measured. ${reason}` : reason];
    for (const note of notes) if (note) groups.set(note, (groups.get(note) ?? new Set()).add(run.name));
  }
  return [...groups].map(([note, names]) => {
    if (names.size === runs.length) return note;
    const first = [...names].slice(0, 3).join(", ");
    return `${names.size > 3 ? `${first} and ${names.size - 3} more` : first}: ${note}`;
  });
}

/** Charts side by side. @param {Dashboard} dashboard @param {Spec[]} specs @returns {View} */
export function chartGrid(dashboard, specs) {
  const charts = specs.map((spec) => lineChart(dashboard, () => spec));
  return {
    element: h(
      "div",
      { class: "grid" },
      charts.map((chart) => chart.element),
    ),
    async update() {
      for (const chart of charts) await chart.update();
    },
  };
}
